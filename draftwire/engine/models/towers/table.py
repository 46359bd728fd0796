"""The table of towers, and loading a model's."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from draftwire.engine.models.towers.tower import Tower, TowerFiles
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.formats.gguf.mmproj import find_mmproj, read_mmproj
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.names import TOWER
from draftwire.errors import ConfigError

# The `model_type` of a model that takes images, and the file and class of its tower.
TOWERS = {
    "gemma3": "gemma3.Gemma3",
    "gemma4": "gemma4.Gemma4",
    "gemma4_unified": "gemma4.Gemma4Unified",
    "idefics3": "smolvlm.SmolVlm",
    "qwen3_5": "qwen3_5.Qwen35",
    "qwen3_5_moe": "qwen3_5.Qwen35",
    "qwen4": "qwen3_5.Qwen35",
    "qwen4_exp": "qwen3_5.Qwen35",
    "qwen4_moe": "qwen3_5.Qwen35",
    "smolvlm": "smolvlm.SmolVlm",
}

_PREFIX = r"(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.|vision_embedder\.|visual\.)"


def open_tower(files: ModelFiles, mmproj: str | None, options: Mapping[str, Any]) -> TowerFiles | None:
    """None for a model that has no tower. `options` change its image processor's settings."""
    processing: Mapping[str, Any]
    if files.gguf:
        header = find_mmproj(files.repository, files.gguf, mmproj)
        if not header:
            return None
        config, processing, tensors = read_mmproj(header, files.gguf)
        checkpoint = Checkpoint(files, tensors=tensors)
    elif mmproj:
        raise ConfigError(f"--mmproj is for a GGUF, and {files.name} is none")
    elif "vision_config" in files.config:
        config, processing = files.config, _processing(files)
        checkpoint = Checkpoint(files)
        checkpoint.skip_matching(f"(?!{TOWER})")
        checkpoint.rename(rf"^({_PREFIX}|model\.)", "")
    else:
        return None
    if files.adapter and files.adapter.changes_tower:
        raise ConfigError(f"{files.adapter.name} adapts the tower too; merge it with PEFT's merge_and_unload() first")
    opened = TowerFiles(config, {**processing, **options}, checkpoint)
    allowed = tower_of(opened).options
    if unknown := min(options.keys() - allowed, default=None):
        raise ConfigError(
            f"--mm-processor-kwargs cannot set {unknown}; this model takes {', '.join(allowed) or 'none'}"
        )
    return opened


def tower_of(files: TowerFiles) -> type[Tower]:
    name = files.config.get("model_type", str)
    if name not in TOWERS:
        raise files.config.error("model_type", f"'{name}' is not among those whose tower runs: {', '.join(TOWERS)}")
    file, _, class_name = TOWERS[name].partition(".")
    tower: type[Tower] = getattr(import_module(f"draftwire.engine.models.towers.{file}"), class_name)
    return tower


def _processing(files: ModelFiles) -> Mapping[str, Any]:
    """transformers 5 saves these inside the whole processor's settings."""
    settings = files.settings("processor_config.json").section("image_processor")
    values = settings.values or files.settings("preprocessor_config.json").values
    if not values:
        raise ConfigError(f"{files.name} has no preprocessor_config.json")
    return values
