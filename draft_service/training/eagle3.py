"""Training EAGLE-3: one layer of the target's shape, unrolled so that it also learns from its own outputs."""

from collections.abc import Sequence
from typing import Any

import torch

from draft_service.checkpoints.borrowing import TargetParts
from draft_service.checkpoints.spec import HeadSpec
from draft_service.checkpoints.speculators import eagle3_config
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.eagle3 import Eagle3
from draft_service.training.student import Method, Tensors
from draft_service.training.texts import Batch
from draftwire.engine.backends.torch.torch_cache import masked_attention
from draftwire.engine.backends.torch.torch_ops import TorchOps
from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.models.layers.ops import Attention
from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.weights.settings import Settings


class Eagle3Method(Method):
    depth = 3
    learning_rate = 3e-3
    shallow_share = 0.6  # such steps cost a third as much, and unrolling teaches little until the first guess is good

    @classmethod
    def for_target(cls, target: TargetParts, name: str, vocabulary: int, longest: int) -> Method:
        shape = DecoderConfig.parse(target.config)
        layer = {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_size,
            "hidden_act": "silu",
            "rms_norm_eps": shape.eps,
            "rope_theta": 10000.0,
            "max_position_embeddings": shape.max_positions,
            "tie_word_embeddings": False,
            # With a window, a long prompt shows the head no distance that it did not meet in training.
            "layer_types": ["sliding_attention"],
            "sliding_window": longest // 2,
        }
        spec = HeadSpec("eagle3", "speculators", Settings(layer, "the head's config"), layers=1, aux_count=3)
        spec.trained_for, spec.suggested_depth = name, cls.depth
        spec.draft_vocab_size = min(vocabulary, shape.vocab_size)
        # The layers' states differ in scale by orders of magnitude, so each has a norm of its own.
        spec.fc_norm = spec.norm_before_residual = spec.norm_output = True
        target.fit(spec, "the head")
        return cls(target, spec)

    def config(self) -> dict[str, Any]:
        return eagle3_config(self.spec, self.target.config.get("architectures", list, []))

    def fixed_tensors(self, ids: torch.Tensor) -> Tensors:
        spec = self.spec
        tensors = super().fixed_tensors(ids) | {
            "embed_tokens.weight": self.target.embedding(spec.vocab_size, spec.width)
        }
        if len(ids) < spec.vocab_size:
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.zeros(spec.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
        return tensors

    def initial_tensors(self, generator: torch.Generator) -> Tensors:
        config = self.spec.decoder_config()
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        matrices = {
            "fc": (width, self.spec.aux_count * width),
            "layers.0.self_attn.q_proj": (queries, 2 * width),
            "layers.0.self_attn.k_proj": (keys, 2 * width),
            "layers.0.self_attn.v_proj": (keys, 2 * width),
            "layers.0.self_attn.o_proj": (width, queries),
            "layers.0.mlp.gate_proj": (inner, width),
            "layers.0.mlp.up_proj": (inner, width),
            "layers.0.mlp.down_proj": (width, inner),
        }
        norms = ["norm", *(f"fc_norm.{index}" for index in range(self.spec.aux_count))]
        norms += [f"layers.0.{name}" for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")]
        tensors = {name: torch.ones(width) for name in norms}
        tensors |= {
            name: torch.randn(shape, generator=generator) / (4 * shape[1]) ** 0.5 for name, shape in matrices.items()
        }
        # The layer starts close to passing its input on, and the logits close to undecided.
        for name in ("layers.0.self_attn.o_proj", "layers.0.mlp.down_proj", "norm"):
            tensors[name] *= 0.3
        return {f"{name}.weight": each for name, each in tensors.items()}

    def states(self, parts: HeadParts, batch: Batch, depth: int) -> Sequence[torch.Tensor]:
        head, embed = Eagle3(parts), parts.embedding()
        chains = _Chains(batch.lengths, head.cache_shape.rope, batch.states.device)
        outputs = [head.project(batch.states[:, :-1].flatten(1))]
        for step in range(depth):
            chains.advance()
            outputs += head.run(TorchOps(chains), embed(batch.following.roll(-step).tolist()), outputs[-1])
        return outputs[1:]


class _Chains:
    """Attention when every row starts a chain: a step sees the text up to that row, and the chain's own steps."""

    rotations: torch.Tensor

    def __init__(self, lengths: list[int], rope: Rope, device: torch.device) -> None:
        self._lengths = lengths
        self._rope = rope
        self._device = device
        self._keys: list[Sequence[torch.Tensor]] = []  # by step, then by text
        self._values: list[Sequence[torch.Tensor]] = []

    def advance(self) -> None:
        positions = [len(self._keys) + row for length in self._lengths for row in range(length)]
        self.rotations = torch.from_numpy(self._rope.rotations(positions)).to(self._device)

    def store(self, attention: Attention, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._keys.append(keys.split(self._lengths))
        self._values.append(values.split(self._lengths))

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        depth, results = len(self._keys) - 1, []
        for text, own in enumerate(queries.split(self._lengths)):
            rows = torch.arange(len(own), device=self._device)
            behind = rows[:, None] - rows
            mask = torch.cat([(behind >= 0) & (behind + depth < attention.window), *[behind == 0] * depth], 1)
            keys, values = (torch.cat([step[text] for step in steps]) for steps in (self._keys, self._values))
            results.append(masked_attention(own, keys, values, mask))
        return torch.cat(results)
