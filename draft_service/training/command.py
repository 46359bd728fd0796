"""The train command: the target writes for a share of the time, and the head learns for the rest."""

import gc
import itertools
import logging
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from draft_service.checkpoints.borrowing import TargetParts
from draft_service.cli import TrainOptions
from draft_service.training.acceptance import Acceptance, measure_acceptance
from draft_service.training.briefs import Briefs
from draft_service.training.distillation import Distillation
from draft_service.training.eagle3 import Eagle3Method
from draft_service.training.folder import Run, open_run, read_tensors, write_tensors
from draft_service.training.medusa import MedusaMethod
from draft_service.training.student import Method, Student
from draft_service.training.texts import Texts, read_texts
from draft_service.training.writing import Writer
from draftwire.engine.config import DecoderConfig
from draftwire.engine.devices import choose_device, open_device
from draftwire.engine.hub import ModelFiles
from draftwire.engine.loading import load_decoder
from draftwire.errors import ConfigError, first_line
from draftwire.options import CapacityOptions, DeviceOptions
from draftwire.prompt_file import read_prompts
from draftwire.reporting import Reporter

log = logging.getLogger(__name__)

METHODS: dict[str, type[Method]] = {"eagle3": Eagle3Method, "medusa": MedusaMethod}

_WRITING_SHARE = 0.5  # of the time
_BATCH_ROWS = 2048
_WARM_UP_STEPS = 20  # also after resuming, since the optimizers' state is not kept
_SAVE_SECONDS = 30.0
_EVALUATIONS = 8


def train_head(options: TrainOptions, reporter: Reporter, started: float) -> Acceptance:
    """`started` is when the time budget began, by `time.monotonic`."""
    if not options.target_model or not options.output:
        raise ConfigError("train needs --target-model and --output")
    for name in ("minutes", "max_disk_gb"):
        if not 0 < (value := getattr(options, name)) < math.inf:
            raise ConfigError(f"--{name.replace('_', '-')} must be above 0, not {value:g}")
    prompts = _read_prompts(options.prompts) if options.prompts is not None else []
    # Neuron runs compiled models, and is no torch device to train on: `drafter` keeps auto from choosing it.
    place = choose_device(DeviceOptions(device=options.device, quantization=options.quantization), drafter=True)
    for_torch = DeviceOptions(options.target_revision, place, threads=options.threads)
    device = replace(for_torch, quantization=options.quantization)
    open_device(place, for_torch, "")

    files = ModelFiles(options.target_model, options.target_revision, reporter.progress)
    longest = min(options.max_model_len, DecoderConfig.parse(files.config).max_positions)
    name = str(files.folder.resolve()) if Path(files.name).expanduser().is_dir() else files.name
    target = TargetParts(name, options.target_revision, reporter.progress)
    method = METHODS[options.method].for_target(target, name, options.draft_vocab_size, longest)
    with open_run(options.output, _recipe(options, name, prompts), started) as run:
        if run.resumed:
            log.info("resuming, with %.1f of %g minutes used", run.seconds / 60, options.minutes)
        try:
            if run.fitting_since is None:
                _write(run, options, method, files, device, prompts, longest, reporter)
                gc.collect()  # the target's memory is the head's from here on
                open_device(place, for_torch, "")  # the native kernels left torch one thread
            return _fit(run, options, method, torch.device(place))
        except torch.OutOfMemoryError as error:
            raise ConfigError(f"{place} has too little memory to train this head: {first_line(error)}") from None


def _read_prompts(path: str) -> list[str]:
    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(Path(path).expanduser())))
    if len(prompts) < 2:
        raise ConfigError(f"{path} needs at least two different prompts, because one is held out")
    return prompts


def _recipe(options: TrainOptions, target: str, prompts: list[str]) -> dict[str, Any]:
    digest = xxhash.xxh3_64_hexdigest(ascii(prompts).encode())
    flags = ("method", "target_revision", "max_model_len", "draft_vocab_size", "seed")
    return {
        "draftwire": 1,  # the layout of an unfinished run
        "--target-model": target,
        "--prompts": f"{len(prompts)} prompts with hash {digest}" if prompts else "invented",
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in flags},
    }


def _write(
    run: Run,
    options: TrainOptions,
    method: Method,
    files: ModelFiles,
    device: DeviceOptions,
    prompts: list[str],
    longest: int,
    reporter: Reporter,
) -> None:
    # A position that came from the prefix cache would have no hidden states.
    capacity = CapacityOptions(longest, options.max_num_seqs, enable_prefix_caching=False)
    model = load_decoder(files, device, capacity, drafter=False)
    reporter.clear()
    briefs = Briefs(model.tokenizer, prompts, longest, options.seed)
    run.record()
    texts = Texts(run.scratch)
    writer = Writer(model.runner, method.taps, getattr(torch, model.info.dtype), options.max_num_seqs)
    room = min(options.max_disk_gb * 1e9, texts.bytes + shutil.disk_usage(run.scratch).free / 2)
    began = reported = run.seconds
    # Loading is shared out like the rest, but a resumed run has used part of its share.
    unshared = 0 if len(texts) else began
    deadline = unshared + (60 * options.minutes - unshared) * _WRITING_SHARE
    first = texts.next_number
    numbers = range(first, first + options.max_texts - len(texts)) if options.max_texts else itertools.count(first)
    log.info("the target writes until minute %.1f of %g, at the latest", deadline / 60, options.minutes)
    for number, brief, text in writer.write(
        ((number, briefs[number]) for number in numbers), lambda: run.seconds >= deadline or texts.bytes >= room
    ):
        texts.add(number, text, held_out=brief.held_out)
        if run.seconds >= reported + _SAVE_SECONDS:
            reported = run.seconds
            run.record()
            speed = writer.tokens / (reported - began)
            log.info(
                "minute %.1f: %d texts, %.2f GB, %.0f tokens a second",
                reported / 60,
                len(texts),
                texts.bytes / 1e9,
                speed,
            )
    if not texts.training or not texts.held_out:
        run.record()
        raise ConfigError(
            f"the target wrote {len(texts)} usable texts, too few to train on and to hold out: "
            "raise --minutes, or --max-texts or --max-disk-gb if you set them"
        )
    run.fitting_since = run.seconds
    run.record()


def _fit(run: Run, options: TrainOptions, method: Method, device: torch.device) -> Acceptance:
    texts, saved = Texts(run.scratch), run.scratch / "weights.safetensors"
    counts = texts.token_counts(method.spec.vocab_size)
    tokens = int(counts.sum())
    # Among tokens that never occurred, low ids win: a tokenizer learns its commonest first.
    ids = counts.argsort(descending=True, stable=True)[: method.spec.draft_vocab_size].sort().values
    coverage = 100 * int(counts[ids].sum()) / tokens
    log.info(
        "training on %d tokens in %d texts; the head's vocabulary covers %.1f%%", tokens, len(texts.training), coverage
    )
    weights = (
        read_tensors(saved) if saved.exists() else method.initial_tensors(torch.Generator().manual_seed(options.seed))
    )
    run.progress = run.progress if saved.exists() else 0.0
    student = Student(method, ids, weights, device)
    distillation = Distillation(student)

    def evaluate() -> Acceptance:
        acceptance = measure_acceptance(student, read_texts(texts.held_out))
        log.info("minute %.1f, %.0f%% trained: held out, %s", run.seconds / 60, 100 * run.progress, acceptance)
        return acceptance

    before = run.seconds
    evaluate()
    began = last_saved = run.seconds
    # The end needs another evaluation, and the saving.
    available = 60 * options.minutes - began - 2 * (began - before)
    rows, start = min(_BATCH_ROWS, max(tokens // 16, 16)), run.progress
    steps = 0
    for batch in texts.batches(rows, random.Random(f"{options.seed} {start}"), device):
        if run.progress >= 1 or available <= 0:
            break
        steps += 1
        depth = 1 if run.progress < method.shallow_share else method.depth
        distillation.step(batch, depth, method.learning_rate * min(steps / _WARM_UP_STEPS, 1, (1 - run.progress) / 0.7))
        # Whichever limit is nearer sets the pace, so the learning rate has always run down by the end.
        by_time = start + (1 - start) * (run.seconds - began) * (1 + 1 / steps) / available
        by_epochs = start + steps * rows / (options.max_epochs * tokens)
        previous, run.progress = run.progress, min(max(by_time, by_epochs, run.progress), 1.0)
        is_milestone = run.progress < 1 and int(previous * _EVALUATIONS) < int(run.progress * _EVALUATIONS)
        if is_milestone or run.seconds >= last_saved + _SAVE_SECONDS:
            write_tensors(saved, student.trained)
            run.record()
            last_saved = run.seconds
        if is_milestone:
            evaluate()
    if not run.progress:
        raise ConfigError(f"--minutes {options.minutes:g} left no time to train: run again with more, which resumes")
    log.info("took %d steps of %d tokens, %.1f epochs", steps, rows, steps * rows / tokens)
    acceptance = evaluate()
    run.finish(method.config(), student.checkpoint(), tokens=tokens, acceptance=acceptance.by_position)
    return acceptance
