"""Loading a target's vision tower beside its language model."""

import logging
from dataclasses import dataclass

import PIL.Image
import torch
import xxhash

from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.models.towers.table import open_tower, tower_of
from draftwire.engine.models.towers.tower import Tower
from draftwire.engine.runners.sizing import require_room_for_weights
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, first_line
from draftwire.process.commands.json_flags import read_object
from draftwire.process.options import DeviceOptions, ImageOptions
from draftwire.process.progress import stage

log = logging.getLogger(__name__)

_TRIAL_SIZE = 640, 480


@dataclass(frozen=True)
class LoadedTower:
    tower: Tower
    fingerprint: str  # of its weights and its processor's settings


def load_tower(
    files: ModelFiles, images: ImageOptions | None, device: DeviceOptions, config: DecoderConfig, backend: Backend
) -> LoadedTower | None:
    """Many a fine-tune keeps a tower's config without its files, and still serves text, unless a flag asks for more."""
    if not images or images.language_model_only or isinstance(backend, StaticBackend):
        return None
    try:
        return _load(files, images, device, config, backend)
    except ConfigError as error:
        if images.mmproj or images.mm_processor_kwargs:
            raise
        log.warning("images will be refused, since the vision tower cannot be loaded: %s", error)
        return None


def _load(
    files: ModelFiles, images: ImageOptions, device: DeviceOptions, config: DecoderConfig, backend: Backend
) -> LoadedTower | None:
    opened = open_tower(files, images.mmproj, read_object(images.mm_processor_kwargs))
    if not opened:
        return None
    require_room_for_weights(opened.checkpoint, device, backend.device, backend.dtype, tied=False)
    try:
        tower = tower_of(opened)(opened, backend, config.hidden_size)
        tower.layout(*_TRIAL_SIZE)
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # transformers checks few settings itself
        raise ConfigError(f"the image processor of {files.name} cannot be used: {first_line(error)}") from None
    if tower.token_id >= config.vocab_size:  # its embedding is never used
        tower.token_id = 0
    if backend.device.type != "cpu":  # or the first image would hold up every stream while its kernels compile
        with stage("Warming up the vision tower", files.progress), torch.no_grad():
            list(tower.encode(tower.tiles(PIL.Image.new("RGB", _TRIAL_SIZE))))
    described = f"{opened.checkpoint.finish()} {sorted(opened.processing.items())}"
    return LoadedTower(tower, xxhash.xxh3_128_hexdigest(described.encode()))
