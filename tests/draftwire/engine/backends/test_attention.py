"""The native attention kernel by itself, over contexts that are long enough for threads to share."""

from functools import cache

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.models.layers.cache.layout import Layout, PageTable, Span
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged
from draftwire.engine.models.layers.ops import Attention, Mask
from draftwire.tree import TokenTree

HEADS, KV_HEADS, SIZE, TOKENS = 6, 2, 24, 400
SPEC = CacheSpec()
ENTRY = SPEC.add(Paged("layer", KV_HEADS, SIZE))
PAGES = np.random.default_rng(0).permutation(32).tolist()
TABLES = [PageTable(PAGES)]
ROWS = torch.randn(TOKENS, (HEADS + 2 * KV_HEADS) * SIZE, generator=torch.Generator().manual_seed(0))
CACHES = {"float32": (torch.float32, "auto"), "float16": (torch.float16, "auto"), "int8": (torch.float16, "int8")}
LAYERS = {
    "plain": Attention(ENTRY, HEADS),
    "window, cap and sinks": Attention(ENTRY, HEADS, window=150, cap=3.0, sinks=torch.linspace(-2, 4, HEADS)),
}
every_cache = pytest.mark.parametrize("kind", CACHES)
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@cache
def backend(kind, threads, kernels):
    dtype, cache_dtype = CACHES[kind]
    return CpuBackend(dtype, threads=threads, kernels=kernels, kv_cache_dtype=cache_dtype)


class OneSequence:
    def __init__(self, kind, layer, threads=1, kernels="auto"):
        own = backend(kind, threads, kernels)
        self.cache = own.cache(own.plan(SPEC), len(PAGES))
        self.program = own.compile(lambda ops, x: [ops.attend(ops.store(x, layer), layer)])

    def chain(self, first, end):
        layout = Layout(self.cache, [Span(end - first, first, end, (), TABLES)], range(first, end))
        return self.program(ROWS[first:end], layout=layout)[0]

    def tree(self, trunk, parents, rows):
        positions = [trunk - 1 + depth for depth in TokenTree((0,) * len(parents), parents).depths]
        layout = Layout(self.cache, [Span(len(rows), trunk, trunk, parents, TABLES)], positions)
        return self.program(rows, layout=layout)[0]


def in_float64(layer, visible):
    """`visible` is [rows, slots], for the first rows."""
    queries, keys, values = ROWS[: len(visible)].double().unflatten(1, (-1, SIZE)).split([HEADS, KV_HEADS, KV_HEADS], 1)
    keys, values = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (keys, values))
    scores = torch.einsum("rhi,shi->hrs", queries, keys) / SIZE**0.5
    if layer.cap:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    weights = scores.exp() * visible
    totals = weights.sum(2, keepdim=True)
    if layer.sinks is not None:
        totals += layer.sinks.exp()[:, None, None]
    return torch.einsum("hrs,shi->rhi", weights / totals, values).flatten(1).float()


@every_layer
@pytest.mark.parametrize(("kind", "tolerance"), [("float32", 2e-6), ("float16", 3e-3), ("int8", 4e-2)])
def test_it_is_softmax_attention(kind, layer, tolerance):
    visible = torch.ones(TOKENS, TOKENS).tril().triu(1 - (layer.window or TOKENS))
    actual = OneSequence(kind, layer).chain(0, TOKENS)
    torch.testing.assert_close(actual, in_float64(layer, visible), atol=tolerance, rtol=0)


def test_a_block_that_sees_itself_may_lie_across_two_chunks():
    layer = Attention(ENTRY, HEADS, mask=Mask.BLOCK_FULL)
    sequence = OneSequence("float32", layer, threads=3)
    sequence.chain(0, 250)
    actual = sequence.tree(250, tuple(range(-1, 11)), ROWS[250:262])
    torch.testing.assert_close(actual, in_float64(layer, torch.ones(262, 262))[250:], atol=2e-6, rtol=0)


@every_cache
@every_layer
def test_threads_instruction_sets_and_the_size_of_a_pass_change_no_bit(kind, layer):
    expected = OneSequence(kind, layer).chain(0, TOKENS)
    cuts = [0, 127, 128, 129, 253, 258, 300, 301, 303, 383, 387, 395, TOKENS]
    for threads, kernels in [(64, "auto"), *((3, each) for each in _native.instruction_sets())]:
        sequence = OneSequence(kind, layer, threads, kernels)
        assert torch.equal(torch.cat(list(map(sequence.chain, cuts, cuts[1:]))), expected)


@every_cache
@every_layer
@pytest.mark.parametrize("threads", [1, 64])
def test_a_path_whose_slots_and_positions_are_in_different_chunks_has_the_bits_of_a_chain(kind, layer, threads):
    trunk, path = 250, range(2, 30, 3)
    parents = tuple(max(node // 3 * 3 - 1, -1) for node in range(30))  # each node of the path has two siblings
    rows = ROWS[:30].clone()
    rows[path] = ROWS[trunk : trunk + len(path)]
    expected = OneSequence(kind, layer).chain(0, 270)

    sequence = OneSequence(kind, layer, threads)
    sequence.chain(0, trunk)
    assert torch.equal(sequence.tree(trunk, parents, rows)[path], expected[trunk:260])
    slots = [PAGES[slot // PAGE] * PAGE + slot % PAGE for slot in range(trunk, trunk + 30)]
    sequence.cache.copy([[slots[node] for node in path]], [slots[: len(path)]])
    assert torch.equal(sequence.chain(260, 270), expected[260:])


@every_layer
def test_a_branch_may_be_longer_than_a_chunk(layer):
    sequence = OneSequence("float16", layer, threads=3)
    rows = [sequence.chain(0, 100), sequence.tree(100, tuple(range(-1, 299)), ROWS[100:])]
    assert torch.equal(torch.cat(rows), OneSequence("float16", layer).chain(0, TOKENS))


@every_layer
@pytest.mark.parametrize("threads", [3, 64])
def test_long_and_short_sequences_share_a_pass(layer, threads):
    sequence = OneSequence("float16", layer, threads)
    expected = sequence.chain(0, TOKENS)
    # They have the same tokens, and so can have the same pages.
    ranges = [range(395, 400), range(3, 4), range(260, 262), range(10, 70), range(140, 141)]
    positions = [position for each in ranges for position in each]
    layout = Layout(sequence.cache, [Span(len(each), each.start, each.stop, (), TABLES) for each in ranges], positions)
    assert torch.equal(sequence.program(ROWS[positions], layout=layout)[0], expected[positions])


def test_an_int8_cache_takes_a_byte_for_each_item_and_a_scale_for_each_head():
    spec = CacheSpec()
    for layer in range(24):
        spec.add(Paged(str(layer), 32, 64))
    sizes = [backend(kind, 1, "auto").plan(spec).pages.slot_bytes for kind in ("float16", "int8")]
    assert sizes == [24 * 32 * 2 * 128, 24 * 32 * 2 * (64 + 4)]
