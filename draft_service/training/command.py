"""The train command: the target writes for a share of the time, and the head learns for the rest."""

import gc
import json
import logging
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.options import TrainOptions
from draft_service.training.acceptance import Acceptance
from draft_service.training.conversation_file import Conversation, read_conversations
from draft_service.training.conversations import Conversations
from draft_service.training.eagle3 import Eagle3Method
from draft_service.training.fitting import fit_head
from draft_service.training.folder import open_run
from draft_service.training.medusa import MedusaMethod
from draft_service.training.mtp import MtpMethod
from draft_service.training.student import Method
from draft_service.training.texts import Texts
from draft_service.training.writing import write_texts
from draftwire.engine.backends.devices import choose_device, open_device
from draftwire.engine.loading import load_decoder
from draftwire.engine.models.families import parse_config
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from draftwire.errors import ConfigError, first_line
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.prompt_file import FilePrompt, read_prompts
from draftwire.process.reporting import Reporter

log = logging.getLogger(__name__)

METHODS: dict[str, type[Method]] = {"eagle3": Eagle3Method, "medusa": MedusaMethod, "mtp": MtpMethod}


def train_head(options: TrainOptions, reporter: Reporter, started: float) -> Acceptance:
    """`started` is when the time budget began, by `time.monotonic`."""
    if not options.target_model or not options.output:
        raise ConfigError("train needs --target-model and --output")
    for name in ("minutes", "max_disk_gb"):
        if not 0 < (value := getattr(options, name)) < math.inf:
            raise ConfigError(f"--{name.replace('_', '-')} must be above 0, not {value:g}")
    if options.prompts is not None and options.conversations is not None:
        raise ConfigError("give --prompts, which the target answers, or --conversations, which it reads; not both")
    prompts = _read_prompts(options.prompts) if options.prompts is not None else []
    logged = None if options.conversations is None else read_conversations(Path(options.conversations).expanduser())
    # Neuron runs compiled models, and is no torch device to train on: `drafter` keeps auto from choosing it.
    place = choose_device(DeviceOptions(device=options.device, quantization=options.quantization), drafter=True)
    for_torch = DeviceOptions(options.target_revision, place, threads=options.threads)
    open_device(place, for_torch, "")

    files = ModelFiles(options.target_model, options.target_revision, reporter.progress)
    longest = min(options.max_model_len, parse_config(files.config).max_positions)
    name = _from_anywhere(files.name)
    target = TargetParts(name, options.target_revision, reporter.progress)
    method = METHODS[options.method].for_target(target, name, options.draft_vocab_size, longest)
    conversations = None if logged is None else Conversations(load_tokenizer(files), logged, longest, options.seed)
    with open_run(options.output, _recipe(options, name, prompts, logged), started) as run:
        if run.resumed:
            log.info("resuming, with %.1f of %g minutes used", run.seconds / 60, options.minutes)
        try:
            if not (run.written and Texts(run.scratch).suffice):
                # No user sees these texts, so a quantized target may round its activations too, which is faster.
                activations: Literal["auto", "int8"] = "auto" if options.quantization == "none" else "int8"
                device = replace(
                    for_torch, runner=options.runner, quantization=options.quantization, activations=activations
                )
                model = load_decoder(files, device, CapacityOptions(longest, options.max_num_seqs), drafter=False)
                reporter.clear()
                write_texts(run, options, model, prompts, method.taps, conversations)
                del model  # its memory is the head's from here on
                gc.collect()
                open_device(place, for_torch, "")  # the native kernels left torch one thread
            return fit_head(run, options, method, torch.device(place))
        except torch.OutOfMemoryError as error:
            raise ConfigError(f"{place} has too little memory to train this head: {first_line(error)}") from None


def _from_anywhere(model: str) -> str:
    """A file's link is not followed, because the parts of a split GGUF find each other by name."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else str(path.absolute()) if path.is_file() else model


def _read_prompts(path: str) -> list[FilePrompt]:
    prompts = {json.dumps(each.fields, ensure_ascii=False): each for each in read_prompts(Path(path).expanduser())}
    if len(prompts) < 2:
        raise ConfigError(f"{path} needs at least two different prompts, because one is held out")
    for written, prompt in prompts.items():
        if re.search("[\ud800-\udfff]", written):
            start = prompt.text[:40]
            raise ConfigError(f"{path}: the prompt that starts {start!a} has a lone surrogate, which is not Unicode")
    return list(prompts.values())


def _hash(values: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(values).encode())


def _recipe(
    options: TrainOptions, target: str, prompts: list[FilePrompt], logged: list[Conversation] | None
) -> dict[str, Any]:
    flags = ("method", "target_revision", "max_model_len", "draft_vocab_size", "seed")
    texts = list(dict.fromkeys(prompt.text for prompt in prompts))
    return {
        "draftwire": 1,  # the layout of an unfinished run
        "--target-model": target,
        "--prompts": f"{len(texts)} prompts with hash {_hash(texts)}" if prompts else "invented",
        "--conversations": logged
        and f"{len(logged)} with hash {_hash([(each.messages, each.tools) for each in logged])}",
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in flags},
    }
