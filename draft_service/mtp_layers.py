"""Whether a model says that it has layers for multi-token prediction. Finding out takes no torch."""

from draftwire.engine.weights.repository import Repository
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def language_model(config: Settings) -> Settings:
    return config.section("text_config") if "text_config" in config else config


def count_mtp_layers(config: Settings) -> int:
    return max(level.get(key, int, 0) for level in (config, language_model(config)) for key in _KEYS)


def declares_mtp_layers(model: str, revision: str | None) -> bool:
    try:
        configs = Repository(model, revision).fetch(["config.json"])
        return any(count_mtp_layers(Settings.read(path)) for path in configs)
    except ConfigError:  # a GGUF, or a name about which the target service has more to say
        return False
