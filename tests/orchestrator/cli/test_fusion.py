import pytest

from draftwire.errors import ConfigError
from orchestrator.cli.options import StackOptions
from orchestrator.cli.programs import apply_fusion
from tests.support.cluster import with_flags


def fused(**flags):
    return apply_fusion(with_flags(StackOptions(), fused_draft_model="head", **flags))


@pytest.mark.parametrize("flag", ["num_speculative_tokens", "max_speculative_tokens"])
def test_a_fused_head_replaces_the_draft_service_and_takes_either_length(flag):
    expected = with_flags(StackOptions(), fused_draft_model="head", draft_model="none", max_speculative_tokens=3)
    assert fused(**{flag: 3}) == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"draft_model": "other"}, "not both"),
        ({"speculative_token_tree": "[[0],[1]]"}, "drafts a chain"),
        ({"num_speculative_tokens": 3, "max_speculative_tokens": 4}, "mean the same"),
    ],
)
def test_flags_that_contradict_it_are_refused(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        fused(**flags)
