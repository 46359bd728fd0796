"""The models that the targets run, by name. A name has one identity, except while a rollout replaces it."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from draftwire.errors import ConfigError
from draftwire.info import TargetInfo
from orchestrator.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    """What a request is opened for. Only a replica of this name that passes `check_target` may run that request."""

    name: str  # the one that replies give
    target: TargetInfo
    vocabulary: Vocabulary


@dataclass
class _Version:
    info: TargetInfo
    vocabulary: Vocabulary
    since: float  # when its oldest replica started
    names: tuple[str, ...] = ()


def _key(info: TargetInfo) -> tuple[object, ...]:
    return info.served_names, info.model.name, *_content(info)


def _content(info: TargetInfo) -> tuple[str, str]:
    return info.output_fingerprint, info.bundle_fingerprint


class Identities:
    """An identity is an `output_fingerprint`: replicas that share one continue a sequence alike.

    A new chat template, or new defaults, make a new version of it: new requests take those, on any of its replicas.
    """

    def __init__(self, default_names: Sequence[str]) -> None:
        """`default_names` are for the targets that have none of their own."""
        self._default_names = tuple(default_names)
        self._known: dict[tuple[object, ...], _Version] = {}
        self._serving: dict[str, str] = {}  # the identity that each model's latest request got

    def __contains__(self, info: TargetInfo) -> bool:
        return _key(info) in self._known

    def add(self, info: TargetInfo, vocabulary: Vocabulary) -> None:
        self._known.setdefault(_key(info), _Version(info, vocabulary, time.monotonic()))

    def observe(self, info: TargetInfo, started: float, others: Iterable[TargetInfo]) -> None:
        """Take in one replica's Info, and forget what no replica runs, so that a rollback counts as new."""
        version = self._known[_key(info)]
        version.info, version.since = info, min(version.since, started)
        running = {_key(each) for each in (info, *others)}
        self._known = {key: each for key, each in self._known.items() if key in running}
        for each in self._known.values():
            each.names = each.info.served_names or self._default_names or self._sources(each.info)

    def check_default_names(self) -> None:
        """Several names before several models read as one for each, but would all go to the newest."""
        unnamed = {
            each.info.output_fingerprint: each.info for each in self._known.values() if not each.info.served_names
        }
        sources = sorted({info.model.name for info in unnamed.values()})
        if len(self._default_names) > 1 and len(sources) > 1:
            raise ConfigError(
                f"the orchestrator's --served-model-name gives all its names to one model, but the targets run "
                f"{' and '.join(sources)}; give each target its own --served-model-name"
            )

    def names_of(self, info: TargetInfo) -> tuple[str, ...]:
        """All that a target answers to. Replies give the first."""
        return self._known[_key(info)].names

    def models(self) -> dict[str, tuple[str, ...]]:
        """Each model's name, with all that it answers to. One whose targets are down is among them."""
        models: dict[str, tuple[str, ...]] = {}
        for names in sorted(each.names for each in self._known.values()):
            models[names[0]] = tuple(dict.fromkeys((*models.get(names[0], ()), *names)))
        return models

    def versions(self) -> list[ServedModel]:
        """Both sides of a rollout are among them."""
        return [ServedModel(each.names[0], each.info, each.vocabulary) for each in self._known.values()]

    def newest(self, name: str, usable: Sequence[TargetInfo]) -> ServedModel:
        """What a new request for a known name gets, within the limits of all its `usable` replicas."""
        candidates = usable or [each.info for each in self._known.values() if name in each.names]
        info = max(candidates, key=lambda each: self._known[_key(each)].since)
        identity, version = info.output_fingerprint, self._known[_key(info)]
        replicas = [each for each in candidates if each.output_fingerprint == identity]
        target = replace(
            info,
            model=replace(info.model, max_model_len=min(each.model.max_model_len for each in replicas)),
            max_tree_nodes=min(each.max_tree_nodes for each in replicas),
            trees=all(each.trees for each in replicas),
        )
        if usable and self._serving.setdefault(name, identity) != identity:
            self._serving[name] = identity
            log.warning("new requests for %s now go to %s (identity %s)", name, info.model.name, identity[:12])
        return ServedModel(version.names[0], target, version.vocabulary)

    def _sources(self, info: TargetInfo) -> tuple[str, ...]:
        """Hosts may keep the same files in different folders, and are still replicas of one model."""
        unnamed = (each.info for each in self._known.values() if not each.info.served_names)
        return tuple(sorted(each.model.name for each in unnamed if _content(each) == _content(info)))
