"""--hf-overrides: changes to a model's config, which mean what they mean to vLLM."""

from typing import Any

from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.commands.json_flags import merged

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # transformers' earlier and later names for the same
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # which the later one also holds


def changed_fields(config: Settings, overrides: dict[str, Any]) -> dict[str, Any]:
    """The top-level fields that change, each whole. One that is an object is replaced, and text_config is merged."""
    given = Settings(overrides, "--hf-overrides")
    changed = overrides | _rope_fields(config, given)
    if "text_config" in given and "text_config" in config:
        text, inner = config.section("text_config"), given.section("text_config")
        changed["text_config"] = merged(config.values["text_config"], overrides["text_config"])
        changed["text_config"] |= _rope_fields(text, inner, merge=True)
    return changed


def _rope_fields(config: Settings, given: Settings, *, merge: bool = False) -> dict[str, Any]:
    """A file may have a RoPE setting under another name than the override has, and must not win by that."""
    fields: dict[str, Any] = {}
    stored = config.section("rope_parameters").values
    kept = {key: stored[key] for key in _BESIDE_SCALING if key in stored}
    for name in _ROPE_SECTIONS:
        if name not in given:
            continue
        section = merged(config.section(name).values if merge else kept, given.section(name).values)
        if "factor" in section and not section.keys() & {"rope_type", "type"}:
            raise ConfigError(f"--hf-overrides: {name} has a factor, so it needs a rope_type such as yarn or linear")
        fields[name] = kept | section
    if "rope_parameters" in given and "rope_scaling" not in given and "rope_scaling" in config:
        fields["rope_scaling"] = None
    if "rope_theta" in given:
        for name in _ROPE_SECTIONS:
            section = fields.get(name, config.section(name).values)
            if section and "rope_theta" in section:
                fields[name] = section | {"rope_theta": given.values["rope_theta"]}
    return fields
