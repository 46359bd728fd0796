"""A loaded target model."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from draftwire.chat.image_marks import NO_IMAGES
from draftwire.engine.health import Watchdog, require_finite_logits
from draftwire.engine.loading import load_decoder
from draftwire.engine.runner import Runner, Segment, most_slots
from draftwire.engine.sampling.constraints import Constraints
from draftwire.engine.sampling.draws import Draws
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import InvalidRequestError
from draftwire.images.spans import ImageLayout
from draftwire.info import Load, TargetInfo
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.progress import Progress, stage
from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree
from draftwire.verification import VerifyRequest
from target_service.caller import Caller
from target_service.images import layout_of, prepare
from target_service.options import TargetOptions
from target_service.verifier import Verifier

# A kernel's tile puts a step somewhere among the first few sizes. Those between come last, in case time runs out.
_SIZES = 1, 2, 4, 8, 16, 32, 64, 128, 256, 6, 7, 5, 3
_QUICK_MS = 50.0  # a pass that took longer is not timed at twice its size, which would hold up the start
_TIMING_SECONDS = 10.0  # after this, no pass is timed but for the first two sizes, which the planner needs
_TOKEN_STRIDE = 97


class Target:
    def __init__(self, options: TargetOptions, progress: Progress) -> None:
        files = ModelFiles(options.model, options.device.revision, progress)
        nodes, head = options.verify.max_speculative_tokens, options.verify.fused_draft_model
        loaded = load_decoder(
            files,
            options.device,
            options.capacity,
            drafter=False,
            max_nodes=nodes,
            fused_draft_model=head,
            images=options.images,
        )
        model, runner = loaded.info, loaded.runner
        require_finite_logits(runner, files)
        with stage(f"Timing the passes of {files.name}", progress):
            pass_costs = _measure_passes(runner, model.vocab_size)
        self.tokenizer = loaded.tokenizer
        self._tower = loaded.tower.tower if loaded.tower else None
        self._image_thread = ThreadPoolExecutor(1, "images")  # a decoded image can take a gigabyte
        identity = (*model.identity, loaded.tower.fingerprint) if loaded.tower else model.identity
        able, max_sequences = runner.capabilities, options.capacity.max_num_seqs
        self.info = TargetInfo(
            model=model,
            output_fingerprint=_fingerprint(identity),
            max_tree_nodes=min(limit for limit in (nodes, able.max_nodes, MAX_TREE_NODES) if limit is not None),
            trees=able.trees,
            pass_costs=pass_costs,
            served_names=options.served_names(),
            bundle_fingerprint=_fingerprint(self.tokenizer),
            fixed_shapes=able.fixed_shapes,
            fused_head=able.fused_head,
        )
        self._scheduler = Scheduler(runner, max_sequences, options.device.max_num_batched_tokens)
        constraints = Constraints(self.tokenizer, model.vocab_size)
        self._verifier = Verifier(self._scheduler, self.info, constraints, max_sequences, self._tower)
        self._watchdog = Watchdog(self._verifier.engine, self._scheduler, options.device.pass_timeout)
        self._started = time.monotonic()

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._started

    def receive(self, caller: Caller, request: VerifyRequest) -> None:
        self._verifier.engine.call(self._verifier.receive, caller, request)

    def image_layouts(self, sizes: Iterable[tuple[int, int]]) -> list[ImageLayout]:
        if not self._tower:
            raise InvalidRequestError(NO_IMAGES)
        return [layout_of(self._tower, width, height) for width, height in sizes]

    async def put_image(self, caller: Caller, sequence: int, data: bytes) -> None:
        if not self._tower or not self._verifier.images:
            raise InvalidRequestError(NO_IMAGES)
        digest, tiles = await asyncio.wrap_future(self._image_thread.submit(prepare, self._tower, data))
        self._verifier.engine.call(self._verifier.images.receive, caller, sequence, digest, tiles)

    def hang_up(self, caller: Caller) -> None:
        self._verifier.engine.call(self._verifier.table.hang_up, caller)

    def load(self) -> Load:
        return self._scheduler.load()

    @property
    def problem(self) -> str:
        return self._watchdog.problem

    def problems(self) -> AsyncIterator[str]:
        return self._watchdog.problems()

    def close(self) -> None:
        self._image_thread.shutdown(wait=False, cancel_futures=True)
        self._verifier.close()


def _fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _measure_passes(runner: Runner, vocab_size: int) -> tuple[tuple[int, float], ...]:
    """Time passes of several sizes, for the orchestrator's planner. This also warms the runner up."""
    best: dict[int, float] = {}
    able = runner.capabilities
    sizes = _SIZES if able.max_nodes is None else sorted({1, 1 + able.max_nodes})
    runner.open(sequence := -1)
    runner.reserve(sequence, most := min(256, most_slots(runner)))
    if not able.chunked_prefill:  # such a runner's first pass is of another kind than the later ones
        runner.run([Segment(sequence, [0])])
    deadline = time.monotonic() + _TIMING_SECONDS
    for _ in range(3):
        for rows in sizes:
            is_slow = able.max_nodes is None and rows > 16 and best.get(rows // 2, math.inf) > _QUICK_MS
            if runner.length(sequence) + rows > most or is_slow:
                continue
            if len(best) >= 2 and time.monotonic() > deadline:
                break
            started = time.perf_counter()
            trunk = [0] if able.max_nodes == 0 else []  # such a runner may be unable to take a token back
            # Equal tokens would all choose the same experts, and read fewer weights than real ones.
            chain = TokenTree.chain([row * _TOKEN_STRIDE % vocab_size for row in range(rows - len(trunk))])
            logits = runner.run([Segment(sequence, trunk, chain, rows)]).logits
            runner.sampler.sample(logits, Draws(range(rows), [SamplingParams(temperature=0)] * rows, range(rows)))
            best[rows] = min(1e3 * (time.perf_counter() - started), best.get(rows, math.inf))
            runner.commit({sequence: ()})
    runner.release(sequence)
    # Noise only ever adds time, so a larger pass that was faster corrects a smaller one.
    descending = sorted(best, reverse=True)
    return tuple(zip(descending, accumulate(map(best.__getitem__, descending), min), strict=True))[::-1]
