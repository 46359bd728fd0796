"""What Gemma 4 and its assistant are built of."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from draftwire.engine.models.family import Body, DecoderLayer
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp, block_output
from draftwire.engine.models.layers.ops import Attention, Experts, Norm, Ops, Rows


class Projection:
    """From a layer's normed input to its queries, keys and values, side by side. Values have a norm with no weights."""

    def __init__(self, loader: Loader, cache: Paged, heads: int, keys_are_values: bool) -> None:
        """With no `heads`, it leaves out the queries."""
        config, keys = loader.config, cache.heads * cache.size
        parts = {"q_proj": heads * cache.size, "k_proj": keys, "v_proj": 0 if keys_are_values else keys}
        widths = {f"{cache.name}.{part}": width for part, width in parts.items() if width}
        self.key_norm = loader.norm(f"{cache.name}.k_norm", cache.size)
        self._matrix = loader.matrix(widths, config.hidden_size, bias=config.qkv_bias)
        self._value_norm = Norm(torch.ones_like(self.key_norm.weight), config.eps)
        self._width = sum(widths.values())
        self._first_value = self._width - keys
        self._keys_are_values = keys_are_values

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        x = ops.linear(x, self._matrix)
        values = ops.norm(ops.columns(x, self._first_value, self._width), self._value_norm)
        if not self._keys_are_values:
            x = ops.columns(x, 0, self._first_value)
        return ops.concat(x, values)


class Gemma4Attention:
    def __init__(self, loader: Loader, name: str, cache: Paged, projection: Projection | None, **options: Any) -> None:
        """Without a projection it only reads the cache. `options` are fields of `Attention`."""
        config, queries = loader.config, loader.config.heads * cache.size
        query_norm = loader.norm(f"{name}.q_norm", cache.size)
        attention = Attention(cache, config.heads, cache.window, query_norm=query_norm, scale=1.0, **options)
        if projection:
            self._attention = replace(attention, key_norm=projection.key_norm)
        else:
            self._attention = replace(attention, writes=False)
            self._queries = loader.matrix({f"{name}.q_proj": queries}, config.hidden_size, bias=config.qkv_bias)
        self._projection = projection
        self._output = loader.matrix({f"{name}.o_proj": config.hidden_size}, queries, bias=config.output_bias)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        x = self._projection(ops, x) if self._projection else ops.linear(x, self._queries)
        return block_output(ops, ops.attend(ops.store(x, self._attention), self._attention), self._output, None)


class Gemma4Layer:
    def __init__(
        self, loader: Loader, prefix: str, attention: Gemma4Attention, width: int, columns: range = range(0)
    ) -> None:
        """`width` is the MLP's. `columns` are this layer's in what `LayerEmbeddings` gives all the layers."""
        self._before_attention = loader.norm(f"{prefix}.input_layernorm")
        self._attention = attention
        self._after_attention = loader.norm(f"{prefix}.post_attention_layernorm")
        self._before_mlp = loader.norm(f"{prefix}.pre_feedforward_layernorm")
        self._mlp = Mlp(loader, f"{prefix}.mlp", width)
        self._experts = _ExpertsBesideMlp(loader, prefix) if loader.config.experts else None
        self._after_mlp = loader.norm(f"{prefix}.post_feedforward_layernorm")
        self._own_input = _LayerInput(loader, prefix, columns) if columns else None
        self._scale = float(loader.weights.take(f"{prefix}.layer_scalar", 1))

    def __call__(self, ops: Ops[Rows], x: Rows, *layer_inputs: Rows) -> Rows:
        attended = self._attention(ops, ops.norm(x, self._before_attention))
        x = ops.add(x, ops.norm(attended, self._after_attention))
        fed = self._mlp(ops, ops.norm(x, self._before_mlp))
        if self._experts:
            fed = self._experts(ops, x, fed)
        x = ops.add(x, ops.norm(fed, self._after_mlp))
        if self._own_input:
            x = ops.add(x, self._own_input(ops, x, *layer_inputs))
        return ops.scale(x, self._scale)


class _ExpertsBesideMlp:
    """The router, the experts and the MLP each read the residual through a norm of their own."""

    def __init__(self, loader: Loader, prefix: str) -> None:
        config, hidden = loader.config.experts, loader.config.hidden_size
        assert config
        self._before_router = Norm(loader.floats(f"{prefix}.router.scale", hidden) * hidden**-0.5, loader.config.eps)
        self._router = loader.exact_matrix({f"{prefix}.router.proj": config.count}, hidden)
        mlps = [Mlp(loader, f"{prefix}.experts.{index}", config.intermediate_size) for index in range(config.count)]
        scales = loader.floats(f"{prefix}.router.per_expert_scale", config.count)
        gate_ups, downs = [mlp.gate_up for mlp in mlps], [mlp.down for mlp in mlps]
        self._experts = Experts(gate_ups, downs, config.routing, scales=scales)
        self._before_experts = loader.norm(f"{prefix}.pre_feedforward_layernorm_2")
        self._after_mlp = loader.norm(f"{prefix}.post_feedforward_layernorm_1")
        self._after_experts = loader.norm(f"{prefix}.post_feedforward_layernorm_2")

    def __call__(self, ops: Ops[Rows], x: Rows, from_mlp: Rows) -> Rows:
        logits = ops.linear(ops.norm(x, self._before_router), self._router)
        mixed = ops.reduce(ops.experts(ops.norm(x, self._before_experts), logits, self._experts))
        return ops.add(ops.norm(from_mlp, self._after_mlp), ops.norm(mixed, self._after_experts))


class _LayerInput:
    """What a layer adds to the residual from its own embedding of the token, which the residual gates."""

    def __init__(self, loader: Loader, prefix: str, columns: range) -> None:
        hidden = loader.config.hidden_size
        self._columns = columns
        self._activation = loader.config.activation
        self._gate = loader.matrix({f"{prefix}.per_layer_input_gate": len(columns)}, hidden, bias=False)
        self._output = loader.matrix({f"{prefix}.per_layer_projection": hidden}, len(columns), bias=False)
        self._norm = loader.norm(f"{prefix}.post_per_layer_input_norm")

    def __call__(self, ops: Ops[Rows], x: Rows, layer_inputs: Rows) -> Rows:
        assert self._activation.kind != "clamped_silu"
        own = ops.columns(layer_inputs, self._columns.start, self._columns.stop)
        gated = ops.gate(own, ops.linear(x, self._gate), self._activation.kind)
        return ops.norm(ops.linear(gated, self._output), self._norm)


class LayerEmbeddings(Body):
    """Each layer gets `size` further inputs: from a second table of embeddings, and from a projection of the first."""

    def __init__(self, loader: Loader, layers: Iterable[DecoderLayer], vocab_size: int, size: int) -> None:
        """The layers load after the table, which is half of the model and needs room for a temporary copy."""
        config, width = loader.config, loader.config.layers * size
        self._embed = loader.backend.embedding(
            loader.weights.take_matrix("model.embed_tokens_per_layer.weight", vocab_size, width)
        )
        super().__init__(loader, list(layers))
        self._projection = loader.matrix({"model.per_layer_model_projection": width}, config.hidden_size, bias=False)
        self._projection_norm = loader.norm("model.per_layer_projection_norm", size)
        self._projection_scale = config.hidden_size**-0.5
        self._embedding_scale = size**0.5

    def look_up(self, tokens: Sequence[int], layout: Layout) -> Sequence[torch.Tensor]:
        return (self._embed(tokens),)

    def enter(self, ops: Ops[Rows], x: Rows, *looked_up: Rows) -> Sequence[Rows]:
        projected = ops.scale(ops.linear(x, self._projection), self._projection_scale)
        both = ops.add(ops.norm(projected, self._projection_norm), looked_up[0], self._embedding_scale)
        return x, ops.scale(both, 2**-0.5)
