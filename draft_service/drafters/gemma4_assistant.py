"""Gemma 4's assistant: a few layers that have only queries, and attend to the keys and values of two of the target's.

Those keys and values never leave the target. It sends the two layers' inputs, as it would any hidden states, and the
drafter puts them through its own copy of the layers' projections. So it works with any runner, and across hosts.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.head_drafter import HeadSequence, with_features
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import HeadMethod
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.eagle import EagleDrafter
from draftwire.engine.models.families import FAMILIES, parse_config
from draftwire.engine.models.family import EMBEDDING
from draftwire.engine.models.gemma4 import Gemma4
from draftwire.engine.models.gemma4_layers import Gemma4Attention, Gemma4Layer, Projection
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Attention, Mask, Ops, Rows
from draftwire.engine.runner import Output, Segment
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.tree import TokenTree

_TEXT_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_BORROWED = ("input_layernorm", "self_attn.k_proj", "self_attn.k_norm", "self_attn.v_proj")
_GATHERED_ROWS = 16  # whose clusters are copied out of the table at once


class Assistant:
    """A row of the trunk only stores keys and values. A row of the branch stores none, and sees only the trunk."""

    def __init__(self, parts: HeadParts) -> None:
        loader, spec, backend = parts.loader, parts.spec, parts.backend
        config, hidden = loader.config, loader.config.hidden_size
        assert isinstance(config, Gemma4)
        self.cache = loader.cache
        self.width = spec.width
        self.project = backend.activations

        names = [f"model.layers.{layer}.{module}.weight" for layer in spec.aux_layers for module in _BORROWED]
        target = Loader(parts.target.holding(EMBEDDING, *names), backend, parse_config(parts.target.files.config))
        self._embed = backend.embedding(target.weights.take_matrix(EMBEDDING, spec.vocab_size, spec.width))
        self._sources = [_TargetLayer(target, layer, max(config.windows)) for layer in spec.aux_layers]
        caches = {bool(each.cache.window): self.cache.add(each.cache) for each in self._sources}

        self._layers = []
        for index, window in enumerate(config.windows):
            prefix, cache, rotary = f"layers.{index}", caches[bool(window)], config.rotary(index)
            reads = Gemma4Attention(loader, f"{prefix}.self_attn", cache, None, rotary=rotary, mask=Mask.BLOCK_CAUSAL)
            self._layers.append(Gemma4Layer(loader, prefix, reads, config.intermediate_size))
        self._before = loader.matrix({"pre_projection": hidden}, 2 * spec.width, bias=False)
        self._norm = loader.norm("norm")
        self._after = loader.matrix({"post_projection": spec.width}, hidden, bias=False)
        self._state_width = spec.width + hidden
        self._head = _ClusteredHead(parts) if _is_clustered(spec) else parts.output_head(None)
        self._inject = backend.compile(self.inject)
        self._step = backend.compile(self.run)

    def inject(self, ops: Ops[Rows], taps: Rows) -> list[Rows]:
        """`taps` are the inputs of the target's layers, and then its final state."""
        return [
            source.store(ops, ops.columns(taps, place * self.width, (place + 1) * self.width))
            for place, source in enumerate(self._sources)
        ]

    def run(self, ops: Ops[Rows], embeddings: Rows, features: Rows) -> list[Rows]:
        """Gives its guess at the target's final state, which is the next step's feature, and beside that its own."""
        x = ops.linear(ops.concat(ops.scale(embeddings, self.width**0.5), features), self._before)
        for layer in self._layers:
            x = layer(ops, x)
        x = ops.norm(x, self._norm)
        return [ops.concat(ops.linear(x, self._after), x)]

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        if features is not None and not layout.spans[0].parents:
            self._inject(features, layout=layout)
            return features.new_zeros(1).expand(len(features), self._state_width), {}
        embeddings = self._embed(tokens)
        if features is None:  # a warm-up
            features = embeddings
        return self._step(embeddings, features[:, : self.width], layout=_at_the_trunks_end(layout))[0], {}

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._head(states[:, self.width :])


def _at_the_trunks_end(layout: Layout) -> Layout:
    """However deep a node is, it sees what the trunk's last slot does, and has the position after that."""
    spans = []
    for span in layout.spans:
        spans += [replace(span, rows=1, first_slot=span.trunk - 1, parents=())] * span.rows
    return Layout(layout.cache, spans, [span.trunk for span in spans])


class _TargetLayer:
    """The part of one of the target's layers that makes keys and values."""

    def __init__(self, loader: Loader, index: int, window: int) -> None:
        config = loader.config
        assert isinstance(config, Gemma4)
        cache = config.cache_of(index)
        # In transformers, the assistant's window has both of its ends.
        self.cache = cache = replace(cache, window=cache.window and window + 1)
        self._norm = loader.norm(f"model.layers.{index}.input_layernorm")
        self._projection = Projection(loader, cache, 0, config.keys_are_values(index))
        key_norm, rotary = self._projection.key_norm, config.rotary(index)
        self._attention = Attention(cache, cache.heads, cache.window, key_norm=key_norm, rotary=rotary)

    def store(self, ops: Ops[Rows], x: Rows) -> Rows:
        """The keys stand in for the queries that the operation takes, and gives back."""
        keys_and_values = self._projection(ops, ops.norm(x, self._norm))
        keys = ops.columns(keys_and_values, 0, self.cache.heads * self.cache.size)
        return ops.store(ops.concat(keys, keys_and_values), self._attention)


class _ClusteredHead:
    """Logits for only the tokens of the few clusters whose centroids score best. The others get -inf."""

    def __init__(self, parts: HeadParts) -> None:
        checkpoint, backend, options = parts.checkpoint, parts.backend, parts.spec.options
        vocabulary, hidden = parts.spec.vocab_size, parts.loader.config.hidden_size
        clusters, self._kept = options.size("num_centroids", 2048), options.size("centroid_intermediate_top_k", 32)
        if vocabulary % clusters or self._kept > clusters:
            raise options.error("num_centroids", f"must divide the {vocabulary} tokens, and be at least {self._kept}")
        name = "masked_embedding.token_ordering"
        ids = parts.checked_ids(checkpoint.take(name, vocabulary, floating=False), name).view(clusters, -1)
        self._table = checkpoint.take("lm_head.weight", vocabulary, hidden)[ids].to(backend.device, backend.dtype)
        self._ids = ids.to(backend.device)
        self._centroids = parts.loader.floats("masked_embedding.centroids.weight", clusters, hidden)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        states = states.float()
        logits = states.new_full((len(states), self._ids.numel()), -torch.inf)
        for own, rows in zip(logits.split(_GATHERED_ROWS), states.split(_GATHERED_ROWS), strict=True):
            clusters = (rows @ self._centroids.T).topk(self._kept).indices
            weights = self._table.index_select(0, clusters.flatten()).view(len(rows), -1, rows.shape[1])
            own.scatter_(1, self._ids[clusters].flatten(1), (weights.float() @ rows[..., None])[..., 0])
        return logits


def _is_clustered(spec: HeadSpec) -> bool:
    return spec.options.get("use_ordered_embeddings", bool, False)


class AssistantDrafter(EagleDrafter):
    shift = 0
    head: Assistant

    def run_roots(self, sequences: Sequence[HeadSequence]) -> Output:
        """The newest token has no keys yet, so it is the first node of the branch."""
        backlog = self.whole_backlog(sequences)
        self.scheduler.run(backlog)
        states = [segment.features[-1, -self.head.width :] for segment in backlog if segment.features is not None]
        newest = [TokenTree.chain(self.known(sequence.tokens[-1:])) for sequence in sequences]
        batch = [Segment(each.number, branch=node, outputs=1) for each, node in zip(sequences, newest, strict=True)]
        return self.scheduler.run(with_features(batch, torch.stack(states)))


class AssistantHead(HeadMethod):
    name = "gemma4_assistant"
    title = "Gemma 4's assistant"
    network = Assistant
    drafter = AssistantDrafter
    overrides = ()
    in_speculators = False
    runs_without_features = True  # so that its steps are warmed up too

    def read_own_format(self, config: Settings, tensors: Collection[str] | None, name: str) -> HeadSpec | None:
        text_type = _TEXT_TYPES.get(config.get("model_type", str, ""))
        if not text_type:
            return None
        text = config.section("text_config") if "text_config" in config else config  # a GGUF's has one level
        fixed = {"model_type": text_type, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        spec = HeadSpec(self.name, "transformers", text.updated(fixed), options=config, follows_family=True)
        own = spec.decoder_config()
        spec.layers, spec.width = own.layers, config.size("backbone_hidden_size")
        spec.vocab_size = spec.draft_vocab_size = own.vocab_size
        spec.aux_count, spec.adds_final_norm = len(set(own.windows)), True
        spec.borrows = ("embedding", "projections of keys and values")
        return spec

    def measure(self, spec: HeadSpec, checkpoint: Checkpoint) -> None:
        """Its embedding is only its output head, since it reads tokens through the target's."""
        if "lm_head.weight" in checkpoint:
            checkpoint.skip("embed_tokens.weight")
        else:
            checkpoint.shape("embed_tokens.weight")
            checkpoint.rename(r"^embed_tokens\.", "lm_head.")
        if not _is_clustered(spec):
            checkpoint.skip_matching("masked_emb")

    def fit(self, spec: HeadSpec, target: TargetParts, name: str) -> None:
        own, theirs = spec.decoder_config(), None
        if target.config.get("model_type", str, "") in FAMILIES:
            theirs = parse_config(target.files.config)
        if not (isinstance(own, Gemma4) and isinstance(theirs, Gemma4)):
            raise ConfigError(f"{name} is an assistant for Gemma 4, which {target.name} is not")
        sources = set()
        for index, window in enumerate(own.windows):
            source = theirs.last_own_layer(slides=bool(window))
            if source is None or _keys_of(own, index) != _keys_of(theirs, source):
                problem = f"its layer {index} reads keys of another shape"
                raise ConfigError(f"{name} is for another target than {target.name}: {problem}")
            sources.add(source)
        if own.ropes != theirs.ropes:
            raise ConfigError(f"{name} is for another target than {target.name}: their rope_parameters differ")
        spec.aux_layers = tuple(sorted(sources))
        super().fit(spec, target, name)

    def describe_reads(self, spec: HeadSpec) -> str:
        layers = f"layers {list(spec.aux_layers)}" if spec.aux_layers else "the layers whose keys and values it shares"
        return f"the inputs of {layers}, and the final norm's output"

    def describe_options(self, spec: HeadSpec) -> list[str]:
        return ["clustered output head"] * _is_clustered(spec)


def _keys_of(config: Gemma4, layer: int) -> tuple[int, int]:
    cache = config.cache_of(layer)
    return cache.heads, cache.size
