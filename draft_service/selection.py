"""From a --model to the drafter that serves it."""

import logging
from dataclasses import replace
from pathlib import PurePath

from draft_service.candidates import Candidate, candidates
from draft_service.drafters.base.drafter import Drafter
from draft_service.drafters.suffix import SuffixDrafter
from draft_service.options import DraftOptions
from draftwire.engine.backends.host_memory import free_memory
from draftwire.errors import ConfigError, first_line
from draftwire.process.options import HeadOptions
from draftwire.process.reporting import Reporter

log = logging.getLogger(__name__)


def load_drafter(options: DraftOptions, reporter: Reporter) -> Drafter:
    if options.model == "auto":
        return _best_drafter(options, reporter)
    if options.model == "suffix":
        if options.drafter.head != HeadOptions():
            raise ConfigError("the suffix drafter has no aux layers, RoPE base or norm flags to override")
        return SuffixDrafter(options.drafter.suffix_store_tokens)
    if options.drafter.suffix_store_tokens:
        raise ConfigError("--suffix-store-tokens is for the suffix drafter")
    from draft_service.networks import load_network_drafter  # imports torch, which the suffix drafter does without

    return load_network_drafter(options, reporter)


def _best_drafter(options: DraftOptions, reporter: Reporter) -> Drafter:
    """Nobody asked for any of them by name, so one that cannot be downloaded or used is no error."""
    target = options.target.target_model
    if not target:
        raise ConfigError("--model auto chooses by the target, so give --target-model")
    free = free_memory().bytes  # now, since the target may be loading beside this program
    if not options.drafter.suffix_store_tokens:
        for candidate in candidates(target, options.target.target_revision):
            try:
                return _load_candidate(candidate, options, free, reporter)
            except (ConfigError, OSError, RuntimeError) as error:  # torch's lack of memory is the last of these
                log.warning("not drafting with %s: %s", candidate.description, first_line(error))
    log.info("drafting by suffix, which needs no model; --draft-model names a small model or a head")
    return load_drafter(replace(options, model="suffix"), reporter)


def _load_candidate(candidate: Candidate, options: DraftOptions, free: int, reporter: Reporter) -> Drafter:
    # These import torch, which the suffix drafter does without.
    from draft_service.networks import load_network_drafter
    from draft_service.suitability import require_suitable

    download = require_suitable(candidate, options, free, reporter.progress)
    otherwise = "--draft-model names another, or suffix, or none"
    if download:  # a warning, which the commands that are otherwise quiet show too
        log.warning("drafting with %s: a download of %.0f MB; %s", candidate.description, download / 1e6, otherwise)
    else:
        log.info("drafting with %s: nothing to download; %s", candidate.description, otherwise)
    chosen = replace(options, model=candidate.model, device=replace(options.device, revision=candidate.revision))
    return load_network_drafter(chosen, reporter, head_only=candidate.model == options.target.target_model)


def assigned(drafter: Drafter, target: str | None) -> Drafter:
    """Tells orchestrators which model it is for. `target` is --target-model, which overrules a head's own word."""
    if target:
        name, trained_for = drafter.info.model.name, drafter.info.trained_for
        if trained_for and PurePath(trained_for).name != PurePath(target).name:
            log.warning("%s was trained for %s, so %s may accept less of it", name, trained_for, target)
        drafter.info = replace(drafter.info, trained_for=target)
    return drafter
