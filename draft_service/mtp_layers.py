"""Whether a model says that it has layers for multi-token prediction. Finding out takes no torch."""

from draftwire.engine.weights.formats.gguf.gguf_files import choose_file, has_mtp_layers
from draftwire.engine.weights.repository import Repository, place_and_file
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def language_model(config: Settings) -> Settings:
    return config.section("text_config") if "text_config" in config else config


def count_mtp_layers(config: Settings) -> int:
    return max(level.get(key, int, 0) for level in (config, language_model(config)) for key in _KEYS)


def declares_mtp_layers(model: str, revision: str | None) -> bool:
    try:
        place, wanted = place_and_file(model)
        repository = Repository(place, revision)
        if wanted or not repository.has("config.json"):
            return has_mtp_layers(repository, choose_file(repository, wanted))
        return any(count_mtp_layers(Settings.read(path)) for path in repository.fetch(["config.json"]))
    except ConfigError:  # a name about which the target service has more to say
        return False
