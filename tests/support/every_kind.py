"""A made-up family with every kind of cache entry, and its logits worked out with no cache at all."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_ops import TorchOps
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.family import Body, Family
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.cache.layout import Layout, Span
from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.linear_attention import GatedDeltaNet
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Attention, DeltaShape
from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.runner import Segment
from draftwire.tree import TokenTree

HIDDEN, HEADS, VOCAB, WINDOW = 16, 2, 32, 5
ATTENDING = "window", "wide", "no cache", "window", "reads layer 3", "latent", "window"
EVERY_KIND = *ATTENDING, "long convolution", "short convolution"
TOKENS = np.random.default_rng(0).integers(0, VOCAB, 36).tolist()


class RandomWeights:
    """A tensor follows from its name."""

    def __contains__(self, name):
        return False

    def take(self, name, *shape):
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        return ("norm" in name) + 0.3 * drawn

    take_matrix = take


class _Latent:
    def __init__(self, loader, name):
        entry = loader.cache.add(Paged(name, heads=1, size=20, has_values=False))
        self._attention = Attention(entry, HEADS)
        self._inputs = loader.matrix({f"{name}.in": (HEADS + 1) * entry.size}, HIDDEN)
        self._output = loader.matrix({f"{name}.out": HIDDEN}, HEADS * entry.size)

    def __call__(self, ops, x, residual):
        queries = ops.store(ops.linear(x, self._inputs), self._attention)
        return ops.linear(ops.attend(queries, self._attention), self._output, residual)


class _WithEarlierTokens(Body):
    """Each layer is also given an embedding of the two tokens before a row."""

    def __init__(self, loader, layers):
        super().__init__(loader, layers)
        self._embed = loader.backend.embedding(loader.weights.take("pairs", VOCAB, HIDDEN))

    def look_up(self, tokens, layout):
        hashes = [sum(3**back * token for back, token in enumerate(each)) for each in layout.earlier_tokens(2)]
        return [self._embed([each % VOCAB for each in hashes])]


@dataclass(frozen=True)
class EveryKind(Family):
    kinds: tuple[str, ...] = ()

    def body(self, loader):
        return _WithEarlierTokens(loader, super().body(loader).layers)

    def layer(self, loader, prefix, index):
        block, norm = self._block(loader, prefix, index), loader.norm(f"{prefix}.norm")
        return lambda ops, x, earlier: block(ops, ops.norm(ops.add(x, earlier), norm), x)

    def _block(self, loader, prefix, index):
        match self.kinds[index]:
            case "window":
                return SelfAttention(loader, prefix, index)
            case "wide":
                return SelfAttention(loader, prefix, index, cache=Paged(f"{prefix}.self_attn", heads=1, size=32))
            case "reads layer 3":
                return SelfAttention(loader, prefix, index, cache=loader.cache.paged["model.layers.3.self_attn"])
            case "latent":
                return _Latent(loader, prefix)
            case "long convolution":
                return GatedDeltaNet(loader, prefix, DeltaShape(1, 1, key_size=6, value_size=5, taps=4))
            case "short convolution":
                return GatedDeltaNet(loader, prefix, DeltaShape(1, 2, key_size=3, value_size=18, taps=2))
        return Mlp(loader, prefix)


def every_kind(backend, kinds=EVERY_KIND):
    sizes = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 20, "max_positions": 256}
    heads = {"heads": HEADS, "kv_heads": 2, "head_size": 12, "qk_norm": True, "rope": Rope((1.0, 0.3, 0.1))}
    config = EveryKind(**sizes, **heads, windows=(WINDOW,) * len(kinds), eps=1e-6, tied=False, kinds=kinds)
    return Decoder(config, RandomWeights(), backend)


class _WholeText(TorchOps):
    """Each operation as its definition has it, on all the rows of one text."""

    def __init__(self, rotations):
        super().__init__(_Stored(rotations))

    def delta_rule(self, x, rule):
        shape, outputs = rule.shape, []
        channels = functional.pad(x[:, : shape.channels], (0, 0, shape.taps - 1, 0))
        state = torch.zeros(shape.value_heads, shape.key_size, shape.value_size)
        for row, (strength, decay) in enumerate(x[:, shape.channels :].unflatten(1, (2, -1))):
            mixed = functional.silu((channels[row : row + shape.taps] * rule.convolution).sum(0))
            query, key = (each / (each @ each + 1e-6).sqrt() for each in mixed[: 2 * shape.key_size].chunk(2))
            values = mixed[2 * shape.key_size :].view(shape.value_heads, -1)
            state = state * (-rule.rates * functional.softplus(decay + rule.offsets)).exp()[:, None, None]
            state = state + key[:, None] * (strength.sigmoid()[:, None] * (values - key @ state))[:, None]
            outputs.append((query @ state).flatten() / shape.key_size**0.5)
        return torch.stack(outputs)


class _Stored:
    def __init__(self, rotations):
        self.rotations, self._vectors = rotations, {}

    def store(self, attention, vectors):
        self._vectors[attention.cache.name] = vectors.transpose(0, 1)

    def attend(self, attention, queries):
        vectors, rows = self._vectors[attention.cache.name], len(queries)
        keys, values = vectors.chunk(2) if attention.cache.has_values else (vectors, vectors)
        visible = torch.ones(rows, rows).tril().triu(1 - (attention.window or rows)).bool()
        scores = queries.transpose(0, 1) @ keys.mT / keys.shape[-1] ** 0.5
        return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values).transpose(0, 1)


def expected_logits(kinds=EVERY_KIND):
    """After each of TOKENS."""
    model, rows = every_kind(TorchBackend(torch.float32), kinds), len(TOKENS)
    earlier = model._body.look_up(TOKENS, Layout(None, [Span(rows, 0, rows, (), (), trunk_tokens=TOKENS)], ()))
    ops = _WholeText(torch.from_numpy(model.cache.ropes.rotations(range(rows))))
    return model.logits(model.run(range(model.layers), (), ops, model.embed(TOKENS), *earlier)[0]).numpy()


def logits_by_turns(runner):
    """The same, from chunks beside a neighbour, a tree whose path is moved into the next page, and plain steps.

    Then those of the last four tokens again, after a cached prefix.
    """

    def run(*segments):
        for each in segments:
            runner.reserve(each.sequence, runner.length(each.sequence) + each.rows)
        return runner.run(segments).logits.cpu().numpy()

    for sequence in (0, 1):
        runner.open(sequence)
    first = run(Segment(1, [1, 2, 3]), Segment(0, TOKENS[:17], outputs=17))
    tree = TokenTree((0, TOKENS[30], 0, TOKENS[31], 0, TOKENS[32]), (-1, -1, 0, 1, 1, 3))
    second = run(Segment(0, TOKENS[17:30], tree, outputs=19), Segment(1, [4]))
    runner.commit({0: [1, 3, 5]})
    last = [run(Segment(0, TOKENS[33:35], outputs=2)), run(Segment(0, TOKENS[35:], outputs=1))]
    runner.release(0)
    runner.open(2, TOKENS[:-1])
    assert runner.length(2) == 32
    again = run(Segment(2, TOKENS[32:], outputs=4))
    return np.concatenate([first, second[:13], second[13:][[1, 3, 5]], *last]), again


def logits_at_once(runner):
    runner.open(3)
    runner.reserve(3, len(TOKENS))
    return runner.run([Segment(3, TOKENS, outputs=len(TOKENS))]).logits.cpu().numpy()
