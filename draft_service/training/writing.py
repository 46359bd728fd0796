"""The first part of a run: filling its folder with the target's texts, until time or room runs out."""

import itertools
import logging
import shutil

import torch

from draft_service.options import TrainOptions
from draft_service.training.conversations import Conversations
from draft_service.training.folder import Run
from draft_service.training.generator import TextGenerator
from draft_service.training.text_requests import PromptRequests
from draft_service.training.texts import Texts
from draftwire.engine.loading import LoadedModel
from draftwire.errors import ConfigError
from draftwire.process.prompt_file import FilePrompt

log = logging.getLogger(__name__)

_SHARE = 0.5  # of the time


def write_texts(
    run: Run,
    options: TrainOptions,
    model: LoadedModel,
    prompts: list[FilePrompt],
    taps: tuple[int, ...],
    conversations: Conversations | None = None,
) -> None:
    requests = conversations or PromptRequests(model.tokenizer, prompts, model.info.max_model_len, options.seed)
    run.record()
    texts, began = Texts(run.scratch), run.seconds
    # A slow download must not take the whole of this part's share.
    loading = 0 if len(texts) else began
    deadline = loading + (60 * options.minutes - loading) * _SHARE
    room = min(options.max_disk_gb * 1e9, texts.bytes + shutil.disk_usage(run.scratch).free / 2)
    most = max(options.max_texts - len(texts), 0) if options.max_texts else None
    numbered = itertools.islice(requests.numbered(texts.numbers), most)

    log.info(
        "the target %s until minute %.1f of %g, at the latest",
        "reads" if conversations else "writes",
        deadline / 60,
        options.minutes,
    )
    generator = TextGenerator(model.runner, taps, getattr(torch, model.info.dtype), options.max_num_seqs)
    for number, request, text in generator.generate(numbered, lambda: run.seconds >= deadline or texts.bytes >= room):
        texts.add(number, text, held_out=request.held_out)
        if run.record_is_due:
            run.record()
            minute, speed = run.seconds / 60, generator.tokens / (run.seconds - began)
            log.info(
                "minute %.1f: %d texts, %.2f GB, %.0f tokens a second", minute, len(texts), texts.bytes / 1e9, speed
            )
    run.written = texts.suffice
    run.record()
    if not texts.suffice:
        raise ConfigError(
            f"the target wrote {len(texts)} usable texts, too few to train on and to hold out: "
            "raise --minutes, or --max-texts or --max-disk-gb if you set them"
        )
