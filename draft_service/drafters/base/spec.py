"""What a draft head is, whichever format it came in."""

from dataclasses import dataclass, field

from draftwire.engine.models.families import parse_config
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM, HiddenStateIndices, Rows

Method = str  # a key of the table in drafters/table.py

AUX_KEY = "eagle_aux_hidden_state_layer_ids"
NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


@dataclass
class HeadSpec:
    """A format's reader fills in what the config says. The tensors and the flags then correct it. 0 is unknown."""

    method: Method
    format: str
    layer: Settings  # a transformers config for its decoder layers
    renames: dict[str, str] = field(default_factory=dict)  # patterns that bring its tensor names to ours
    notes: list[str] = field(default_factory=list)  # what had to be assumed
    layers: int = 0
    width: int = 0  # of the target's hidden states
    vocab_size: int = 0
    draft_vocab_size: int = 0
    trained_for: str = ""
    suggested_depth: int = 0

    aux_count: int = 0  # how many layers' states it joins; 0 for a head that reads the final norm's output
    aux_layers: tuple[int, ...] = ()  # none: the default for the target's depth
    adds_final_norm: bool = False  # it also reads that, at the newest position. Its target decides its aux layers.
    borrows: tuple[str, ...] = ()  # from its target, where its tensors do not tell
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    layernorms: bool = False  # EAGLE's three optional norms
    fc_bias: bool = False

    mask_token: int | None = None
    block_size: int = 0
    sample_from_anchor: bool = False
    window_sees_block: bool = False

    heads: int = 0  # Medusa's
    logit_scale: float = 1.0

    # The config's own level, from which a method reads the settings that it shares with no other.
    options: Settings = field(default_factory=lambda: Settings({}, "the head's config"))
    follows_family: bool = False  # its layers are those of the family that `layer` names

    def required_mask_token(self) -> int:
        if self.mask_token is None:
            raise self.layer.error("mask_token_id", f"is missing, and a {self.method} head needs it")
        return self.mask_token

    def decoder_config(self) -> DecoderConfig:
        if self.follows_family:
            return parse_config(self.layer)
        # Whatever family a head's config claims, its tensors say which norms and biases it has, and only
        # `layer_types` gives it a window.
        return DecoderConfig.read(self.layer.updated({"num_hidden_layers": self.layers}))

    def resolve_aux_layers(self, target_layers: int) -> None:
        if self.aux_count != 3:
            raise ConfigError(
                f"the head joins {self.aux_count} layers' states and does not say which: give --aux-layers"
            )
        self.aux_layers = tuple(
            sorted(max(min(k, target_layers), 0) for k in (2, target_layers // 2, target_layers - 3))
        )

    @property
    def indices(self) -> HiddenStateIndices:
        taps = tuple(sorted(set(self.aux_layers)))
        if self.adds_final_norm or not self.aux_count:
            taps += (FINAL_NORM,)
        rows = Rows.LAST if self.method == "medusa" else Rows.ALL
        return HiddenStateIndices(taps, rows, sparse_final_norm=self.adds_final_norm)
