"""Whether a drafter that nobody asked for suits its target and the memory, before its weights are downloaded."""

from fnmatch import filter as matching

import torch

from draft_service.candidates import Candidate
from draft_service.drafters.base.borrowing import TargetParts
from draft_service.mtp_layers import language_model
from draft_service.options import DraftOptions
from draftwire.engine.backends.devices import choose_device
from draftwire.engine.backends.host_memory import in_words
from draftwire.engine.weights.formats.gguf.gguf_files import choose_file, parts_of
from draftwire.engine.weights.repository import Repository, Size, place_and_file
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.progress import Progress

_PADDING = 0.02  # by this share, the sizes of one family's vocabulary may differ
_MOST_BESIDE_WEIGHTS = 3 << 29  # for two programs, their passes and their first pages of cache


def require_suitable(candidate: Candidate, options: DraftOptions, host_free: int, progress: Progress) -> int:
    """Returns the bytes that it has to download. `host_free` is the memory that was free as this program began."""
    name, revision = options.target.target_model or "", options.target.target_revision
    # The MTP layer's tensors are among the target's.
    size = Size() if candidate.model == name else _size_of(candidate.model, candidate.revision)
    try:
        config, target_bytes = TargetParts(name, revision, progress).config, _size_of(name, revision).total
    except ConfigError:  # a draft host need not have the target's files
        config, target_bytes = Settings({}, name), 0

    needed = size.total
    if candidate.is_head:
        needed += 2 * 2 * config.get("vocab_size", int, 0) * config.get("hidden_size", int, 0)  # two 16-bit matrices
    else:
        _require_same_vocabulary(candidate.model, config)
    if candidate.model == name:
        needed += target_bytes // config.size("num_hidden_layers", 1)
    device = choose_device(options.device, drafter=True)
    is_on_gpu = device.startswith("cuda") and torch.cuda.is_available()
    _require_room(needed, target_bytes, torch.cuda.mem_get_info(device)[0] if is_on_gpu else host_free)
    return size.to_download


def _size_of(model: str, revision: str | None) -> Size:
    place, wanted = place_and_file(model)
    repository = Repository(place, revision)
    for pattern in () if wanted else ("model*.safetensors", "pytorch_model*.bin"):
        if files := matching(repository.listing(), pattern):
            return repository.size(files)
    return repository.size(parts_of(choose_file(repository, wanted)))


def _require_same_vocabulary(model: str, target: Settings) -> None:
    """Another tokenizer would be mapped, but shows that the target only has its family's name."""
    for path in Repository(model).fetch(["config.json"]):
        ours = language_model(Settings.read(path)).get("vocab_size", int, 0)
        theirs = target.get("vocab_size", int, 0)
        if ours and theirs and abs(ours - theirs) > _PADDING * theirs:
            raise ConfigError(f"it has a vocabulary of {ours}, and the target one of {theirs}")


def _require_room(needed: int, target_bytes: int, free: int) -> None:
    """The target has the first claim. One that is larger than what is free runs elsewhere, or has loaded already."""
    claimed = 0
    if target_bytes <= free:
        claimed = target_bytes + min(target_bytes, _MOST_BESIDE_WEIGHTS)
    if claimed + needed > free:
        left = in_words(max(free - claimed, 0))
        raise ConfigError(f"it needs about {in_words(needed)} of memory, and the target leaves {left}")
