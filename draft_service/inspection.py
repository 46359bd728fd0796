"""The inspect command: what a checkpoint is, without loading it."""

from contextlib import suppress
from pathlib import Path

from draft_service.checkpoints.borrowing import TargetParts, borrowed_parts
from draft_service.checkpoints.detection import read_head
from draft_service.checkpoints.spec import HeadSpec
from draft_service.drafters.table import METHODS
from draft_service.options import TargetChoice
from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.weights.checkpoint import Checkpoint, NoWeightsError
from draftwire.engine.weights.formats.gguf.header import is_gguf
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.hidden_states import Rows
from draftwire.process.options import HeadOptions
from draftwire.process.progress import Progress

Facts = list[tuple[str, str]]

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "layernorms", "sample_from_anchor")


def inspect(path: str, revision: str | None, choice: TargetChoice, overrides: HeadOptions, progress: Progress) -> Facts:
    checkpoint = None
    if Path(path).is_file() and not is_gguf(Path(path)):
        config = Settings.read(Path(path))
    else:
        config = (files := ModelFiles(path, revision, progress)).config
        with suppress(NoWeightsError):
            checkpoint = Checkpoint(files)
    read_from = [("read from", "config and tensors" if checkpoint else "the config alone; the tensors may differ")]
    if (spec := read_head(config, checkpoint, overrides)) is None:
        return _describe_model(DecoderConfig.parse(config)) + read_from

    target = TargetParts(choice.target_model or spec.trained_for, choice.target_revision, progress)
    dtypes = [config, spec.layer]
    # A target that the checkpoint merely names is consulted only if it is on this machine.
    if choice.target_model or (target.name and Path(target.name, "config.json").is_file()):
        try:
            target.fit(spec, path)
            dtypes.insert(0, target.config)
        except ConfigError as error:
            if choice.target_model:
                raise
            spec.notes.append(str(error))
    dtype = next((each.get(key, str) for each in dtypes for key in ("dtype", "torch_dtype") if key in each), "bfloat16")
    borrowed = "only the tensors can tell" if checkpoint is None else " and ".join(borrowed_parts(spec, checkpoint))
    facts = [*_describe_head(spec), ("borrowed", borrowed or "nothing"), ("each round", _traffic(spec, dtype))]
    return facts + read_from + [("note", note) for note in spec.notes]


def _describe_model(config: DecoderConfig) -> Facts:
    return [
        ("method", "draft_model (a language model, which needs the target's tokenizer)"),
        ("layers", f"{config.layers}, of width {config.hidden_size}"),
        ("vocabulary", str(config.vocab_size)),
        ("borrowed", "nothing"),
        ("each round", "token ids alone, a few bytes each"),
    ]


def _describe_head(spec: HeadSpec) -> Facts:
    method = METHODS[spec.method]
    if not spec.aux_count:
        reads = "the final norm's output"
    else:
        reads = f"the inputs of layers {list(spec.aux_layers) or '[2, N // 2, N - 3] in a target of N'}"
    reduced = f"{spec.draft_vocab_size} of the target's " if spec.draft_vocab_size < spec.vocab_size else ""
    options = [name for name in _SWITCHES if getattr(spec, name)]
    options += [f"blocks of {spec.block_size}"] if spec.block_size else []
    options += [f"{spec.suggested_depth} speculative tokens"] if spec.suggested_depth else []
    return [
        ("method", f"{spec.method} ({method.title})"),
        ("format", spec.format),
        ("target", spec.trained_for or "not named"),
        ("layers", method.describe_layers(spec)),
        ("reads", reads + (f", of width {spec.width}" if spec.width else "")),
        ("vocabulary", f"{reduced}{spec.vocab_size}" if spec.vocab_size else "the target's"),
        ("options", ", ".join(options) or "none"),
    ]


def _traffic(spec: HeadSpec, dtype: str) -> str:
    if not spec.width:
        return "one hidden state of the target's width"
    taps = len(set(spec.aux_layers)) or spec.aux_count or 1
    size = taps * spec.width * (4 if dtype == "float32" else 2)
    if spec.indices.rows == Rows.LAST:
        return f"{size} bytes, from a {dtype} target"
    return f"{size} bytes for each token that it commits, from a {dtype} target; the same for each token of the prompt"
