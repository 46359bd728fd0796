"""The second part of a run: the head learns from the texts, at a pace that ends with the time budget."""

import logging
import random

import torch

from draft_service.options import TrainOptions
from draft_service.training.acceptance import Acceptance, measure_acceptance
from draft_service.training.distillation import Distillation
from draft_service.training.folder import Run, read_tensors, write_tensors
from draft_service.training.student import Method, Student
from draft_service.training.texts import Texts, read_texts
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

_LEAST_STEPS = 16  # in an epoch: with little text, batches are smaller
_WARM_UP_STEPS = 20  # also after resuming, since the optimizers' state is not kept
_DECAY_SHARE = 0.7  # of the training, at its end, over which the learning rate falls to zero
_EVALUATIONS = 8


def fit_head(run: Run, options: TrainOptions, method: Method, device: torch.device) -> Acceptance:
    texts, saved = Texts(run.scratch), run.scratch / "weights.safetensors"
    ids, tokens = _choose_vocabulary(texts, method)
    rows = min(method.batch_rows, max(tokens // _LEAST_STEPS, 16))
    if saved.exists():
        weights = read_tensors(saved)
    else:
        weights, run.progress = method.initial_tensors(torch.Generator().manual_seed(options.seed)), 0.0
        weights |= method.head_start(
            texts.batches(rows, random.Random(options.seed), torch.device("cpu"), method.piece_rows)
        )
    student = Student(method, ids, weights, device)
    distillation = Distillation(student)

    def evaluate() -> Acceptance:
        acceptance = measure_acceptance(student, read_texts(texts.held_out))
        log.info("minute %.1f, %.0f%% trained: held out, %s", run.seconds / 60, 100 * run.progress, acceptance)
        return acceptance

    before = run.seconds
    evaluate()
    began, start = run.seconds, run.progress
    available = 60 * options.minutes - began - 2 * (began - before)  # the end needs an evaluation, and the saving
    steps = 0
    batches = texts.batches(rows, random.Random(f"{options.seed} {start}"), device, method.piece_rows)
    while run.progress < 1 and available > 0:
        steps += 1
        rate = method.learning_rate * min(steps / _WARM_UP_STEPS, 1, (1 - run.progress) / _DECAY_SHARE)
        distillation.step(next(batches), 1 if run.progress < method.shallow_share else method.depth, rate)
        # The nearer limit sets the pace. Time is counted a step ahead, so that no step starts that would overrun it.
        by_time = start + (1 - start) * (run.seconds - began) * (1 + 1 / steps) / available
        by_epochs = start + steps * rows / (options.max_epochs * tokens)
        previous, run.progress = run.progress, min(max(by_time, by_epochs, run.progress), 1.0)
        is_milestone = run.progress < 1 and int(previous * _EVALUATIONS) < int(run.progress * _EVALUATIONS)
        if is_milestone or run.record_is_due:
            write_tensors(saved, student.trained)
            run.record()
        if is_milestone:
            evaluate()
    if not run.progress:
        raise ConfigError(f"--minutes {options.minutes:g} left no time to train: run again with more, which resumes")

    log.info("took %d steps of %d tokens, %.1f epochs", steps, rows, steps * rows / tokens)
    acceptance = evaluate()
    run.finish(method.config(), student.checkpoint(), tokens=tokens, acceptance=acceptance.by_position)
    return acceptance


def _choose_vocabulary(texts: Texts, method: Method) -> tuple[torch.Tensor, int]:
    """The commonest ids, ascending, and the number of tokens in all."""
    counts = texts.token_counts(method.spec.vocab_size)
    # Among tokens that never occurred, low ids win: a tokenizer learns its commonest first.
    ids = counts.argsort(descending=True, stable=True)[: method.spec.draft_vocab_size].sort().values
    tokens = int(counts.sum())
    log.info(
        "training on %d tokens; the head's vocabulary has %.1f%% of them", tokens, 100 * counts[ids].sum() / tokens
    )
    return ids, tokens
