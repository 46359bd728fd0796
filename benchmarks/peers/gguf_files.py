"""A model as GGUF, at any precision that llama.cpp writes."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file


@dataclass(frozen=True)
class GgufFiles:
    folder: Path
    quantizer: Path | None  # llama.cpp's `llama-quantize`

    def get(self, repo: str, precision: str) -> Path:
        """The file in the folder, which is made if it is not there."""
        path = self.folder.absolute() / f"{Path(repo).name}-{precision}.gguf"
        if path.exists():
            return path
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if precision == "f16":
            write_f16(Path(snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])), partial)
        elif self.quantizer:
            subprocess.run([self.quantizer, self.get(repo, "f16"), partial, precision], stdout=sys.stderr, check=True)
        else:
            raise SystemExit(f"there is no {path}, and no llama-quantize beside any of --peers to make it")
        return partial.rename(path)


def start_file(path: Path, config: Mapping[str, Any], folder: Path) -> gguf.GGUFWriter:
    """With a SmolLM2's settings, and the vocabulary and chat template in its folder."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    out.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)
    return out


def write_f16(folder: Path, path: Path) -> None:
    """Convert a single-file SmolLM2 checkpoint."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = start_file(path, config, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if rotated := heads if "q_proj" in name else kv_heads if "k_proj" in name else 0:
            # llama.cpp rotates adjacent pairs, transformers rotates halves.
            weight = weight.view(rotated, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        dtype = torch.float16 if weight.ndim == 2 else torch.float32
        out.add_tensor(names.get_name(name, (".weight",)), weight.to(dtype).numpy())
    finish_file(out)


def finish_file(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
