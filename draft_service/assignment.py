"""Telling an orchestrator with several models which of them a drafter is for."""

import logging
from dataclasses import replace
from pathlib import PurePath

from draft_service.drafters.base.drafter import Drafter

log = logging.getLogger(__name__)


def assigned(drafter: Drafter, target: str | None) -> Drafter:
    """`target` is --target-model, which overrules the one that a head names."""
    if target:
        name, trained_for = drafter.info.model.name, drafter.info.trained_for
        if trained_for and PurePath(trained_for).name != PurePath(target).name:
            log.warning("%s was trained for %s, so %s may accept less of it", name, trained_for, target)
        drafter.info = replace(drafter.info, trained_for=target)
    return drafter
