"""The inspect command: what a checkpoint is, and whether it can draft for a target."""

from contextlib import suppress
from pathlib import Path

from draft_service.checkpoints.detection import read_head
from draft_service.checkpoints.opening import may_draft_for_itself, open_draft
from draft_service.drafters.base.borrowing import TargetParts, borrowed_parts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.mapped_model import MappingDrafter
from draft_service.drafters.table import METHODS
from draft_service.mtp_layers import language_model
from draft_service.networks import load_network_drafter
from draft_service.options import DraftOptions, TargetChoice
from draftwire.engine.models.families import parse_config
from draftwire.engine.weights.checkpoint import NoWeightsError
from draftwire.engine.weights.formats.gguf.header import is_gguf
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import Settings, UnsupportedError
from draftwire.errors import ConfigError
from draftwire.hidden_states import Rows
from draftwire.process.options import CapacityOptions, DeviceOptions, DrafterOptions, HeadOptions
from draftwire.process.progress import Progress
from draftwire.process.reporting import Reporter

Facts = list[tuple[str, str]]

_SMALL = CapacityOptions(max_model_len=256, max_num_seqs=1)
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "layernorms", "sample_from_anchor")


def inspect(path: str, revision: str | None, choice: TargetChoice, overrides: HeadOptions, progress: Progress) -> Facts:
    """With a target chosen, it raises what `serve` would."""
    opened = None
    if Path(path).is_file() and not is_gguf(Path(path)):
        config = Settings.read(Path(path))
    else:
        files = ModelFiles(path, revision, progress)
        config = files.config
        with suppress(NoWeightsError):
            opened = open_draft(files, revision, choice, overrides)
    spec = opened.spec if opened else _read_config_alone(config, choice, overrides, progress)
    target = TargetParts(choice.target_model or (spec.trained_for if spec else ""), choice.target_revision, progress)
    if choice.target_model:
        target.config.size("vocab_size")  # a draft service would start without its target, but nothing could be served

    if spec:
        dtype = _fit(spec, path, config, target, must=bool(choice.target_model))
        borrowed = " and ".join(borrowed_parts(spec, opened.checkpoint)) if opened else "only the tensors can tell"
        facts = [*_describe_head(spec), ("borrowed", borrowed or "nothing"), ("each round", _traffic(spec, dtype))]
    else:
        facts = _describe_model(config)
    facts.append(("read from", "config and tensors" if opened else "the config alone; the tensors may differ"))
    if choice.target_model and opened:
        device, drafter = DeviceOptions(revision, "cpu"), DrafterOptions(overrides)
        facts += _load_as_serve_does(DraftOptions(path, target=choice, device=device, capacity=_SMALL, drafter=drafter))
    elif choice.target_model:
        facts.append(("verdict", f"the config suits {target.name}; serve also needs the tensors, and checks them"))
    return facts + [("note", note) for note in (spec.notes if spec else ())]


def _read_config_alone(
    config: Settings, choice: TargetChoice, overrides: HeadOptions, progress: Progress
) -> HeadSpec | None:
    target = TargetParts(choice.target_model or "", choice.target_revision, progress)
    method = next((each for each in METHODS.values() if each.claims_config(config)), None)
    if method and method.inside_model(config) and not may_draft_for_itself(config, target):
        return None
    return read_head(config, None, overrides)


def _fit(spec: HeadSpec, path: str, config: Settings, target: TargetParts, *, must: bool) -> str:
    """Fill in what the head leaves to its target, and give the type that hidden states would have."""
    places = [config, spec.layer]
    # A target that the checkpoint merely names is consulted only if it is on this machine.
    if must or (target.name and Path(target.name, "config.json").is_file()):
        try:
            METHODS[spec.method].fit(spec, target, path)
            places.insert(0, target.config)
            if METHODS[spec.method].has_masks:
                spec.required_mask_token()
        except ConfigError as error:
            if must:
                raise
            spec.notes.append(str(error))
    return next((each.get(key, str) for each in places for key in ("dtype", "torch_dtype") if key in each), "bfloat16")


def _load_as_serve_does(options: DraftOptions) -> Facts:
    """Only loading finds every tensor that is missing, left over or of the wrong shape."""
    drafter = load_network_drafter(options, Reporter())
    mapping = drafter.expected_map if isinstance(drafter, MappingDrafter) else None
    verdict = ("verdict", f"it loads, and can draft for {options.target.target_model}")
    return [("tokenizer", f"not the target's, so it is mapped: {mapping.overlap}"), verdict] if mapping else [verdict]


def _describe_model(config: Settings) -> Facts:
    try:
        shape = parse_config(config)
        layers = f"{shape.layers}, of width {shape.hidden_size}"
        vocabulary = str(shape.vocab_size)
    except UnsupportedError as error:
        layers = f"run through transformers, if that knows them, since {error}"
        vocabulary = str(language_model(config).values.get("vocab_size", "not stated"))
    return [
        ("method", "draft_model (a language model)"),
        ("layers", layers),
        ("vocabulary", vocabulary),
        ("borrowed", "nothing"),
        ("each round", "token ids alone, a few bytes each"),
    ]


def _describe_head(spec: HeadSpec) -> Facts:
    method = METHODS[spec.method]
    reduced = f"{spec.draft_vocab_size} of the target's " if spec.draft_vocab_size < spec.vocab_size else ""
    options = [name for name in _SWITCHES if getattr(spec, name)]
    options += [f"blocks of {spec.block_size}"] if spec.block_size else []
    options += method.describe_options(spec)
    options += [f"{spec.suggested_depth} speculative tokens"] if spec.suggested_depth else []
    return [
        ("method", f"{spec.method} ({method.title})"),
        ("format", spec.format),
        ("target", spec.trained_for or "not named"),
        ("layers", method.describe_layers(spec)),
        ("reads", method.describe_reads(spec) + (f", of width {spec.width}" if spec.width else "")),
        ("vocabulary", f"{reduced}{spec.vocab_size}" if spec.vocab_size else "the target's"),
        ("options", ", ".join(options) or "none"),
    ]


def _traffic(spec: HeadSpec, dtype: str) -> str:
    if not spec.width:
        return "one hidden state of the target's width"
    taps = (len(set(spec.aux_layers)) or spec.aux_count or 1) + spec.adds_final_norm
    size = taps * spec.width * (4 if dtype == "float32" else 2)
    if spec.indices.rows == Rows.LAST:
        return f"{size} bytes, from a {dtype} target"
    return f"{size} bytes for each token that it commits, from a {dtype} target; the same for each token of the prompt"
