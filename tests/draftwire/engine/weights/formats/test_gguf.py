"""A GGUF is the model that it was made from, with exactly the weights that the gguf package expands it to."""

import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.inspection import inspect
from draft_service.options import TargetChoice
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.formats.gguf.architectures.table import ARCHITECTURES
from draftwire.engine.weights.formats.gguf.blocks import BLOCK_TYPES
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.names import EMBEDDING
from draftwire.engine.weights.quantized import QuantizedMatrix, dense
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.progress import no_progress
from tests.support.gguf_files import GGUF_MODELS, Type, finish, make_original, random_blocks, write_gguf
from tests.support.models import TARGET, VOCAB, logits_of, prompt_logits, reference_model, served_tokens

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def q8(tmp_path_factory):
    return Path(write_gguf(TARGET, tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", kind=Type.Q8_0))


def fingerprint(name):
    checkpoint = Checkpoint(ModelFiles(str(name)))
    for tensor, shape in checkpoint.shapes.items():
        (checkpoint.take_matrix if len(shape) == 2 else checkpoint.take)(tensor, *shape)
    return checkpoint.finish()


def holding(path, kind, blocks):
    """A checkpoint whose embedding is these bytes."""
    writer = gguf.GGUFWriter(path, "llama")
    for field in ("block_count", "context_length", "embedding_length", "head_count"):
        getattr(writer, f"add_{field}")(1)
    writer.add_tensor("token_embd.weight", blocks, raw_dtype=kind)
    finish(writer)
    return Checkpoint(ModelFiles(str(path)))


def test_every_architecture_is_tested():
    models = {name for name, architecture in ARCHITECTURES.items() if not architecture.is_head}
    assert {architecture for architecture, _ in GGUF_MODELS.values()} == models


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_each_family_equals_its_original_and_stays_quantized(name, tmp_path):
    folder, architecture = make_original(name, tmp_path)
    whole = write_gguf(folder, tmp_path / "f32.gguf", architecture)
    np.testing.assert_allclose(prompt_logits(whole), logits_of(reference_model(folder)), atol=3e-4)

    def round_to_q8(writer, tensors):
        for tensor in gguf.GGUFReader(quantized).tensors:
            tensors[tensor.name] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    quantized = write_gguf(folder, tmp_path / "q8.gguf", architecture, Type.Q8_0)
    expanded = write_gguf(folder, tmp_path / "expanded.gguf", architecture, edit=round_to_q8)
    np.testing.assert_array_equal(prompt_logits(quantized), prompt_logits(expanded))
    checkpoint = Checkpoint(ModelFiles(quantized))
    assert all(checkpoint.is_quantized(name) for name in checkpoint.shapes if name.endswith("_proj.weight"))


@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe"])
def test_matrices_that_the_converter_has_fused(name, tmp_path):
    fusions = {
        "attn_qkv_gate": (0, "attn_qkv", "attn_gate"),
        "attn_qkv": (0, "attn_q", "attn_k", "attn_v"),
        "ssm_beta_alpha": (0, "ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": (1, "ffn_gate_exps", "ffn_up_exps"),
    }

    def fuse(writer, tensors):
        for fused, (dimension, first, *rest) in fusions.items():
            for tensor in [tensor for tensor in tensors if f".{first}." in tensor]:
                parts = [tensors.pop(tensor.replace(first, part)) for part in (first, *rest)]
                tensors[tensor.replace(first, fused)] = torch.cat(parts, dimension)

    folder, architecture = make_original(name, tmp_path)
    apart = write_gguf(folder, tmp_path / "apart.gguf", architecture, Type.Q4_0)
    fused = write_gguf(folder, tmp_path / "fused.gguf", architecture, Type.Q4_0, fuse)
    np.testing.assert_array_equal(prompt_logits(fused), prompt_logits(apart))


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_a_common_type_stays_quantized_with_the_packages_own_values(kind, tmp_path):
    blocks = random_blocks(kind, 40, 768)
    checkpoint = holding(tmp_path / "one.gguf", kind, blocks)
    matrix, expected = checkpoint.take_matrix(EMBEDDING, 40, 768), gguf.dequantize(blocks, kind)
    assert isinstance(matrix, QuantizedMatrix) and checkpoint.quantization == matrix.kind == kind.name
    assert int(matrix.blocks().levels.max()) == (1 << matrix.form.bits) - 1
    np.testing.assert_array_equal(matrix.expand(), expected)
    np.testing.assert_array_equal(matrix[torch.tensor([31, 2])].expand(), expected[[31, 2]])
    part = checkpoint.take(EMBEDDING, 40, 768, part=(slice(None), slice(7, 300)))
    np.testing.assert_array_equal(part, expected[:, 7:300])


@pytest.mark.parametrize("kind", [Type.IQ2_XS, Type.IQ3_XXS], ids=lambda kind: kind.name)
def test_another_type_is_expanded_and_its_cost_is_said(kind, tmp_path, caplog):
    blocks = random_blocks(kind, 2000, 512)
    weight = holding(tmp_path / "one.gguf", kind, blocks).take_matrix(EMBEDDING, 2000, 512)
    np.testing.assert_array_equal(weight, gguf.dequantize(blocks, kind))
    assert f"in {kind.name}, which are expanded: at 16 bits they take 2 MB" in caplog.text


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, torch.float16), (Type.BF16, torch.bfloat16)])
def test_floats_keep_their_bits(kind, dtype, tmp_path):
    checkpoint = Checkpoint(ModelFiles(write_gguf(TARGET, tmp_path / "floats.gguf", kind=kind)))
    assert (checkpoint.quantization, checkpoint.float_type(EMBEDDING)) == ("none", dtype)
    assert torch.equal(checkpoint.peek(UP), Checkpoint(ModelFiles(TARGET)).peek(UP).to(dtype))


def test_a_file_alone_serves_and_drafts(cluster, q8, tmp_path):
    assert served_tokens(cluster, write_gguf(TARGET, tmp_path / "f32.gguf")) == served_tokens(cluster, TARGET)
    drafter = cluster.drafter(write_gguf(TARGET, tmp_path / "q4.gguf", kind=Type.Q4_0), private=True)
    assert served_tokens(cluster, TARGET, drafter) == served_tokens(cluster, TARGET)
    assert served_tokens(cluster, q8, drafter) == served_tokens(cluster, q8)
    assert cluster.client(cluster.target(str(q8), private=True)).info().model.quantization == "Q8_0"


def test_a_head_borrows_from_it_and_inspect_reads_it(q8):
    borrowed = TargetParts(str(q8), None, no_progress).embedding(VOCAB, 32)
    assert torch.equal(borrowed, dense(Checkpoint(ModelFiles(str(q8))).take_matrix(EMBEDDING, VOCAB, 32)).half())
    assert ("layers", "8, of width 32") in inspect(str(q8), None, TargetChoice(), HeadOptions(), no_progress)


def test_the_fingerprint_follows_the_weights_alone(q8, tmp_path):
    def rename(writer, tensors):
        writer.add_name("another name")

    def change(writer, tensors):
        tensors["blk.3.attn_k.weight"][5, 5] += 1

    same, other = (write_gguf(TARGET, tmp_path / edit.__name__, kind=Type.Q8_0, edit=edit) for edit in (rename, change))
    assert fingerprint(q8) == fingerprint(same) != fingerprint(other)


def test_the_ways_to_name_a_file(q8, tmp_path):
    shutil.copy(q8, tmp_path / "Tiny.q8_0.GGUF")
    shutil.copy(Path(TARGET, "config.json"), tmp_path)
    for beside in ("mmproj", "mtp-Tiny", "dflash-Tiny", "eagle3-Tiny", "dspark-Tiny"):
        (tmp_path / f"{beside}-Q8_0.gguf").touch()
    assert fingerprint(tmp_path) == fingerprint(q8)
    write_gguf(TARGET, tmp_path / "Tiny-BF16.gguf", kind=Type.BF16)
    for wanted in (":Q8_0", ":tiny.Q8_0.gguf", "/Tiny.q8_0.GGUF"):
        assert fingerprint(f"{tmp_path}{wanted}") == fingerprint(q8)
    for wanted, cause in {
        "": "several GGUF files",
        ":F16": "for F16; it has Tiny-BF16",
        "/x.gguf": "does not exist",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            ModelFiles(f"{tmp_path}{wanted}")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_set(q8, tmp_path, small_first_shard):
    write_gguf(
        TARGET, tmp_path / "tiny.gguf", kind=Type.Q8_0, split_max_tensors=30, small_first_shard=small_first_shard
    )
    first, second, *_ = sorted(tmp_path.iterdir())
    assert fingerprint(first) == fingerprint(second) == fingerprint(tmp_path) == fingerprint(q8)
    with pytest.raises(ConfigError, match=r"one of \d parts, named as"):
        ModelFiles(str(shutil.copy(first, tmp_path / "renamed.gguf")))
    shutil.copy(first, second)
    with pytest.raises(ConfigError, match="from different splits"):
        ModelFiles(str(first))
    second.unlink()
    with pytest.raises(ConfigError, match=f"lacks {second.name}"):
        ModelFiles(str(first))


def test_a_file_that_ends_anywhere_too_soon(q8, tmp_path):
    whole = q8.read_bytes()
    for length in (4, 9, 30, *range(100, 12000, 997), len(whole) - 40):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(ConfigError, match=r"cut\.gguf is truncated"):
            ModelFiles(str(tmp_path / "cut.gguf"))


@pytest.mark.parametrize(
    ("after", "skip", "number", "cause"),
    [
        (b"", 0, 0, "no GGUF"),
        (b"GGUF", 0, 1, "of GGUF version 1"),
        (b"GGUF", 0, 3 << 24, "big-endian"),
        (b"GGUF", 8, 1 << 30, "ends within its header"),
        (b"tokenizer.ggml.token_type", 12, 1 << 30, "ends within its header"),
        (b"llama.block_count", 0, 77, "a field has the unknown type 77"),
        (b"llama.block_count", 4, 1 << 30, "has only 75 tensors"),
        (b"llama.attention.key_length", 4, 6, "attn_[qk] has shape .* does not fit its heads"),
        (b"blk.2.ffn_up.weight", 4, 33, "which Q8_0 cannot have"),
        (b"blk.2.ffn_up.weight", 16, 1 << 20, "its tensors need"),
        (b"blk.2.ffn_up.weight", 24, 4, "blk.2.ffn_up.weight is not aligned to 32 bytes"),
        (b"blk.2.ffn_up.weight", 24, 32, "and blk.2.ffn_up.weight overlap"),
        (b"blk.2.ffn_up.weight", 20, 199, "blk.2.ffn_up.weight has the unknown type 199"),
        (b"blk.2.ffn_up.weight", 20, Type.I8, "blk.2.ffn_up.weight has the type I8"),
    ],
)
def test_a_damaged_header(q8, tmp_path, after, skip, number, cause):
    data = bytearray(q8.read_bytes())
    struct.pack_into("<I", data, data.index(after) + len(after) + skip, number)
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        Checkpoint(ModelFiles(str(tmp_path / "bad.gguf")))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda writer, tensors: writer.add_string("general.architecture", "mamba"), "'mamba' is not one that"),
        (lambda writer, tensors: writer.add_type("adapter"), "is 'adapter', so this file is not a language model"),
        (lambda writer, tensors: writer.add_rope_dimension_count(4), "others cannot run it: .*partial_rotary_factor"),
        (lambda writer, tensors: writer.add_causal_attention(False), "an embedding model"),
        (lambda writer, tensors: writer.add_uint32("prism.hadamard.version", 1), "rotates the activations"),
        (lambda writer, tensors: writer.add_tokenizer_pre("abacus"), "tokenizer.ggml.pre 'abacus' is not one that"),
        (lambda writer, tensors: writer.add_token_merges(["no such"]), "cannot load the tokenizer"),
        (lambda writer, tensors: writer.add_block_count(7), "does not use: model.layers.7"),
        (lambda writer, tensors: tensors.pop("blk.1.ffn_up.weight"), "lacks the tensor model.layers.1.mlp.up_proj"),
        (lambda writer, tensors: tensors.update({"blk.1.extra": torch.ones(2)}), "does not use: blk.1.extra"),
    ],
)
def test_a_sound_file_that_cannot_be_served(cluster, tmp_path, edit, cause):
    with pytest.raises(ConfigError, match=cause):
        cluster.target(write_gguf(TARGET, tmp_path / "odd.gguf", edit=edit), private=True)


@pytest.mark.parametrize("runner", ["transformers", "neuron"])
def test_the_runners_that_read_folders_refuse_it(cluster, q8, runner):
    with pytest.raises(ConfigError, match=f"is a GGUF, which the {runner} runner does not take"):
        cluster.target(str(q8), private=True, runner=runner)
