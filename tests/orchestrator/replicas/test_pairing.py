"""Services that cannot work together are refused at start-up, with the cause."""

import pytest

from draftwire.errors import ConfigError


def test_the_two_addresses_swapped(cluster):
    with pytest.raises(ConfigError, match="not a Draftwire (target|draft) service"):  # noqa: RUF043
        cluster.orchestrator(cluster.drafter(), cluster.target())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"num_speculative_tokens": 5}, "--max-speculative-tokens is 4"),
        ({"speculative_token_tree": "[[0, 1]]"}, r"has \[0, 1\] without \[0\]"),
        ({"speculative_token_tree": "deep"}, "list of rank paths"),
        ({"trace": "/no/such/folder/trace"}, "cannot write --trace"),
    ],
)
def test_flags_that_cannot_be_followed(cluster, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        cluster.orchestrator(cluster.target(max_speculative_tokens=4), **flags)
