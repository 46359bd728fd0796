"""Loading the drafters that have weights: a draft model, or a head."""

import logging

import torch

from draft_service.checkpoints.opening import open_draft
from draft_service.drafters.base.borrowing import TargetParts, borrowed_parts
from draft_service.drafters.base.drafter import Drafter
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.mapped_model import MappingDrafter
from draft_service.drafters.table import METHODS
from draft_service.options import DraftOptions
from draftwire.engine.backends.selection import choose_backend
from draftwire.engine.backends.shapes import UNKNOWN_SHAPES
from draftwire.engine.health import require_finite_logits
from draftwire.engine.loading import dtype_name, load_decoder
from draftwire.engine.runner import Runner, most_slots
from draftwire.engine.runners.load_spec import kernel_shapes
from draftwire.engine.runners.sizing import build_runner
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.errors import ConfigError
from draftwire.info import DraftInfo, ModelInfo
from draftwire.process.reporting import Reporter

log = logging.getLogger(__name__)

_LONGEST = 1 << 20  # a head's declared positions are those that it was trained on, and never end drafting


def load_network_drafter(options: DraftOptions, reporter: Reporter, *, head_only: bool = False) -> Drafter:
    revision, overrides = options.device.revision, options.device.hf_overrides
    if options.model == options.target.target_model:
        revision = revision or options.target.target_revision
        overrides = overrides or options.target.target_hf_overrides
    files = ModelFiles(options.model, revision, reporter.progress).with_adapter(options.device.lora)
    files = files.with_overrides(overrides)
    opened = open_draft(files, revision, options.target, options.drafter.head, head_only=head_only)
    reporter.names_target(opened.spec.trained_for if opened.spec else "")
    if opened.spec:
        return _load_head(opened.spec, opened.checkpoint, opened.target, options)
    model = load_decoder(files, options.device, options.capacity, drafter=True, checkpoint=opened.checkpoint)
    require_finite_logits(model.runner, files)
    drafter = MappingDrafter(model, _scheduler(model.runner, options))
    if opened.target.name not in ("", options.model):
        try:
            drafter.expect(*_vocabulary_of(opened.target))
        except ConfigError as error:  # this host needs none of the target's files
            log.info("%s; the orchestrator will say what its tokenizer is", error)
    return drafter


def _vocabulary_of(target: TargetParts) -> tuple[str, str, int]:
    """Its tokenizer's fingerprint and JSON, and its number of logits."""
    bundle, size = load_tokenizer(target.files), target.config.size("vocab_size")
    return vocabulary_fingerprint(bundle, size), bundle.tokenizer_json, size


def _load_head(spec: HeadSpec, checkpoint: Checkpoint, target: TargetParts, options: DraftOptions) -> Drafter:
    if options.device.tensor_parallel_size > 1:
        raise ConfigError(f"{checkpoint.name} is a draft head, which runs on one device: drop --tensor-parallel-size")
    method = METHODS[spec.method]
    # A head that is complete in itself loads without its target, whose name may be a stranger's folder.
    if options.target.target_model or borrowed_parts(spec, checkpoint) or (spec.aux_count and not spec.aux_layers):
        method.fit(spec, target, checkpoint.name)
    shapes = kernel_shapes(spec.decoder_config()) if method.has_layers else UNKNOWN_SHAPES
    stored = checkpoint.float_type(method.first_tensor)
    backend = choose_backend(options.device, checkpoint, stored, drafter=True, shapes=shapes)
    network = method.network(HeadParts(spec, checkpoint, target, backend))
    fingerprint = checkpoint.finish()

    longest, cached = options.capacity.max_model_len or _LONGEST, bool(network.cache.paged)
    slots = min(longest, 1 << 14) if cached else 1

    def features(rows: int) -> torch.Tensor:
        projected: torch.Tensor = network.project(torch.zeros(rows, len(spec.indices.taps) * spec.width))
        return projected

    runner = build_runner(network, backend, options.device, options.capacity, slots, drafter=True, features=features)
    if method.runs_without_features:
        runner.warm_up(largest=False)
    runner.warm_up(features)
    model = ModelInfo(
        name=checkpoint.name,
        weights_fingerprint=fingerprint,
        quantization=backend.quantization,
        runner=backend.name,
        dtype=dtype_name(backend.dtype),
        vocab_size=spec.vocab_size,
        max_model_len=min(longest, most_slots(runner)) if cached else longest,
        hidden_size=spec.width,
        layers=spec.layers,
        exact=backend.exact,
        arithmetic=backend.arithmetic,
    )
    reads = method.describe_reads(spec)
    log.info("%s is a %s head in the %s format, and reads %s", checkpoint.name, spec.method, spec.format, reads)
    for note in spec.notes:
        log.info("%s", note)
    info = DraftInfo(spec.method, model, spec.indices, spec.trained_for)
    drafter: Drafter = method.drafter(info, _scheduler(runner, options), network)
    return drafter


def _scheduler(runner: Runner, options: DraftOptions) -> Scheduler:
    return Scheduler(runner, options.capacity.max_num_seqs, options.device.max_num_batched_tokens)
