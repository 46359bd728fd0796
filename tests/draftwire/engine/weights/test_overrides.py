"""--hf-overrides."""

import json

import pytest
import torch

from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.runner import Segment
from draftwire.engine.weights.overrides import changed_fields
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from tests.support.models import TARGET, copy_model
from tests.support.runners import load

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
EARLIER = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
LATER = {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}}


def overridden(config, overrides):
    settings = Settings(config, "config.json")
    return settings.updated(changed_fields(settings, overrides))


def rope(config):
    return Rope.parse(config, head_size=8)


def logits(model):
    model.runner.open(0)
    model.runner.reserve(0, 16)
    return torch.as_tensor(model.runner.run([Segment(0, list(range(12)), outputs=1)]).logits)


@pytest.mark.parametrize("runner", ["cpu", "transformers"])
def test_an_override_gives_the_model_that_an_edited_config_would(tmp_path, runner):
    changes = {"rope_scaling": YARN, "rms_norm_eps": 1e-3}
    edited = load(copy_model(TARGET, tmp_path, config=changes), longest=4096, runner=runner)
    ours = load(TARGET, longest=4096, runner=runner, hf_overrides=json.dumps(changes))
    assert ours.info.identity == edited.info.identity
    assert torch.equal(logits(ours), logits(edited))


@pytest.mark.parametrize("config", [EARLIER, LATER])
@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
def test_rope_is_overridden_under_either_of_its_names_and_keeps_its_base(config, name):
    assert rope(overridden(config, {name: YARN})) == rope(Settings({"rope_theta": 500.0, "rope_scaling": YARN}, ""))
    assert rope(overridden(config, {"rope_theta": 9.0})) == rope(Settings(EARLIER | {"rope_theta": 9.0}, ""))


def test_a_text_config_is_merged():
    config = {"text_config": {"hidden_size": 8, **LATER}}
    text = overridden(config, {"text_config": {"rope_parameters": {"factor": 8.0}}}).values["text_config"]
    assert text == {"hidden_size": 8, "rope_parameters": LATER["rope_parameters"] | {"factor": 8.0}}


def test_a_factor_that_would_do_nothing_is_refused():
    with pytest.raises(ConfigError, match="needs a rope_type"):
        overridden({}, {"rope_scaling": {"factor": 4.0}})
