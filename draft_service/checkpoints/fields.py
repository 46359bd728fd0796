"""The fields that the flat and speculators formats spell alike."""

from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.table import METHODS
from draftwire.engine.weights.settings import Settings


def read_layer_fields(spec: HeadSpec, config: Settings) -> HeadSpec:
    spec.options = config
    spec.layers = spec.layer.size("num_hidden_layers", 1)
    spec.width = config.size("target_hidden_size", spec.layer.size("hidden_size"))
    spec.vocab_size = spec.layer.size("vocab_size")
    spec.draft_vocab_size = config.size("draft_vocab_size", spec.vocab_size)
    METHODS[spec.method].read_fields(spec, config)
    return spec
