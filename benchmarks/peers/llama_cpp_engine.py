"""llama.cpp's greedy decoding, plain and speculative."""

import ctypes
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import llama_cpp as lc
import numpy as np
import torch

from benchmarks.peers.gguf_files import gguf_file
from benchmarks.peers.llama_cpp_setups import DRAFTS, LENGTHS, Setup, ranked
from benchmarks.peers.worker import Timing

CONTEXT = 2048
_TIMED_CONTEXT = 256  # about the mean of the prompts'


@lc.llama_log_callback
def _quiet(level: int, text: bytes, data: ctypes.c_void_p) -> None:
    pass


class Context:
    """One sequence, whose cache keeps what it shares with the next tokens that it is given."""

    def __init__(self, model: lc.llama_model_p, flash_attention: bool) -> None:
        params = lc.llama_context_default_params()
        params.n_ctx = params.n_batch = CONTEXT
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        params.flash_attn_type = int(flash_attention)
        self.cached: list[int] = []
        self._context = lc.llama_init_from_model(model, params)
        self._vocab_size = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
        self._batch = lc.llama_batch_init(CONTEXT, 0, 1)

    def logits(self, tokens: list[int], rows: int = 1) -> np.ndarray:
        """[rows, vocabulary]: after each of the last `rows` tokens."""
        kept = min(len(self.cached), len(tokens) - rows)
        while self.cached[:kept] != tokens[:kept]:
            kept -= 1
        lc.llama_memory_seq_rm(lc.llama_get_memory(self._context), 0, kept, -1)
        batch = self._batch
        batch.n_tokens = len(tokens) - kept
        for i, position in enumerate(range(kept, len(tokens))):
            batch.token[i], batch.pos[i] = tokens[position], position
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = position >= len(tokens) - rows
        if lc.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        self.cached = list(tokens)
        return np.ctypeslib.as_array(lc.llama_get_logits(self._context), (rows, self._vocab_size))

    def guess(self, tokens: list[int]) -> tuple[int, float]:
        """The best token, and its probability among the best ten, as llama.cpp's drafting has it."""
        logits = self.logits(tokens)[0]
        return int(logits.argmax()), float(1 / np.exp(np.partition(logits, -10)[-10:] - logits.max()).sum())

    def pass_seconds(self, rows: int) -> float:
        tokens, times = list(range(_TIMED_CONTEXT + rows)), []
        for _ in range(4):
            started = time.perf_counter()
            self.logits(tokens, rows)
            times.append(time.perf_counter() - started)
        return sorted(times)[1]


def _fastest_context(path: Path, rows: Sequence[int]) -> Context:
    model = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
    return min((Context(model, flash) for flash in (True, False)), key=lambda each: sum(map(each.pass_seconds, rows)))


class Engine:
    def __init__(self, target: str, draft: str, precision: str, eos: str) -> None:
        lc.llama_log_set(_quiet, None)
        lc.llama_backend_init()
        self._eos = int(eos)
        self._target = _fastest_context(gguf_file(target, precision), (1, 4))
        self._drafts = {each: _fastest_context(gguf_file(draft, each), (1, 2)) for each in DRAFTS}

    def has_avx512(self) -> bool:
        return b"AVX512 = 1" in lc.llama_print_system_info()

    def sweep(self, texts: list[tuple[list[int], list[int]]]) -> list[Setup]:
        """The set-ups that would write these prompts' outputs fastest, first."""
        passes = [self._target.pass_seconds(1 + length) for length in range(max(LENGTHS) + 1)]
        drafts = {name: (draft.guess, draft.pass_seconds(1)) for name, draft in self._drafts.items()}
        return ranked(texts, passes, drafts)

    def generate(self, prompt: list[int], max_tokens: int, setups: list[Setup]) -> list[Timing]:
        """The set-ups share one prefill, which leaves out the drafts'."""
        self._target.cached = []
        started = time.perf_counter()
        first = int(self._target.logits(prompt).argmax())
        prefill = partial(Timing, time.perf_counter() - started)
        return [prefill(*self._decode(prompt, first, max_tokens, Setup(*setup))) for setup in setups]

    def loss(self, tokens: list[int]) -> float:
        self._target.cached = []
        logits = torch.from_numpy(self._target.logits(tokens[:-1], len(tokens) - 1))
        return float(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="sum"))

    def _decode(self, prompt: list[int], first: int, max_tokens: int, setup: Setup) -> tuple[float, int, list[int]]:
        draft, tokens = self._drafts[setup.draft], [*prompt, first]
        if setup.length:
            draft.logits(prompt)
        started = time.perf_counter()
        while tokens[-1] != self._eos and (left := len(prompt) + max_tokens - len(tokens)):
            proposal = setup.propose(draft.guess, tokens, left - 1)
            chosen = self._target.logits(tokens + proposal, len(proposal) + 1).argmax(1).tolist()
            for token, proposed in zip(chosen, [*proposal, None], strict=True):
                tokens.append(token)
                if token != proposed or token == self._eos:
                    break
        return time.perf_counter() - started, 1, tokens[len(prompt) :]
