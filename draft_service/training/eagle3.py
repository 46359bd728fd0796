"""Training EAGLE-3: one layer of the target's shape, unrolled so that it also learns from its own outputs."""

from collections.abc import Sequence
from typing import Any

import torch

from draft_service.checkpoints.speculators import eagle3_config
from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.eagle3 import Eagle3
from draft_service.training.student import Method, Tensors, random_matrices
from draft_service.training.texts import Batch
from draft_service.training.unrolling import UnrolledMethod, unroll
from draftwire.engine.models.families import parse_config
from draftwire.engine.weights.settings import Settings


class Eagle3Method(UnrolledMethod):
    depth = 3
    learning_rate = 3e-3
    shallow_share = 0.6  # such steps cost a third as much, and unrolling teaches little until the first guess is good

    @classmethod
    def for_target(cls, target: TargetParts, name: str, vocabulary: int, longest: int) -> Method:
        shape = parse_config(target.config)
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
        tensors |= random_matrices(matrices, generator)
        # The layer starts close to passing its input on, and the logits close to undecided.
        for name in ("layers.0.self_attn.o_proj", "layers.0.mlp.down_proj", "norm"):
            tensors[name] *= 0.3
        return {f"{name}.weight": each for name, each in tensors.items()}

    def states(self, parts: HeadParts, batch: Batch, depth: int) -> Sequence[torch.Tensor]:
        head = Eagle3(parts)
        return unroll(parts, head.run, head.project(batch.states[:, :-1].flatten(1)), batch, depth)
