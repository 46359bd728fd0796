"""--kv-cache-dtype, from the flag to the tokens."""

import pytest

from draftwire.errors import ConfigError
from draftwire.process.options import ServerOptions
from orchestrator.cli.options import StackOptions
from orchestrator.cli.programs import Programs
from orchestrator.options import FrontOptions
from tests.support.models import TARGET
from tests.support.runners import load

PROMPT = list(range(120))


def test_an_int8_cache_has_its_own_identity_and_the_same_output_with_a_drafter_and_a_warm_cache(cluster):
    target = cluster.target(private=True, kv_cache_dtype="int8")
    usual, plain, drafted = (
        cluster.client(),
        cluster.client(target),
        cluster.client(target, cluster.drafter(), num_speculative_tokens=3),
    )
    assert plain.info().model.arithmetic.endswith("int8 KV cache")
    assert plain.info().model.identity != usual.info().model.identity

    results = [
        each.complete(PROMPT, seed=3, max_tokens=24, ignore_eos=True, logprobs=0) for each in (usual, plain, drafted)
    ]
    wide, cold, warm = ([entry.chosen.logprob for entry in result.logprobs] for result in results)
    assert results[2].finish.usage.cached_tokens and results[2].finish.acceptance.accepted_tokens
    assert results[1].token_ids == results[2].token_ids
    assert wide != cold == warm


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"runner": "torch"}, "--runner torch was asked for"),
        ({"runner": "triton"}, "--runner triton was asked for"),
        ({"runner": "transformers"}, "runs through transformers"),
        ({"runner": "neuron"}, "runs on NxD Inference"),
    ],
)
def test_the_other_runners_refuse_it(flags, cause):
    with pytest.raises(ConfigError, match=f"--kv-cache-dtype int8 needs the native CPU runner, but .*{cause}"):
        load(TARGET, kv_cache_dtype="int8", **flags)


def test_up_gives_it_to_the_target_alone():
    programs = Programs(StackOptions(kv_cache_dtype="int8"), FrontOptions(), ServerOptions())
    assert "--kv-cache-dtype=int8" in set(programs.target(None)) - set(programs.draft())
