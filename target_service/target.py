"""A loaded target model, and the sequences open on it."""

import asyncio
import hashlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

from draftwire.engine.engine import Engine
from draftwire.engine.health import Watchdog, require_finite_logits
from draftwire.engine.loading import load_decoder
from draftwire.engine.runner import Draw, Runner, Segment
from draftwire.engine.sampling.constraints import Constraints
from draftwire.engine.sampling.sampler import Sampler
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import require
from draftwire.info import Load, TargetInfo
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.progress import Progress, stage
from draftwire.sampling import Opening, SamplingParams
from draftwire.tree import TokenTree
from target_service.options import TargetOptions
from target_service.verification import Verification

_QUICK_MS = 50.0  # a pass that took longer is not timed at twice its size, which would hold up the start
_TIMING_SECONDS = 10.0  # after this, no pass is timed but for the first two sizes, which the planner needs
_TOKEN_STRIDE = 97


class Target:
    def __init__(self, options: TargetOptions, progress: Progress) -> None:
        files = ModelFiles(options.model, options.device.revision, progress)
        nodes, head = options.verify.max_speculative_tokens, options.verify.fused_draft_model
        loaded = load_decoder(
            files, options.device, options.capacity, drafter=False, max_nodes=nodes, fused_draft_model=head
        )
        model, runner = loaded.info, loaded.runner
        require_finite_logits(runner, files)
        with stage(f"Timing the passes of {files.name}", progress):
            pass_costs = _measure_passes(runner, model.vocab_size)
        self.tokenizer = loaded.tokenizer
        traits = {"fixed_shapes": runner.capabilities.fixed_shapes, "fused_head": runner.capabilities.fused_head}
        self._info = TargetInfo(
            model,
            _fingerprint(model.identity),
            min(limit for limit in (nodes, runner.capabilities.max_nodes, MAX_TREE_NODES) if limit is not None),
            runner.capabilities.trees,
            pass_costs,
            isolates_suspects=True,
            served_names=options.served_names(),
            bundle_fingerprint=_fingerprint(self.tokenizer),
            features=frozenset({"grammars", "prompt_logprobs", "cache_salt", *filter(traits.get, traits)}),
        )
        self._constraints = Constraints(self.tokenizer, model.vocab_size)
        self._engine = Engine(runner, options.capacity.max_num_seqs, options.device.max_num_batched_tokens)
        self.watchdog = Watchdog(self._engine, options.device.pass_timeout)
        # A thread for each sequence that waits for its grammar, so that a slow one holds up no other.
        self._grammar_threads = ThreadPoolExecutor(options.capacity.max_num_seqs, "grammar")
        self._started = time.monotonic()

    def info(self) -> TargetInfo:
        return replace(self._info, load=self.load(), uptime_seconds=time.monotonic() - self._started)

    def load(self) -> Load:
        return self._engine.load()

    async def open(self, opening: Opening) -> Verification:
        model = self._info.model
        require(
            max(opening.max_length, len(opening.tokens) + 1) <= model.max_model_len,
            f"a sequence of {len(opening.tokens)} tokens growing to {opening.max_length} does not fit "
            f"the context of {model.max_model_len}",
        )
        opening.validate(model.vocab_size)
        if opening.constrained:
            loop = asyncio.get_running_loop()
            sampler = await loop.run_in_executor(self._grammar_threads, self._constrained_sampler, opening)
        else:
            sampler = Sampler(opening)
        return Verification(self._engine, self._info, sampler, self._grammar_threads)

    def close(self) -> None:
        self._engine.close()
        self._constraints.close()
        self._grammar_threads.shutdown(wait=False)

    def _constrained_sampler(self, opening: Opening) -> Sampler:
        constraint = self._constraints.build(opening)
        sampler = Sampler(opening, constraint)
        constraint.allowed()  # a schema that cannot be followed is refused before its prompt runs
        return sampler


def _fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _measure_passes(runner: Runner, vocab_size: int) -> tuple[tuple[int, float], ...]:
    """Time passes of several sizes, for the orchestrator's planner. This also warms the runner up."""
    best: dict[int, float] = {}
    able = runner.capabilities
    sizes = (1, 2, 4, 8, 16, 32, 64, 128, 256) if able.max_nodes is None else sorted({1, 1 + able.max_nodes})
    runner.open(sequence := -1)
    runner.reserve(sequence, most := min(256, able.sequence_slots or runner.total_slots))
    if not able.chunked_prefill:  # such a runner's first pass is of another kind than the later ones
        runner.run([Segment(sequence, [0])])
    deadline = time.monotonic() + _TIMING_SECONDS
    for _ in range(3):
        for rows in sizes:
            if runner.length(sequence) + rows > most or (rows > 16 and best.get(rows // 2, 0) > _QUICK_MS):
                break
            if len(best) >= 2 and time.monotonic() > deadline:
                break
            started = time.perf_counter()
            draw = Draw(SamplingParams(temperature=0), range(rows)) if able.sampling else None
            trunk = [0] if able.max_nodes == 0 else []  # such a runner may be unable to take a token back
            # Equal tokens would all choose the same experts, and read fewer weights than real ones.
            chain = TokenTree.chain([row * _TOKEN_STRIDE % vocab_size for row in range(rows - len(trunk))])
            runner.run([Segment(sequence, trunk, chain, rows, draw=draw)])
            best[rows] = min(1e3 * (time.perf_counter() - started), best.get(rows, math.inf))
            runner.commit(sequence)
    runner.release(sequence)
    # Noise only ever adds time, so a larger pass that was faster corrects a smaller one.
    return tuple(zip(best, reversed(list(accumulate(reversed(best.values()), min))), strict=True))
