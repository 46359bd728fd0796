"""From a --model to the drafter that serves it."""

import logging
from dataclasses import replace
from pathlib import PurePath

from draft_service.drafters.base.drafter import Drafter
from draft_service.drafters.suffix import SuffixDrafter
from draft_service.options import DraftOptions
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.reporting import Reporter

log = logging.getLogger(__name__)


def load_drafter(options: DraftOptions, reporter: Reporter) -> Drafter:
    if options.model == "auto":
        return _targets_own_layer(options, reporter) or load_drafter(replace(options, model="suffix"), reporter)
    if options.model == "suffix":
        if options.drafter.head != HeadOptions():
            raise ConfigError("the suffix drafter has no aux layers, RoPE base or norm flags to override")
        return SuffixDrafter(options.drafter.suffix_store_tokens)
    if options.drafter.suffix_store_tokens:
        raise ConfigError("--suffix-store-tokens is for the suffix drafter")
    from draft_service.networks import load_network_drafter  # imports torch, which the suffix drafter does without

    return load_network_drafter(options, reporter)


def _targets_own_layer(options: DraftOptions, reporter: Reporter) -> Drafter | None:
    """Nobody asked for it by name, so one that cannot be used is no error."""
    from draft_service.mtp_layers import declares_mtp_layers

    target = options.target.target_model
    if not target:
        raise ConfigError("--model auto chooses by the target, so give --target-model")
    if options.drafter.suffix_store_tokens or not declares_mtp_layers(target, options.target.target_revision):
        return None
    from draft_service.networks import load_network_drafter

    try:
        return load_network_drafter(replace(options, model=target), reporter, head_only=True)
    except ConfigError as error:
        log.warning("drafting by suffix, since the target's MTP layer cannot be used: %s", error)
        return None


def assigned(drafter: Drafter, target: str | None) -> Drafter:
    """Tells orchestrators which model it is for. `target` is --target-model, which overrules a head's own word."""
    if target:
        name, trained_for = drafter.info.model.name, drafter.info.trained_for
        if trained_for and PurePath(trained_for).name != PurePath(target).name:
            log.warning("%s was trained for %s, so %s may accept less of it", name, trained_for, target)
        drafter.info = replace(drafter.info, trained_for=target)
    return drafter
