"""A GGUF's vision tower, which is in a file of its own: finding that, and reading it as transformers has it."""

import logging
import re
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import torch

from draftwire.engine.weights.formats.gguf.decoding import check_types, stored
from draftwire.engine.weights.formats.gguf.gguf_files import gguf_models, open_gguf
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.quantized import dense
from draftwire.engine.weights.repository import Repository, place_and_file
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Stored, StoredTensor, Tensors, View
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

Fields = dict[str, Any]

_PREFERRED = ("[^b]f16", "bf16", "q8_0", "")  # in a file's name
_NOT_OF_THE_NAME = re.compile(
    r"\b(mmproj|model|ud|i1|b?f\d\d|i?q\d( ([01kmsl]|x+[sl]|nl))*|mxfp4|gguf|\d{5} of \d{5})\b"
)
_IN_BLOCK = re.compile(r"v\.blk\.(\d{1,9})\.([^.]+)(.*)", re.DOTALL)
_SOUND = ("a.", "mm.a.")
_CAUSAL_GEMMA4 = (1536, 2560)  # the hidden sizes of E2B and E4B; no key says how an image's tokens attend
_QWEN_PIXELS = 256**2, 4096**2  # the least and the most, as in the published processors


class _Projector(NamedTuple):
    model_type: str
    placeholder: str  # the spelling of the token that holds an image's places
    block: str  # the name of one, from its number
    modules: dict[str, str]  # of a block
    others: dict[str, str]  # by the beginnings of their names


_ATTENTION = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_SIGLIP_BLOCK = {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_SIGLIP_BLOCK |= {**_ATTENTION, "attn_out": "self_attn.out_proj"}
_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
_GEMMA3 = {
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
}
_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_QWEN_BLOCK |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_GEMMA4_BLOCK = {
    **_ATTENTION,
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_out": "self_attn.o_proj",
    "ln1": "input_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_": "std_",
    "mm.input_projection": "embed_vision.embedding_projection",
}
_GEMMA4_UNIFIED = {
    "v.patch_embd": "patch_dense",
    "v.position_embd.weight": "pos_embedding",
    "v.patch_norm.1": "patch_ln1",
    "v.patch_norm.2": "patch_ln2",
    "v.patch_norm.3": "pos_norm",
    "mm.input_projection": "embed_vision.embedding_projection",
}
_SMOLVLM = {"mm.model.fc": "connector.modality_projection.proj"}

# By `clip.projector_type`.
_PROJECTORS = {
    "idefics3": _Projector("idefics3", "<image>", "encoder.layers.{}", _SIGLIP_BLOCK, _SIGLIP | _SMOLVLM),
    "gemma3": _Projector("gemma3", "<image_soft_token>", "encoder.layers.{}", _SIGLIP_BLOCK, _SIGLIP | _GEMMA3),
    "qwen3vl_merger": _Projector("qwen3_5", "<|image_pad|>", "blocks.{}", _QWEN_BLOCK, _QWEN),
    "gemma4v": _Projector("gemma4", "<pad>", "encoder.layers.{}", _GEMMA4_BLOCK, _GEMMA4),
    "gemma4uv": _Projector("gemma4_unified", "<pad>", "", {}, _GEMMA4_UNIFIED),
}


def find_mmproj(repository: Repository, model: Header, named: str | None) -> Header | None:
    """The one that is named, or else one that was published with the model."""
    if named:
        place, filename = place_and_file(named)
        repository = Repository(place, None, repository.progress)
        if repository.has(filename):
            return open_gguf(repository, filename)
        raise repository.lacks("the file that --mmproj must name")
    found = sorted(name for name in repository.listing() if re.search(r"mmproj[^/]*\.gguf$", name, re.IGNORECASE))
    fitting = found
    if repository.is_local:  # a folder may hold many models, and another's tower could load without an error
        own = _model_name(model.metadata.source)
        is_alone = set(map(_model_name, gguf_models(repository).values())) <= {own}
        fitting = [name for name in found if _model_name(name) == own or (is_alone and not _model_name(name))]
    for pattern in _PREFERRED:
        for name in fitting:
            if re.search(pattern, name, re.IGNORECASE):
                log.info("the vision tower is that of %s", name)
                return open_gguf(repository, name)
    if found:
        log.info("images will be refused, since %s may be another model's; if it is not, give it as --mmproj", found[0])
    return None


def _model_name(filename: str) -> str:
    """Without the words that say what kind of file it is."""
    return "".join(_NOT_OF_THE_NAME.sub("", re.sub("[-_.]", " ", Path(filename).name.lower())).split())


def read_mmproj(header: Header, model: Header) -> tuple[Settings, Fields, Tensors]:
    """The model's config as far as a tower reads it, the settings of its image processor, and the tower's tensors."""
    metadata = header.metadata
    kind = metadata.get("clip.vision.projector_type", str, metadata.get("clip.projector_type", str, ""))
    if kind not in _PROJECTORS:
        raise metadata.error("clip.projector_type", f"is '{kind}', and not one of {', '.join(_PROJECTORS)}")
    check_types(header)
    projector, own = _PROJECTORS[kind], metadata.prefixed("clip.vision.")
    tokens = model.metadata.get("tokenizer.ggml.tokens", list)
    token_id = tokens.index(projector.placeholder) if projector.placeholder in tokens else 0
    tensors = {name: stored(entry) for name, entry in header.entries.items() if not name.startswith(_SOUND)}
    vision = {
        "hidden_size": own.size("embedding_length"),
        "intermediate_size": own.get("feed_forward_length", int),
        "num_hidden_layers": own.get("block_count", int),
        "num_attention_heads": own.get("attention.head_count", int),
        "image_size": own.size("image_size"),
        "patch_size": own.size("patch_size"),
        "layer_norm_eps": own.positive("attention.layer_norm_epsilon"),
    }
    config: Fields = {"model_type": projector.model_type, "image_token_id": token_id, "vision_config": vision}
    restore = {"idefics3": _smolvlm, "gemma3": _gemma3, "qwen3vl_merger": _qwen}.get(kind, _gemma4)
    try:
        processing = restore(own, config, tensors)
    except (KeyError, RuntimeError) as error:
        raise ConfigError(f"{metadata.source} lacks a tensor of a {kind} tower, or has it misshapen: {error}") from None
    processing |= {name: own.get(name, list) for name in ("image_mean", "image_std")}
    return Settings(config, metadata.source), processing, {_renamed(name, projector): tensors[name] for name in tensors}


def _renamed(name: str, projector: _Projector) -> str:
    """One that is not known keeps its name, and so is reported as unused."""
    if (found := _IN_BLOCK.fullmatch(name)) and found[2] in projector.modules:
        return f"{projector.block.format(found[1])}.{projector.modules[found[2]]}{found[3]}"
    for beginning, replacement in projector.others.items():
        if name.startswith(beginning):
            return replacement + name.removeprefix(beginning)
    return name


# Each of these completes the config, undoes what the converter did to the tensors, and gives the processor's settings.


def _smolvlm(own: Settings, config: Fields, tensors: Tensors) -> Fields:
    _unswap_mlps(config["vision_config"], tensors)
    config["scale_factor"], square = own.size("projector.scale_factor"), own.size("image_size")
    whole = own.size("preproc_image_size", 4 * square)
    return {"size": {"longest_edge": whole}, "max_image_size": {"longest_edge": square}}


def _gemma3(own: Settings, config: Fields, tensors: Tensors) -> Fields:
    _unswap_mlps(config["vision_config"], tensors)
    side = own.size("image_size") // own.size("patch_size") // own.size("projector.scale_factor", 4)
    config["mm_tokens_per_image"] = side**2
    _view(tensors, "mm.soft_emb_norm.weight", lambda weight: weight.float() - 1)
    return {}


def _qwen(own: Settings, config: Fields, tensors: Tensors) -> Fields:
    vision, merged = config["vision_config"], own.size("spatial_merge_size", 2)
    vision |= {"depth": vision["num_hidden_layers"], "num_heads": vision["num_attention_heads"]}
    vision |= {"spatial_merge_size": merged, "num_position_embeddings": tensors["v.position_embd.weight"].shape[0]}
    del vision["layer_norm_eps"]  # the converter writes the language model's
    frames = tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")
    hidden, channels, *patch = frames[0].shape
    tensors["v.patch_embd.weight"] = StoredTensor(
        (hidden, channels, len(frames), *patch), lambda: torch.stack([dense(frame.read()) for frame in frames], dim=2)
    )
    least, most = own.size("image_min_pixels", _QWEN_PIXELS[0]), own.size("image_max_pixels", _QWEN_PIXELS[1])
    size = {"shortest_edge": least, "longest_edge": most}
    return {"patch_size": vision["patch_size"], "merge_size": merged, "size": size}


def _gemma4(own: Settings, config: Fields, tensors: Tensors) -> Fields:
    """The converter puts the channels of a patch's pixels first, where transformers has them last."""
    vision, merged = config["vision_config"], own.size("projector.scale_factor", 3)
    hidden, places = vision["hidden_size"], tensors["v.position_embd.weight"]
    if config["model_type"] == "gemma4_unified":
        config["vision_config"] = {"mm_embed_dim": hidden, "mm_posemb_size": places.shape[1]}
        _view(tensors, "v.position_embd.weight", methodcaller("transpose", 0, 1))
        for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
            _view(tensors, name, lambda weight: weight.unflatten(-1, (3, -1)).mT.flatten(-2))
    else:
        size = tensors["v.blk.0.attn_q_norm.weight"].shape[0]
        vision |= {"head_dim": size, "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // size}
        vision |= {"position_embedding_size": places.shape[1], "standardize": "v.std_bias" in tensors}
        _view(tensors, "v.patch_embd.weight", lambda weight: weight.permute(0, 2, 3, 1).flatten(1))
        for name in [name for name in tensors if name.endswith(("_min", "_max"))]:
            _view(tensors, name, methodcaller("reshape", ()))
    attention = False if own.size("projection_dim") in _CAUSAL_GEMMA4 else "vision"
    config["text_config"] = {"use_bidirectional_attention": attention, "pad_token_id": config["image_token_id"]}
    return {"patch_size": vision["patch_size"], "pooling_kernel_size": merged}


def _unswap_mlps(vision: Fields, tensors: Tensors) -> None:
    """Files from the first converters have the names of an MLP's two products the wrong way round."""
    if tensors["v.blk.0.ffn_down.weight"].shape[0] == vision["hidden_size"]:
        return
    for up in [name for name in tensors if ".ffn_up." in name]:
        down = up.replace("ffn_up", "ffn_down")
        tensors[up], tensors[down] = tensors[down], tensors[up]


def _view(tensors: Tensors, name: str, view: View) -> None:
    """Of any kind, so a quantized matrix is expanded."""
    whole: Stored = tensors[name]
    tensors[name] = StoredTensor(whole.shape, lambda: dense(whole.read())).viewed(view)
