"""A pool of replicas of one service: finding them, watching them, and knowing which can be used."""

import asyncio
import logging
import math
import socket
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import grpc

from draftwire.errors import ConfigError, UnavailableError, first_line
from draftwire.generation import ReplicaInfo
from draftwire.info import DraftInfo, Load, ModelInfo, TargetInfo
from draftwire.rpc.address import Address
from draftwire.rpc.calls import Call
from draftwire.rpc.channels import FAILED_TO_START, KEEPALIVE, LOADING, error_from_rpc, open_channel
from draftwire.rpc.security import ClientTls

log = logging.getLogger(__name__)

InfoT = TypeVar("InfoT", TargetInfo, DraftInfo)

INFO_TIMEOUT = 5.0
_HEALTHY_POLL_SECONDS = 1.0
_UNHEALTHY_POLL_SECONDS = 0.2
_RESOLVE_SECONDS = 3.0
_REMINDER_SECONDS = 30.0
_ANSWERS_KEPT = 8
_NOT_ASKED = "it has not answered yet"
_LOST_WHILE_LOADING = "it went away while it loaded its model (see its log; out of memory?)"
_SILENCES = 3  # in a row, after which a replica that still answers keepalives loses its streams


class Replica(Generic[InfoT]):
    def __init__(self, name: Address, address: Address, tls: ClientTls | None, stub: Callable[[Any], Any]) -> None:
        self.name = name
        self.address = str(address)
        # A certificate is for the name that was configured, whichever of its records this is.
        authority = "grpc.default_authority", str(name)
        self._open_channel = partial(open_channel, grpc.aio, self.address, tls, *KEEPALIVE, authority)
        self._new_stub = stub
        self._bulk_channel: Any = None
        self.channel = self._open_channel()
        self.stub = stub(self.channel)
        self.info: InfoT | None = None
        self.vocabularies = frozenset[str]()  # other tokenizers that a drafter has mapped, by fingerprint
        self.problem = _NOT_ASKED
        self.start_failure = ""  # the last one, until it serves
        self.refused = False
        self.listed = True  # a name still resolves to it
        self.sequences = 0  # ours
        self.other_sequences = 0  # other orchestrators', when it was last asked
        self.round_trip_ms = math.inf
        self.suspected = asyncio.Event()
        self.calls: set[Call[Any]] = set()  # that are cancelled if it falls silent
        self.silences = 0
        self._answer_times: deque[float] = deque(maxlen=_ANSWERS_KEPT)

    @property
    def usable(self) -> bool:
        return self.listed and not self.problem

    @property
    def load(self) -> int:
        return self.sequences + self.other_sequences

    @property
    def bulk_stub(self) -> Any:
        """On a connection of its own, for hidden states that tokens must not queue behind."""
        self._bulk_channel = self._bulk_channel or self._open_channel()
        return self._new_stub(self._bulk_channel)

    async def close(self) -> None:
        for channel in filter(None, (self.channel, self._bulk_channel)):
            await channel.close()

    def suspect(self, problem: str) -> None:
        """Stop using it until it has answered again."""
        self.problem = problem
        self.suspected.set()

    def is_unavailable(self, cause: str) -> None:
        """A service that cannot start is restarted over and over, and can say why for only a part of that time."""
        if cause.startswith(FAILED_TO_START):
            self.problem = self.start_failure = cause
            return
        if self.problem.startswith(LOADING) and cause != LOADING:
            self.start_failure = _LOST_WHILE_LOADING
        self.problem = cause
        if self.start_failure:
            self.problem += f"; before that, {self.start_failure}"

    def answered_in(self, ms: float) -> None:
        """A busy moment on either side only ever adds time, so the link's is the least of the latest."""
        self._answer_times.append(ms)
        self.round_trip_ms = min(self._answer_times)

    def describe(self) -> ReplicaInfo:
        model, load = (self.info.model, self.info.load) if self.info else (ModelInfo(), Load())
        return ReplicaInfo(self.address, self.problem, model, load)


class Pool(Generic[InfoT]):
    """`inspect` asks a replica for its Info, and raises ConfigError if it must not be used, or
    UnavailableError if it cannot be yet.
    """

    def __init__(
        self,
        role: str,
        names: Sequence[str],
        tls: ClientTls | None,
        stub: Callable[[Any], Any],
        inspect: Callable[[Replica[InfoT]], Awaitable[InfoT]],
        changed: asyncio.Condition,
        supervised: bool,
    ) -> None:
        self.role = role
        self.starting = True
        self.failovers = Counter[str]()  # streams that have lost their replica, by model
        self.names = list(dict.fromkeys(Address.parse(part) for name in names for part in name.split(",")))
        self.replicas: dict[Address, Replica[InfoT]] = {}
        # The last replica of each DNS name that has none now. Its model is down, and not unknown.
        self.departed: dict[Address, InfoT] = {}
        self._records: dict[Address, set[Address]] = {name: set() for name in self.names}
        self._tls = tls
        self._stub = stub
        self._inspect: Callable[[Replica[InfoT]], Awaitable[InfoT]] = inspect
        self._changed = changed
        self._supervised = supervised

    def usable(self) -> list[Replica[InfoT]]:
        """In the order of the flags, however their names resolved, so that a tie goes to the one named first."""
        usable = [replica for replica in self.replicas.values() if replica.usable]
        return sorted(usable, key=lambda replica: self.names.index(replica.name))

    def end_start_up(self) -> None:
        self.starting = False
        for replica in self.usable():
            self._announce(replica)

    def _announce(self, replica: Replica[InfoT]) -> None:
        if not self.starting:  # start-up may yet fail, and then its error stands alone
            log.info("%s %s is in use", self.role, replica.address)

    def all_answered(self) -> bool:
        answered = {address for address, replica in self.replicas.items() if replica.info}
        return all(addresses & answered for addresses in self._records.values())

    def all_asked(self) -> bool:
        return all(replica.problem != _NOT_ASKED for replica in self.replicas.values())

    def problems(self) -> str:
        found = [f"{replica.address}: {replica.problem}" for replica in self.replicas.values() if replica.problem]
        return "; ".join(found) or f"{', '.join(map(str, self.names))} does not resolve"

    async def watch(self) -> None:
        """Run until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for name in self.names:
                tasks.create_task(self._follow_name(name, tasks))

    async def _follow_name(self, name: Address, tasks: asyncio.TaskGroup) -> None:
        reminder = _Reminder()
        while True:
            try:
                addresses = await _resolve(name)
            except (OSError, UnicodeError) as error:
                # The replicas that it had stay, since a failing resolver says nothing about them.
                reminder.log(logging.WARNING, f"{self.role} {name} does not resolve, retrying: {error}")
            else:
                # A container may come back from a restart at another address.
                gone = [self.replicas[each] for each in self._records[name] - addresses]
                start_failure = next((each.start_failure for each in gone if each.start_failure), "")
                for address in addresses - self.replicas.keys():
                    self.replicas[address] = Replica(name, address, self._tls, self._stub)
                    self.replicas[address].start_failure = start_failure
                    tasks.create_task(self._watch_replica(address))
                self._records[name] = addresses
                for address, replica in self.replicas.items():
                    replica.listed = any(address in records for records in self._records.values())
                if addresses == {name}:
                    return
            await asyncio.sleep(_RESOLVE_SECONDS if self.usable() else 1.0)

    async def _watch_replica(self, address: Address) -> None:
        replica, reminder = self.replicas[address], _Reminder()
        try:
            while replica.listed or replica.sequences:
                replica.suspected.clear()
                was_usable = not replica.problem
                await self._poll(replica)
                if self.starting and (replica.refused or self._supervised):
                    pass  # start-up fails with a refusal as its error, and a parent reports on its own children
                elif replica.problem:
                    level = logging.INFO if replica.problem == LOADING else logging.WARNING
                    action = "is refused" if replica.refused else "is not available, retrying"
                    reminder.log(level, f"{self.role} {address} {action}: {replica.problem}")
                elif not was_usable:
                    reminder = _Reminder()
                    self._announce(replica)
                async with self._changed:
                    self._changed.notify_all()
                await asyncio.sleep(_UNHEALTHY_POLL_SECONDS)
                if not replica.problem or replica.refused:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(replica.suspected.wait(), _HEALTHY_POLL_SECONDS)
            log.info("%s %s has left", self.role, address)
        finally:
            del self.replicas[address]
            if replica.info and not any(each.name == replica.name for each in self.usable()):
                self.departed[replica.name] = replica.info
            await replica.close()

    async def _poll(self, replica: Replica[InfoT]) -> None:
        ours, silences = replica.sequences, 0
        try:
            info = await self._inspect(replica)
        except ConfigError as error:
            replica.problem, replica.refused = str(error), True
        except UnavailableError as error:
            replica.problem, replica.refused = str(error), False
        except grpc.RpcError as error:
            replica.refused = error.code() == grpc.StatusCode.UNIMPLEMENTED
            cause = str(error_from_rpc(error, replica.address)).removeprefix(f"cannot reach {replica.address}: ")
            if replica.refused:
                replica.problem = f"it is not a Draftwire {self.role} service"
            elif error.code() == grpc.StatusCode.UNAVAILABLE:
                replica.is_unavailable(cause)
            else:
                replica.problem = cause
            silences = replica.silences + 1 if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else 0
        except Exception as error:
            # What one replica sends must not stop the watch over the others.
            log.debug("inspecting %s failed", replica.address, exc_info=True)
            replica.problem, replica.refused = f"its answer cannot be used: {first_line(error)}", True
        else:
            replica.info, replica.refused = info, False
            if not replica.suspected.is_set():  # or this answer may be from before a stream lost it
                replica.problem = ""
            replica.start_failure = ""
            self.departed.pop(replica.name, None)
            replica.other_sequences = max(info.load.open_sequences - max(ours, replica.sequences), 0)
        replica.silences = silences
        if silences >= _SILENCES:
            for call in list(replica.calls):
                call.cancel()


class _Reminder:
    """Logs a lasting problem when it changes, and now and then while it does not."""

    def __init__(self) -> None:
        self._last = "", 0.0

    def log(self, level: int, message: str) -> None:
        if message != self._last[0] or time.monotonic() > self._last[1] + _REMINDER_SECONDS:
            self._last = message, time.monotonic()
            log.log(level, "%s", message)


async def _resolve(name: Address) -> set[Address]:
    if name.host == "localhost":
        return {name}
    records = await asyncio.get_running_loop().getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    # A host with addresses of both families is one replica.
    chosen = [record for record in records if record[0] == socket.AF_INET] or records
    return {Address(str(record[4][0]), name.port) for record in chosen}
