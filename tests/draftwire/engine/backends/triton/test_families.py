"""Every family on the kernels: against transformers, and against its own plain decoding to the bit."""

import numpy as np
import pytest
import torch

from draftwire.engine.models.families import FAMILIES
from draftwire.engine.runner import Segment
from draftwire.tree import TokenTree
from tests.support.families import MODELS, make_family
from tests.support.models import SOME_TOKENS, reference_model, start_sequence
from tests.support.triton_device import same_bits
from tests.support.triton_runners import logits_of_pass, one_by_one, triton_runner

PROMPT = SOME_TOKENS[:15]  # so that the path crosses into the next page, and in the interpreter the next tile
TREE = TokenTree((5, 6, 7, 8), (-1, -1, 0, 1))
ONE_OF_EACH = {FAMILIES[settings["family"]]: name for name, settings in reversed(MODELS.items())}


@pytest.mark.parametrize("family", sorted(set(FAMILIES.values())))
def test_a_tree_in_a_batch_gives_plain_decodings_bits_and_transformers_logits(family, tmp_path_factory):
    folder = make_family(ONE_OF_EACH[family], tmp_path_factory)
    runner = triton_runner(folder)
    plain, drafted = start_sequence(runner, 0, 32), start_sequence(runner, 1, 32)
    together = logits_of_pass(
        runner, Segment(plain, PROMPT), Segment(drafted, PROMPT, TREE, outputs=len(PROMPT) + len(TREE))
    )
    runner.commit({drafted: [1, 3]})
    prompt, nodes = np.split(together, [len(PROMPT)])
    on_path = np.concatenate([nodes[[1, 3]], one_by_one(runner, drafted, [9])])
    assert same_bits(on_path, one_by_one(runner, plain, [6, 8, 9]))
    with torch.no_grad():
        expected = reference_model(folder)(torch.tensor([[*PROMPT, 6, 8, 9]])).logits[0]
    np.testing.assert_allclose(np.concatenate([prompt, on_path]), expected, atol=1e-3)
