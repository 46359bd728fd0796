"""Which arithmetic the flags and the checkpoint lead to."""

import pytest

from draftwire.errors import ConfigError
from tests.support.gguf_files import Type, write_gguf
from tests.support.models import TARGET, served_tokens


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return str(write_gguf(TARGET, tmp_path_factory.mktemp("gguf") / "tiny.gguf", kind=Type.Q8_0))


def test_a_target_keeps_its_arithmetic_unless_told_and_a_drafter_takes_the_faster(cluster):
    drafter = cluster.drafter(private=True, quantization="int8")
    usual, faster = (
        cluster.client(cluster.target(private=True, quantization="int8", **flags), drafter).info()
        for flags in ({}, {"activations": "int8"})
    )
    assert (usual.model.quantization, faster.model.quantization) == ("int8", "int8-a8")
    assert usual.drafters[0].model.quantization == "int8-a8"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"quantization": "int4"}, "never quantized twice"), ({"activations": "int16"}, "drop --activations")],
)
def test_a_quantized_checkpoint_decides_for_itself(cluster, quantized, flags, cause):
    with pytest.raises(ConfigError, match=rf"already quantized \(Q8_0\).*{cause}"):
        cluster.target(quantized, private=True, **flags)


@pytest.mark.parametrize(("runner", "cause"), [("cpu", "needs --quantization"), ("torch", "needs the native CPU")])
def test_activations_are_not_silently_ignored(cluster, runner, cause):
    with pytest.raises(ConfigError, match=cause):
        cluster.target(private=True, activations="int8", runner=runner)


def test_torch_says_that_it_expands(cluster, quantized, caplog):
    assert len(served_tokens(cluster, quantized, runner="torch")) == 12
    assert "torch expands Q8_0 weights" in caplog.text
