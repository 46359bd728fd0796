"""Checkpoints with Qwen3's shapes and random weights, which take as long to run as the real ones."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPREAD = 0.02
_DRAWN_ROWS = 1024
_GROUP = 128  # inputs that share a scale at 4 bits
_ZEROS_OF_8 = 0x77777777  # GPTQ stores each zero point less one
_END = "<|endoftext|>"


@dataclass(frozen=True)
class Sizes:
    """As config.json names them."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151936
    tie_word_embeddings: bool = False


QWEN3_8B = Sizes(4096, 12288, num_hidden_layers=36, num_attention_heads=32)
QWEN3_06B = Sizes(1024, 3072, num_hidden_layers=28, num_attention_heads=16, tie_word_embeddings=True)
TINY = Sizes(128, 128, 1, num_attention_heads=4, num_key_value_heads=1, vocab_size=300)


def write_checkpoint(folder: Path, sizes: Sizes, *, four_bits: bool = False) -> None:
    """All its layers hold the same numbers, since drawing billions takes longer than writing them."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    table = _random(sizes.vocab_size, sizes.hidden_size)
    shards = [{"model.embed_tokens.weight": table, "model.norm.weight": _ones(sizes.hidden_size)}]
    if not sizes.tie_word_embeddings:
        shards.append({"lm_head.weight": table.flip(1)})
    layer = _layer(sizes, four_bits)
    for index in range(sizes.num_hidden_layers):
        shards.append({f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()})
    files: dict[str, str] = {}
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number:05}.safetensors")
        files |= dict.fromkeys(shard, f"model-{number:05}.safetensors")

    config = {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_theta": 1e6, **asdict(sizes)}
    if four_bits:
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True}
    _tokenizer(sizes.vocab_size).save(str(folder / "tokenizer.json"))
    settings = {
        "model.safetensors.index.json": {"weight_map": files},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END},
        "config.json": config,  # last, so that a folder with one is whole
    }
    for name, values in settings.items():
        (folder / name).write_text(json.dumps(values))


def _layer(sizes: Sizes, four_bits: bool) -> dict[str, torch.Tensor]:
    hidden, inner = sizes.hidden_size, sizes.intermediate_size
    queries, keys = sizes.num_attention_heads * sizes.head_dim, sizes.num_key_value_heads * sizes.head_dim
    matrices = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {f"{name}_layernorm.weight": _ones(hidden) for name in ("input", "post_attention")}
    tensors |= {f"self_attn.{name}_norm.weight": _ones(sizes.head_dim) for name in "qk"}
    for name, (outputs, inputs) in matrices.items():
        if four_bits:
            tensors[f"{name}.qweight"] = torch.randint(-(1 << 31), 1 << 31, (inputs // 8, outputs), dtype=torch.int32)
            tensors[f"{name}.qzeros"] = torch.full((inputs // _GROUP, outputs // 8), _ZEROS_OF_8, dtype=torch.int32)
            tensors[f"{name}.scales"] = torch.full((inputs // _GROUP, outputs), _SPREAD / 4, dtype=torch.float16)
        else:
            tensors[f"{name}.weight"] = _random(outputs, inputs)
    return tensors


def _random(outputs: int, inputs: int) -> torch.Tensor:
    """Most rows are earlier ones shifted, which is quicker than drawing them, and gives no two the same output."""
    drawn = (_SPREAD * torch.randn(min(outputs, _DRAWN_ROWS), inputs)).bfloat16()
    return torch.cat([drawn.roll(shift, 1) for shift in range(math.ceil(outputs / _DRAWN_ROWS))])[:outputs]


def _ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def _tokenizer(size: int) -> Tokenizer:
    """The bytes, and then a made-up word for each other id, so that every token has text to stream."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _END]
    pieces += [f"Ġw{number}" for number in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer
