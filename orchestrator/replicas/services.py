"""The targets and drafters behind one orchestrator, and the model that they serve."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath

from draftwire.errors import ConfigError, UnavailableError
from draftwire.info import DraftInfo, TargetInfo
from draftwire.rpc.security import ClientTls
from draftwire.v1 import draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc
from draftwire.wire import draft as draft_wire
from draftwire.wire import target as target_wire
from orchestrator.options import ServiceOptions
from orchestrator.replicas.identities import Identities, ServedModel
from orchestrator.replicas.mapping import mapped_onto
from orchestrator.replicas.pairing import check_drafter, check_target, objection
from orchestrator.replicas.pool import INFO_TIMEOUT, Pool, Replica
from orchestrator.replicas.routing import Router
from orchestrator.text.parsing.forms import Parsers
from orchestrator.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_TOKENIZER_TIMEOUT = 120.0


class Services:
    def __init__(
        self,
        options: ServiceOptions,
        chat_template: str | None,
        supervised: bool,
        check: Callable[[TargetInfo], None] = lambda target: None,
        parsers: Parsers | None = None,
    ) -> None:
        """`check` raises ConfigError for a target that this orchestrator's flags cannot work with."""
        if not options.target:
            raise ConfigError("--target is needed: the address of a target service")
        files = options.service_ca_certs, options.service_certfile, options.service_keyfile
        if tls := ClientTls(*files) if any(files) else None:
            tls.credentials()
        self.options = options
        self.identities = Identities()
        self._check = check
        self._chat_template = chat_template
        self._parsers = parsers
        self._changed = changed = asyncio.Condition()
        self.targets = Pool(
            "target", options.target, tls, target_pb2_grpc.TargetStub, self._inspect_target, changed, supervised
        )
        self.drafters = Pool(
            "draft", options.draft or (), tls, draft_pb2_grpc.DraftStub, self._inspect_drafter, changed, supervised
        )
        self._target_router, self._draft_router = Router(), Router()

    @property
    def model(self) -> ServedModel | None:
        """What a new request gets. None until a target has answered."""
        return self.identities.newest([replica.info for replica in self.targets.usable() if replica.info])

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
        for pool in pools:
            pool.end_start_up()

    async def wait_for(self, condition: Callable[[], object], seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)

    async def require_target(self, seconds: float) -> ServedModel:
        await self.wait_for(self.targets.usable, seconds)
        model = self.model
        if not model or not self.targets.usable():
            raise UnavailableError(f"no target is available ({self.targets.problems()})")
        return model

    def targets_for(self, model: ServedModel) -> list[Replica[TargetInfo]]:
        usable = self.targets.usable()
        return [each for each in usable if each.info and not objection(check_target, each.info, model.target)]

    def choose_target(self, tokens: Sequence[int], model: ServedModel | None = None) -> Replica[TargetInfo]:
        """For a request that was opened for `model`, or else for a new one."""
        model = model or self.model
        if model and (replicas := self.targets_for(model)):
            return self._target_router.choose(replicas, tokens)
        problems = [
            f"{each.address}: {each.problem or objection(check_target, each.info, model.target)}"
            for each in self.targets.replicas.values()
            if model and each.info
        ]
        raise UnavailableError(f"no target is available ({'; '.join(problems) or self.targets.problems()})")

    def choose_drafter(
        self, tokens: Sequence[int], failed: str = "", target: TargetInfo | None = None, salted: bool = False
    ) -> Replica[DraftInfo] | None:
        """One that suits `target`. The one at the address `failed` is the last resort."""
        usable = [
            each
            for each in self.drafters.usable()
            if not (target and each.info and objection(check_drafter, each.info, target))
            # One of an earlier release would share a salted sequence's cache with all.
            and not (salted and each.info and "cache_salt" not in each.info.features)
        ]
        others = [replica for replica in usable if replica.address != failed]
        return self._draft_router.choose(others or usable, tokens) if usable else None

    async def _inspect_target(self, replica: Replica[TargetInfo]) -> TargetInfo:
        info = target_wire.decode_info(await replica.stub.Info(target_pb2.TargetInfoRequest(), timeout=INFO_TIMEOUT))
        self._check(info)
        if info not in self.identities:
            call = replica.stub.GetTokenizer(target_pb2.GetTokenizerRequest(), timeout=_TOKENIZER_TIMEOUT)
            bundle = target_wire.decode_tokenizer([part async for part in call])
            vocabulary = await asyncio.to_thread(Vocabulary, bundle, self._chat_template, self._parsers)
            self.identities.add(info, vocabulary, at_start_up=self.targets.starting)
        others = (each.info for each in self.targets.replicas.values() if each is not replica and each.info)
        self.identities.observe(info, others)
        return info

    async def _inspect_drafter(self, replica: Replica[DraftInfo]) -> DraftInfo:
        asked = time.perf_counter()
        info = draft_wire.decode_info(await replica.stub.Info(draft_pb2.DraftInfoRequest(), timeout=INFO_TIMEOUT))
        replica.answered_in(1e3 * (time.perf_counter() - asked))
        if not self.model:
            replica.problem = "it is waiting for a target"
            await self.wait_for(lambda: self.model, None)
        if not self._suits_a_target(info) and self.drafters.starting:
            # In a rollout, it may be for a target that is a moment slower to answer.
            await self.wait_for(self.targets.all_asked, INFO_TIMEOUT)
        assert self.model
        if not self._suits_a_target(info):
            info = await mapped_onto(self.model, replica, info)
            check_drafter(info, self.model.target)
        served = self.model.target.model.name
        if not replica.info and info.trained_for and PurePath(info.trained_for).name != PurePath(served).name:
            log.warning("%s was trained for %s, so %s may accept less of it", info.model.name, info.trained_for, served)
        return info

    def _suits_a_target(self, drafter: DraftInfo) -> bool:
        return any(each.info and not objection(check_drafter, drafter, each.info) for each in self.targets.usable())
