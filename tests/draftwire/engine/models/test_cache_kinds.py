"""The runner and the back ends keep whatever the layers describe, in any mixture."""

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.layers.cache.layout import Span
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged
from draftwire.engine.models.layers.ops import Attention
from draftwire.engine.runners.paged import PagedRunner
from draftwire.process.options import DeviceOptions
from tests.support.every_kind import ATTENDING, EVERY_KIND, every_kind, expected_logits, logits_at_once, logits_by_turns

BACKENDS = {
    "cpu": (lambda: CpuBackend(torch.float32), EVERY_KIND),
    "torch": (lambda: TorchBackend(torch.float32), EVERY_KIND),
    "static": (lambda: StaticBackend(torch.float32, "cpu", DeviceOptions(enforce_eager=True)), ATTENDING),
}


@pytest.mark.parametrize(("new_backend", "kinds"), BACKENDS.values(), ids=BACKENDS)
def test_chunks_a_tree_and_a_cached_prefix_give_the_logits_of_the_whole_text(new_backend, kinds):
    backend, expected = new_backend(), expected_logits(kinds)
    logits, again = logits_by_turns(PagedRunner(every_kind(backend, kinds), backend, 128))
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_allclose(again, expected[32:], atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "cache", "error"),
    [(torch.float32, "auto", 1e-5), (torch.float16, "auto", 0.01), (torch.float32, "int8", 0.05)],
)
def test_on_the_kernels_they_give_the_same_bits_with_every_type_of_cache(dtype, cache, error):
    backend, expected = CpuBackend(dtype, threads=3, kv_cache_dtype=cache), expected_logits()
    runner = PagedRunner(every_kind(backend), backend, 128)
    (logits, again), whole = logits_by_turns(runner), logits_at_once(runner)
    assert np.array_equal(logits, whole) and np.array_equal(again, whole[32:])
    assert np.linalg.norm(whole - expected) < error * np.linalg.norm(expected)


def plan_of(*layers, **options):
    """Each is a count, and then the heads, size and window of so many layers."""
    spec = CacheSpec()
    for kind, (count, *shape) in enumerate(layers):
        for layer in range(count):
            spec.add(Paged(f"{kind}.{layer}", *shape))
    return CachePlan(spec, lambda size: 2 * size, **options)


MODELS = {
    "no window": ([(32, 8, 128, 0)], [1]),
    "gpt-oss": ([(12, 8, 64, 128), (12, 8, 64, 0)], [1, 1]),
    "Gemma 3 1B": ([(22, 1, 256, 512), (4, 1, 256, 0)], [11, 2]),
    "Gemma 3 27B": ([(52, 16, 128, 1024), (10, 16, 128, 0)], [11, 2]),
    "two head sizes": ([(50, 16, 256, 1024), (10, 4, 512, 0)], [9, 1]),
    "indexer keys": ([(12, 2, 256, 0), (12, 1, 128, 0, False)], [1]),
}


@pytest.mark.parametrize(("layers", "groups"), MODELS.values(), ids=MODELS)
def test_no_two_entries_of_a_group_overlap_and_little_room_is_wasted(layers, groups):
    plan = plan_of(*layers)
    pages = plan.pages
    assert [table.groups for table in pages.tables] == groups
    taken = np.zeros((len(groups), max(groups), pages.planes, pages.width), np.uint8)
    for name, (table, group, plane, offset) in pages.places.items():
        entry = plan.spec.paged[name]
        assert pages.tables[table].window == entry.window
        taken[table, group, plane : plane + entry.vectors, offset : offset + 2 * entry.size] += 1
    needed = sum(2 * entry.vectors * entry.size for entry in plan.spec.paged.values())
    assert taken.max() == 1 and taken.sum() == needed and pages.slot_bytes <= 1.1 * needed


def test_one_table_keeps_what_any_layer_sees():
    assert plan_of((2, 1, 8, 64), (1, 1, 8, 0), one_table=True).pages.tables == ((0, 1),)
    assert plan_of((2, 1, 8, 64), (1, 1, 8, 99), one_table=True).pages.tables == ((99, 1),)


@pytest.mark.parametrize("window", [0, 9])
def test_attention_may_not_look_past_the_window_that_is_kept(window):
    with pytest.raises(ValueError, match="stay within its window"):
        Attention(Paged("layer", 1, 8, window=8), 1, window)


def test_a_rows_earlier_tokens_are_its_ancestors():
    span = Span(5, 0, 2, (-1, -1, 1), (), trunk_tokens=[10, 11], branch_tokens=(20, 21, 22))
    assert [span.tokens_before(slot, 2) for slot in range(5)] == [[], [10], [11, 10], [11, 10], [21, 11]]
