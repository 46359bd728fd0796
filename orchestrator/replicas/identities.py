"""The models that the targets run. There is one, except while a rollout replaces it with another."""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from draftwire.info import TargetInfo
from orchestrator.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    """What a request is opened for. Only a replica that passes `check_target` against it may run that request."""

    target: TargetInfo
    vocabulary: Vocabulary


@dataclass
class _Version:
    vocabulary: Vocabulary
    since: float  # when its oldest replica started


def _version(info: TargetInfo) -> tuple[str, str]:
    return info.output_fingerprint, info.bundle_fingerprint


class Identities:
    """An identity is an `output_fingerprint`: replicas that share one continue a sequence alike.

    A new chat template, or new defaults, make a new version of it: new requests take those, on any of its replicas.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()  # of all that have been served, which clients may still ask for
        self._known: dict[tuple[str, str], _Version] = {}
        self._current: ServedModel | None = None

    def __contains__(self, info: TargetInfo) -> bool:
        return _version(info) in self._known

    def add(self, info: TargetInfo, vocabulary: Vocabulary, *, at_start_up: bool) -> None:
        # A target that does not know its uptime is of an earlier release, and so the old side of any rollout.
        since = -math.inf if at_start_up and not info.uptime_seconds else time.monotonic()
        self._known.setdefault(_version(info), _Version(vocabulary, since))

    def observe(self, info: TargetInfo, others: Iterable[TargetInfo]) -> None:
        """Take in one replica's Info, and forget what no replica runs, so that a rollback counts as new."""
        version = self._known[_version(info)]
        version.since = min(version.since, time.monotonic() - info.uptime_seconds)
        self.names.add(info.model.name)
        running = {_version(each) for each in (info, *others)}
        self._known = {key: each for key, each in self._known.items() if key in running}

    def newest(self, usable: Sequence[TargetInfo]) -> ServedModel | None:
        """The model for a new request, within the limits of all its replicas. With none usable, the last one."""
        if not usable:
            return self._current
        info = max(usable, key=lambda each: self._known[_version(each)].since)
        replicas = [each for each in usable if each.output_fingerprint == info.output_fingerprint]
        target = replace(
            info,
            model=replace(info.model, max_model_len=min(each.model.max_model_len for each in replicas)),
            max_tree_nodes=min(each.max_tree_nodes for each in replicas),
            trees=all(each.trees for each in replicas),
            features=info.features.intersection(*(each.features for each in replicas)),
        )
        if self._current and self._current.target.output_fingerprint != info.output_fingerprint:
            log.warning("new requests now go to %s (identity %s)", info.model.name, info.output_fingerprint[:12])
        self._current = ServedModel(target, self._known[_version(info)].vocabulary)
        return self._current
