"""Tensor parallelism on the kernels, with real processes."""

import pytest
import torch

from tests.support.models import SOME_TOKENS, make_model
from tests.support.processes import serving
from tests.support.triton_device import DEVICE

# A sum of two terms has only one order.
RANKS = 3 if DEVICE == "cpu" or torch.cuda.device_count() > 2 else 2


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="there is only one GPU")
def test_ranks_give_the_same_bits_with_and_without_drafts(cluster, tmp_path):
    """OLMo 2 has a norm across the ranks, beside the sums."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 6, "attention_bias": True}
    model = make_model(tmp_path / "model", "olmo2", **sizes)
    flags = "--listen=127.0.0.1:0", "--runner=triton", f"--device={DEVICE}", f"--tensor-parallel-size={RANKS}"

    def complete(client):
        return client.complete(SOME_TOKENS[:14], seed=1, max_tokens=5, ignore_eos=True, logprobs=3)

    with serving(
        tmp_path / "log",
        "draftwire-target",
        "serve",
        f"--model={model}",
        "--max-model-len=32",
        "--max-num-seqs=1",
        *flags,
    ) as (_, address):
        client = cluster.client(address)
        plain = complete(client)
        drafted = complete(cluster.client(address, cluster.drafter(model), speculative_token_tree="[[0], [1], [0, 0]]"))
        info = client.info().model
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert drafted.finish.acceptance.accepted_tokens and info.exact and info.arithmetic.endswith(f"{RANKS} ranks")
    whole = complete(cluster.client(cluster.target(model)))
    assert plain.token_ids == whole.token_ids
    ours, theirs = ([each.chosen.logprob for each in result.logprobs] for result in (plain, whole))
    assert ours == pytest.approx(theirs, abs=1e-4)
