"""Training an MTP layer, which learns the most from little text: it predicts the target's next final state."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import rms_norm

from draft_service.checkpoints.speculators import saved_config
from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.mtp import LAYER, Mtp
from draft_service.training.soap import Soap
from draft_service.training.student import WEIGHT_DECAY, Method, Tensors, random_matrices
from draft_service.training.texts import Batch
from draft_service.training.unrolling import UnrolledMethod, unroll
from draftwire.engine.models.families import parse_config
from draftwire.engine.weights.settings import Settings

_WINDOW = 32  # the state that it reads already sums up the text
_LINEAR_BATCHES = 40
_RIDGE = 0.05
_FIRST_LENGTH = 0.55  # of its outputs, against the target's states: shorter ones give less certain logits
_SPECULATORS_NAMES = {
    "enorm": "token_layernorm",
    "hnorm": "hidden_layernorm",
    "fc": "input_proj",
    "norm": "final_layernorm",
}


class MtpMethod(UnrolledMethod):
    depth = 3
    learning_rate = 3e-3
    shallow_share = 0.8
    batch_rows = 1024
    piece_rows = _WINDOW
    regression = 7.0

    @classmethod
    def for_target(cls, target: TargetParts, name: str, vocabulary: int, longest: int) -> Method:
        shape = parse_config(target.config)
        heads = max(shape.hidden_size // 256, 1)
        layer = {
            "model_type": "mistral",
            "num_hidden_layers": 1,
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.hidden_size,
            "intermediate_size": 64 * -(-3 * shape.hidden_size // 128),
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": 64,
            "hidden_act": "silu",
            "rms_norm_eps": shape.eps,
            "rope_theta": 1000.0,
            "max_position_embeddings": shape.max_positions,
            "tie_word_embeddings": False,
            "layer_types": ["sliding_attention"],
            "sliding_window": _WINDOW,
        }
        spec = HeadSpec("mtp", "speculators", Settings(layer, "the head's config"), layers=1, follows_family=True)
        spec.trained_for, spec.suggested_depth = name, cls.depth
        spec.draft_vocab_size = min(vocabulary, shape.vocab_size)
        target.fit(spec, "the head")
        return cls(target, spec)

    def config(self) -> dict[str, Any]:
        architectures = self.target.config.get("architectures", list, [])
        return saved_config(self.spec, "MTPDraftModel", architectures) | {"num_nextn_predict_layers": 1}

    def saved_name(self, name: str) -> str:
        module = name.removesuffix(".weight").removeprefix(f"{LAYER}.")
        return f"mtp_layers.0.{_SPECULATORS_NAMES.get(module, module)}.weight"

    def initial_tensors(self, generator: torch.Generator) -> Tensors:
        config = self.spec.decoder_config()
        width, inner, attended = config.hidden_size, config.intermediate_size, config.heads * config.head_size
        matrices = {
            "fc": (width, 2 * width),
            **{f"{LAYER}.self_attn.{name}_proj": (attended, width) for name in "qkv"},
            f"{LAYER}.self_attn.o_proj": (width, attended),
            f"{LAYER}.mlp.gate_proj": (inner, width),
            f"{LAYER}.mlp.up_proj": (inner, width),
            f"{LAYER}.mlp.down_proj": (width, inner),
        }
        norms = ("enorm", "hnorm", "norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm")
        tensors = {name: torch.ones(width) for name in norms} | random_matrices(matrices, generator)
        for name in ("self_attn.o_proj", "mlp.down_proj"):  # the layer starts close to passing its input on
            tensors[f"{LAYER}.{name}"] *= 0.3
        return {f"{name}.weight": each for name, each in tensors.items()}

    def head_start(self, batches: Iterator[Batch]) -> Tensors:
        """The best linear map from the two inputs to the next state, by ridge regression."""
        width, eps = self.spec.width, self.spec.decoder_config().eps
        embedding = self.target.embedding(self.spec.vocab_size, width)
        covariance, cross = torch.zeros(2 * width, 2 * width), torch.zeros(2 * width, width)
        rows, squares = 0, 0.0
        for batch in itertools.islice(batches, _LINEAR_BATCHES):
            states, places = batch.states[:, -1].float(), batch.rows_after.nonzero()[:, 0]
            halves = embedding[batch.following[places]].float(), states[places]
            inputs = torch.cat([rms_norm(half, [width], eps=eps) for half in halves], dim=1)
            covariance.addmm_(inputs.T, inputs)
            cross.addmm_(inputs.T, states[places + 1])
            rows, squares = rows + len(places), squares + float(states[places + 1].square().sum())
        if not squares:
            return {}
        scale = (squares / (rows * width)) ** 0.5
        covariance.diagonal().add_(_RIDGE * rows)
        linear = torch.linalg.solve(covariance, cross).T.contiguous()
        return {"fc.weight": linear / scale, "norm.weight": torch.full([width], _FIRST_LENGTH * scale)}

    def optimizer(self, matrices: list[torch.Tensor], dtype: torch.dtype) -> torch.optim.Optimizer:
        return Soap(matrices, WEIGHT_DECAY)

    def states(self, parts: HeadParts, batch: Batch, depth: int) -> Sequence[torch.Tensor]:
        head = Mtp(parts)
        return unroll(parts, head.run, head.project(batch.states[:, -1]), batch, depth)
