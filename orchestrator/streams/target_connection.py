"""One Verify call: how far its target may lead, and the results that have come."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from draftwire.hidden_states import NO_STATES, HiddenStateIndices, HiddenStates
from draftwire.info import TargetInfo
from draftwire.limits import MAX_LEAD, MAX_VERIFY_BYTES, SUSPECT_RESULTS
from draftwire.rpc.calls import Caller, Ending
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2 as pb
from draftwire.verdict import TokenLogprobs, Verdict
from draftwire.wire import common
from draftwire.wire import target as wire
from orchestrator.replicas.pool import Replica


class TargetConnection:
    def __init__(
        self,
        replica: Replica[TargetInfo],
        opening: pb.VerifyOpen,
        metadata: Sequence[tuple[str, str]],
        on_states: Callable[[HiddenStates], None],
    ) -> None:
        self.replica = replica
        self.verdicts = deque[Verdict]()
        self.ending: Ending | None = None
        self.limit = -1  # the target starts passes while it has committed no more than this
        self._leads = False  # as its first result shows
        self._lead = 0
        self._indices = NO_STATES
        self._on_states = on_states
        self._scores: list[TokenLogprobs] = []
        self._awaits_admission = opening.suspect
        self._results_alone = 0  # still to come before the target starts another sequence
        self._news: asyncio.Future[None] | None = None
        caller = Caller(self._receive, self._ended, metadata)
        self._call = replica.open(replica.stub.Verify, pb.VerifyResponse, MAX_VERIFY_BYTES, caller)
        self._call.send(pb.VerifyRequest(open=opening))
        replica.streams += 1
        replica.calls.add(self._call)

    @property
    def is_alone(self) -> bool:
        """It has been admitted as a suspect, so a failure of the target now is its doing."""
        return self._results_alone > 0

    @property
    def is_leading(self) -> bool:
        return self._leads and self._lead > 0

    async def exchange(self, committed: int, tree: TokenTree, indices: HiddenStateIndices, lead: int) -> Verdict | None:
        """The next result, or None once the stream has ended. A round is sent only if it says something new."""
        while self._awaits_admission and not self.ending:
            await self._await_news()
        has_room = self._leads and lead and self.limit - committed >= lead // 2
        if not has_room or tree.tokens or (indices is not self._indices and indices != self._indices):
            self._call.send(wire.encode_round(committed, tree, indices, lead))
            self.limit, self._indices, self._lead = committed + lead, indices, lead
        while not self.verdicts and not self.ending:
            await self._await_news()
        return self.verdicts.popleft() if self.verdicts else None

    def offer(self, base: int, tree: TokenTree) -> None:
        """A late proposal, which leaves the limit where it is."""
        if self.is_leading and 0 <= self.limit - base <= MAX_LEAD:
            self._call.send(wire.encode_round(base, tree, self._indices, self.limit - base))

    def close(self, finished: bool) -> None:
        if finished:
            self._call.close()
        else:
            self._call.cancel()
        self.replica.streams -= 1
        self.replica.calls.remove(self._call)

    def _await_news(self) -> asyncio.Future[None]:
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def _tell(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _receive(self, response: pb.VerifyResponse) -> None:
        kind = response.WhichOneof("kind")
        if kind == "result":
            self._take(wire.decode_verdict(response.result))
        elif kind == "hidden_states":
            self._on_states(common.decode_states(response.hidden_states))
        elif kind == "prompt_logprobs":
            self._scores += map(common.decode_logprobs, response.prompt_logprobs.entries)
        elif kind == "admitted":
            self._awaits_admission, self._results_alone = False, SUSPECT_RESULTS
            self._tell()

    def _take(self, verdict: Verdict) -> None:
        if self._scores:
            verdict, self._scores = replace(verdict, prompt_logprobs=tuple(self._scores)), []
        self._leads = verdict.tree is not None
        if self._results_alone:
            self._results_alone = self._results_alone - 1 if self._leads else 0
        self.verdicts.append(verdict)
        self._tell()

    def _ended(self, ending: Ending) -> None:
        self.ending = ending
        self._tell()
