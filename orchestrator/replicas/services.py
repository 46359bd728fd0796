"""The targets and drafters behind one orchestrator, and the models that they serve."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from draftwire.errors import ConfigError, UnavailableError
from draftwire.generation import choose_model
from draftwire.info import PROTOCOL, DraftInfo, TargetInfo, TokenizerBundle
from draftwire.rpc.security import ClientTls
from draftwire.sampling import Opening
from draftwire.v1 import draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc
from draftwire.wire import draft as draft_wire
from draftwire.wire import target as target_wire
from orchestrator.options import ServiceOptions
from orchestrator.replicas.identities import Identities, ServedModel
from orchestrator.replicas.mapping import map_vocabulary
from orchestrator.replicas.pairing import check_drafter, check_target, made_for, objection
from orchestrator.replicas.pool import INFO_TIMEOUT, Pool, Replica
from orchestrator.replicas.routing import Router
from orchestrator.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_TOKENIZER_TIMEOUT = 120.0


class Services:
    def __init__(
        self,
        options: ServiceOptions,
        *,
        make_vocabulary: Callable[[TokenizerBundle], Vocabulary],
        default_names: Sequence[str],
        supervised: bool,
        check: Callable[[TargetInfo], None],
    ) -> None:
        """`check` raises ConfigError for a target that this orchestrator's flags cannot work with."""
        if not options.target:
            raise ConfigError("--target is needed: the address of a target service")
        files = options.service_ca_certs, options.service_certfile, options.service_keyfile
        if tls := ClientTls(*files) if any(files) else None:
            tls.credentials()
        self.options = options
        self.identities = Identities(default_names)
        self._check = check
        self._make_vocabulary = make_vocabulary
        self._changed = changed = asyncio.Condition()
        self.targets = Pool(
            "target", options.target, tls, target_pb2_grpc.TargetStub, self._inspect_target, changed, supervised
        )
        self.drafters = Pool(
            "draft", options.draft or (), tls, draft_pb2_grpc.DraftStub, self._inspect_drafter, changed, supervised
        )
        self._target_router, self._draft_router = Router(), Router()

    def require_models(self) -> dict[str, tuple[str, ...]]:
        if not (models := self.identities.models()):
            cause = self.targets.problems()
            # A target may be waiting to hear from a head which model it is for.
            if any(each.start_failure for each in self.drafters.replicas.values()):
                cause += f"; draft {self.drafters.problems()}"
            raise UnavailableError(f"no target has answered yet ({cause})")
        return models

    def model(self, name: str | None) -> ServedModel:
        """What a new request gets that gives this name, or none."""
        name = choose_model(name, self.require_models())
        return self.identities.newest(name, [each.info for each in self.targets_named(name) if each.info])

    async def watch(self) -> None:
        await asyncio.gather(self.targets.watch(), self.drafters.watch())

    async def started(self) -> None:
        """Wait until requests can be served. A replica that is refused this early is a mistake in the set-up."""
        pools = self.targets, self.drafters

        def refusals() -> list[str]:
            return [
                f"{pool.role} {replica.address} is refused: {replica.problem}"
                for pool in pools
                for replica in pool.replicas.values()
                if replica.refused
            ]

        deadline = asyncio.get_running_loop().time() + self.options.startup_timeout
        await self.wait_for(lambda: refusals() or self.targets.usable(), None)
        # A drafter can be judged only once there is a target, so it gets a moment even after a slow start.
        patience = max(deadline - asyncio.get_running_loop().time(), min(self.options.startup_timeout, 1.0))
        await self.wait_for(lambda: refusals() or all(pool.all_answered() for pool in pools), patience)
        if refusals():
            raise ConfigError(refusals()[0])
        self.identities.check_default_names()
        for pool in pools:
            pool.end_start_up()

    async def wait_for(self, condition: Callable[[], object], seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)

    async def require_target(self, name: str, seconds: float) -> ServedModel:
        await self.wait_for(lambda: self.targets_named(name), seconds)
        model = self.model(name)
        if not self.targets_named(name):
            raise self._no_target(model)
        return model

    def targets_named(self, name: str) -> list[Replica[TargetInfo]]:
        return [each for each in self.targets.usable() if each.info and name in self.identities.names_of(each.info)]

    def targets_for(self, model: ServedModel) -> list[Replica[TargetInfo]]:
        named = self.targets_named(model.name)
        return [each for each in named if each.info and not objection(check_target, each.info, model.target)]

    def choose_target(self, opening: Opening, model: ServedModel) -> Replica[TargetInfo]:
        if replicas := self.targets_for(model):
            return self._target_router.choose(replicas, opening)
        raise self._no_target(model)

    def models_for(self, drafter: Replica[DraftInfo]) -> list[ServedModel]:
        return [model for model in self.identities.versions() if self._is_paired(drafter, model)]

    def drafters_for(self, model: ServedModel) -> list[Replica[DraftInfo]]:
        return [each for each in self.drafters.usable() if self._is_paired(each, model)]

    def choose_drafter(self, opening: Opening, model: ServedModel, failed: str = "") -> Replica[DraftInfo] | None:
        """The one at the address `failed` is the last resort."""
        paired = self.drafters_for(model)
        others = [replica for replica in paired if replica.address != failed]
        return self._draft_router.choose(others or paired, opening) if paired else None

    def _is_paired(self, drafter: Replica[DraftInfo], model: ServedModel) -> bool:
        if not drafter.info:
            return False
        is_mapped = model.target.model.tokenizer_fingerprint in drafter.vocabularies
        if not is_mapped and objection(check_drafter, drafter.info, model.target):
            return False
        own = made_for(drafter.info, self.identities.versions())
        return not own or model.name in own

    def _no_target(self, model: ServedModel) -> UnavailableError:
        problems = [
            f"{each.address}: {each.problem or objection(check_target, each.info, model.target)}"
            for each in self.targets.replicas.values()
            if each.info and model.name in self.identities.names_of(each.info)
        ]
        # One that has never started could be this model's.
        unknown = (each for each in self.targets.replicas.values() if not each.info)
        problems += [f"{each.address}: {each.problem}" for each in unknown if each.start_failure]
        cause = "; ".join(problems) or "none has that name any more"
        return UnavailableError(f"no target is available for {model.name} ({cause})")

    async def _inspect_target(self, replica: Replica[TargetInfo]) -> TargetInfo:
        info = target_wire.decode_info(await _ask_info(replica, target_pb2.TargetInfoRequest()))
        started = time.monotonic() - info.uptime_seconds  # now, since its tokenizer may take seconds to come
        self._check(info)
        if info not in self.identities:
            call = replica.stub.GetTokenizer(target_pb2.GetTokenizerRequest(), timeout=_TOKENIZER_TIMEOUT)
            bundle = target_wire.decode_tokenizer([part async for part in call])
            vocabulary = await asyncio.to_thread(self._make_vocabulary, bundle)
            self.identities.add(info, vocabulary)
        others = (each.info for each in self.targets.replicas.values() if each is not replica and each.info)
        self.identities.observe(info, started, (*others, *self.targets.departed.values()))
        return info

    async def _inspect_drafter(self, replica: Replica[DraftInfo]) -> DraftInfo:
        info = draft_wire.decode_info(await _ask_info(replica, draft_pb2.DraftInfoRequest()))
        if not self.identities.versions():
            replica.problem = "it is waiting for a target"
            await self.wait_for(self.identities.versions, None)
        if self.drafters.starting and not replica.info:
            # It may be for a target that is a moment slower to answer.
            await self.wait_for(self.targets.all_asked, INFO_TIMEOUT)
        models = self.identities.versions()
        replica.vocabularies = await self._map_vocabularies(replica, info, models)
        objections = [objection(check_drafter, info, model.target) for model in models]
        if all(objections) and not replica.vocabularies:
            if self.targets.all_answered() and self.targets.all_asked():
                raise ConfigError("; ".join(dict.fromkeys(objections)))
            raise UnavailableError(f"it may be for a target that has not answered yet, since {objections[0]}")
        if not replica.info and info.trained_for and info.hidden_state_indices.taps and not made_for(info, models):
            log.warning(
                "%s was trained for %s, so other models may accept less of it", info.model.name, info.trained_for
            )
        return info

    async def _map_vocabularies(
        self, replica: Replica[DraftInfo], info: DraftInfo, models: Sequence[ServedModel]
    ) -> frozenset[str]:
        """A draft model that shares one model's tokenizer is lent only to those that have no other drafter."""
        tokenizer = info.model.tokenizer_fingerprint
        if info.hidden_state_indices.taps or not tokenizer:
            return frozenset()
        own = made_for(info, models)
        wanted = [model for model in models if not own or model.name in own]
        foreign = [model for model in wanted if model.target.model.tokenizer_fingerprint != tokenizer]
        if len(foreign) < len(wanted):
            foreign = [model for model in foreign if self.drafters_for(model) in ([], [replica])]
        by_tokenizer = {model.target.model.tokenizer_fingerprint: model for model in foreign}
        return frozenset([key for key, model in by_tokenizer.items() if await map_vocabulary(model, replica, info)])


async def _ask_info(replica: Replica[Any], request: object) -> Any:
    asked = time.perf_counter()
    reply = await replica.stub.Info(request, timeout=INFO_TIMEOUT)
    replica.answered_in(1e3 * (time.perf_counter() - asked))
    if reply.protocol != PROTOCOL:
        theirs = reply.protocol or 1  # which had no such field
        raise ConfigError(
            f"it speaks protocol {theirs}, and this orchestrator {PROTOCOL}: run the same release of both"
        )
    return reply
