"""One sequence on the target: running its proposals, and walking them with the sampler."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from draftwire.engine.engine import Engine
from draftwire.engine.runner import Output, Segment
from draftwire.engine.sampling.sampler import Sampler
from draftwire.engine.scheduler import Job, Sequel, run_whole
from draftwire.engine.state_packing import pack_states
from draftwire.errors import OutOfStepError, require
from draftwire.hidden_states import ITEM_BYTES, HiddenStateIndices, HiddenStates, Rows
from draftwire.info import TargetInfo
from draftwire.limits import CHUNK_BYTES
from draftwire.tree import ROOT, TokenTree
from draftwire.verdict import TokenLogprobs, Verdict
from target_service.walk import choose_draw, prompt_scores, scoring_draw, walk

_SCORED_ROWS = 64  # of a prompt, whose logits are held at once

NextPass = Callable[[], tuple[TokenTree, HiddenStateIndices] | None]  # None stops
_Outcome = Verdict | Callable[[], Verdict]  # or the walk that will give it


class Verification:
    """Between rounds, the cache holds every committed token but the last, or else nothing.

    A sequence with a grammar is walked off the engine's thread, and its path is committed by its next round.
    """

    def __init__(self, engine: Engine, info: TargetInfo, sampler: Sampler, threads: Executor | None = None) -> None:
        """`threads` are for walking under a grammar, which can take seconds."""
        self.tokens = sampler.tokens
        self._threads = threads
        self._engine = engine
        self._info = info
        self._sampler = sampler
        self._sequence = engine.open()
        self._cached_tokens: int | None = None

    @property
    def finished(self) -> bool:
        return self._sampler.finished

    def validate(self, tree: TokenTree, indices: HiddenStateIndices) -> None:
        if tree.tokens or tree.parents:
            tree.validate(self._info.model.vocab_size, self._info.max_tree_nodes)
            require(self._info.trees or tree.is_chain, "this target verifies only chains")
        if indices.taps or indices.rows:
            indices.validate(self._info.model.layers)

    async def round(
        self, committed: int, tree: TokenTree, indices: HiddenStateIndices, on_states: Callable[[HiddenStates], object]
    ) -> Verdict:
        """One pass, in step with the caller. `on_states` is called on the engine's thread."""
        if self.finished:
            raise OutOfStepError("the sequence has ended")
        if committed != len(self.tokens):
            raise OutOfStepError(f"the round says that {committed} tokens are committed, but {len(self.tokens)} are")
        self.validate(tree, indices)
        nodes = self._usable_nodes(tree)
        verdict = await self._run(*self._job(tree, indices, on_states))
        if verdict.tree and not tree:  # a fused head's
            return verdict
        return replace(verdict, accepted=tuple(nodes[node] for node in verdict.accepted), tree=None)

    async def run_while(self, next_pass: NextPass, on_verdict: Callable[[Verdict], None]) -> None:
        """One pass after another, with no gap. `next_pass` is called on either thread, and `on_verdict` on the loop."""

        def sequel(verdict: _Outcome) -> tuple[Job[_Outcome], int] | None:
            following = next_pass() if isinstance(verdict, Verdict) else None
            if following is None:
                return None
            self._engine.post(partial(on_verdict, cast(Verdict, verdict)))
            return self._job(*following)

        while following := next_pass():
            on_verdict(await self._run(*self._job(*following), sequel))

    def close(self) -> None:
        self._engine.release(self._sequence)
        self._sampler.constraint = None  # ends its process now, and not at some later collection of garbage

    @property
    def _must_score(self) -> bool:
        return self._sampler.opening.prompt_logprobs is not None and self._cached_tokens is None

    async def _run(self, job: Job[_Outcome], slots: int, sequel: Sequel | None = None) -> Verdict:
        salt, length = self._sampler.opening.salt, partial(len, self.tokens)
        outcome = await self._engine.run(self._sequence, job, slots, self._reusable, salt, sequel, length)
        if isinstance(outcome, Verdict):
            return outcome
        return await asyncio.get_running_loop().run_in_executor(self._threads, outcome)

    def _reusable(self) -> list[int]:
        """A cached position has no logits."""
        return [] if self._must_score else self.tokens[:-1]

    def _usable_nodes(self, tree: TokenTree) -> list[int]:
        """The nodes that lie within the length limit and LongRoPE's boundary, and fit in the cache."""
        runner, committed = self._engine.runner, len(self.tokens)
        room = min(self._sampler.opening.max_length - committed, runner.capabilities.deepest_node(committed))
        within = [node for node, depth in enumerate(tree.depths) if depth <= room]
        return within[: (runner.capabilities.sequence_slots or runner.total_slots) - committed]

    def _job(
        self, tree: TokenTree, indices: HiddenStateIndices, on_states: Callable[[HiddenStates], object] | None = None
    ) -> tuple[Job[_Outcome], int]:
        """And the slots that it needs."""
        if tree:
            nodes = self._usable_nodes(tree)
            tree = tree if len(nodes) == len(tree) else tree.subtree(nodes)
        return self._verify(tree, indices, on_states, time.perf_counter()), len(self.tokens) + len(tree.tokens)

    def _verify(
        self,
        tree: TokenTree,
        indices: HiddenStateIndices,
        on_states: Callable[[HiddenStates], object] | None,
        arrived: float,
    ) -> Job[_Outcome]:
        started = time.perf_counter()
        engine, sampler, tokens = self._engine, self._sampler, self.tokens
        root = len(tokens) - 1
        self._commit()
        position = engine.runner.length(self._sequence)
        # After a pre-emption the prefill runs again, but its hidden states have been sent.
        send = on_states if indices.rows == Rows.ALL and self._cached_tokens is None else None
        must_score = self._must_score
        if self._cached_tokens is None:
            self._cached_tokens = position

        def on_output(output: Output) -> None:
            nonlocal position
            if send and output.taps is not None:
                self._send_in_chunks(position, output.taps[: root - position], send)
            position += output.rows

        taps = indices.taps if indices.rows else ()
        scores = (yield from self._score_prompt(taps, on_output)) if must_score else ()
        draw = choose_draw(engine.runner.capabilities, sampler, tree)
        room = sampler.opening.max_length - len(tokens) - 1
        output = yield from run_whole(
            Segment(self._sequence, tokens[position:], tree, 1 + len(tree.tokens), None, taps, draw, room), on_output
        )
        tree = output.tree or tree
        pass_rows, prefill_rows = engine.pass_rows, engine.prefill_rows

        def conclude() -> Verdict:
            walked = walk(tree, output.logits, sampler, output.tokens, output)
            return Verdict(
                walked.accepted,
                walked.tokens,
                walked.logprobs,
                self._accepted_states(tree, walked, output, indices),
                self._cached_tokens or 0,
                1e3 * (started - arrived),
                1e3 * (time.perf_counter() - started),
                pass_rows,
                scores,
                tree,
                prefill_rows,
                engine.open_sequences,
            )

        if sampler.constraint:
            return conclude
        verdict = conclude()
        if tree.tokens:
            self._commit()
        return verdict

    def _score_prompt(
        self, taps: tuple[int, ...], on_output: Callable[[Output], None]
    ) -> Job[tuple[TokenLogprobs, ...]]:
        """Run all of the prompt but its last token, and keep of each row's logits only the few that were asked for."""
        opening = self._sampler.opening
        prompt = opening.tokens[: opening.prompt_length]
        # A runner that verifies no proposal gives one row's logits in a pass.
        step = 1 if self._engine.runner.capabilities.max_nodes == 0 else _SCORED_ROWS
        alternatives = opening.prompt_logprobs or 0
        scores: list[TokenLogprobs] = []
        for start in range(0, len(prompt) - 1, step):
            following = prompt[start + 1 : start + 1 + step]
            trunk = prompt[start : start + len(following)]
            draw = scoring_draw(self._engine.runner.capabilities, following, alternatives)
            segment = Segment(self._sequence, trunk, outputs=len(trunk), taps=taps, draw=draw)
            scores += prompt_scores((yield from run_whole(segment, on_output)), following, alternatives)
        return tuple(scores)

    def _commit(self) -> None:
        """Keep the nodes that the walk accepted, but for one that holds the last token."""
        runner, sequence = self._engine.runner, self._sequence
        if branch := runner.branch(sequence):
            runner.commit(sequence, branch.follow(self._sampler.tokens[runner.length(sequence) : -1]))

    def _accepted_states(
        self, tree: TokenTree, verdict: Verdict, output: Output, indices: HiddenStateIndices
    ) -> HiddenStates | None:
        if output.taps is None:
            return None
        rows = [node - len(tree) for node in (ROOT, *verdict.accepted[: len(verdict.tokens) - 1])]
        rows = rows[-1:] if indices.rows == Rows.LAST else rows
        return pack_states(len(self._sampler.tokens) - 1 - len(rows), output.taps[rows], self._info.model.dtype)

    def _send_in_chunks(self, start: int, states: torch.Tensor, send: Callable[[HiddenStates], object]) -> None:
        dtype = self._info.model.dtype
        rows = max(1, CHUNK_BYTES // (states.shape[1] * states.shape[2] * ITEM_BYTES[dtype]))
        for first in range(0, len(states), rows):
            send(pack_states(start + first, states[first : first + rows], dtype))
