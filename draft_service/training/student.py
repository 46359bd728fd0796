"""A head in training: its tensors by their names in the checkpoint, run by the code that will serve them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.training.texts import Batch
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_ops import TorchMatrix
from draftwire.engine.models.layers.ops import Activation
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.quantized import Stack, dense
from draftwire.hidden_states import FINAL_NORM

Tensors = dict[str, torch.Tensor]

OUTPUT = "lm_head.weight"
WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class Method:
    """A kind of head, shaped for one target."""

    depth: ClassVar[int]  # how many tokens ahead it learns to guess
    learning_rate: ClassVar[float]
    shallow_share: ClassVar[float] = 0.0  # of the training, in which it learns only the first guess
    batch_rows: ClassVar[int] = 2048
    piece_rows: ClassVar[int] = 0  # if it needs no more of a text together, a batch mixes pieces of many
    regression: ClassVar[float] = 0.0  # how much its outputs are also drawn to the target's own states

    target: TargetParts
    spec: HeadSpec

    @classmethod
    def for_target(cls, target: TargetParts, name: str, vocabulary: int, longest: int) -> "Method":
        """`name` is how the checkpoint names its target, and `longest` the most tokens in a text."""
        raise NotImplementedError

    @property
    def taps(self) -> tuple[int, ...]:
        """What the head reads, and last what the target's logits come from."""
        return (*(tap for tap in self.spec.indices.taps if tap != FINAL_NORM), FINAL_NORM)

    def config(self) -> dict[str, Any]:
        raise NotImplementedError

    def fixed_tensors(self, ids: torch.Tensor) -> Tensors:
        """Those that are not trained, for a head whose vocabulary is these ascending ids of the target's."""
        return {OUTPUT: self.target.head(self.spec.vocab_size, self.spec.width)[ids]}

    def initial_tensors(self, generator: torch.Generator) -> Tensors:
        raise NotImplementedError

    def head_start(self, batches: Iterator[Batch]) -> Tensors:
        """Better values for some of the initial tensors, where those can be computed outright."""
        return {}

    def optimizer(self, matrices: list[torch.Tensor], dtype: torch.dtype) -> torch.optim.Optimizer:
        # Muon learns more from each token, but it computes in bfloat16 whatever the device.
        if dtype == torch.bfloat16:
            return torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        return torch.optim.AdamW(matrices, betas=(0.9, 0.95), weight_decay=WEIGHT_DECAY)

    def saved_name(self, name: str) -> str:
        """Of a trained tensor."""
        return name

    def states(self, parts: HeadParts, batch: Batch, depth: int) -> Sequence[torch.Tensor]:
        """For each of the first `depth` guesses, [rows, width]: what the output matrix turns into logits."""
        raise NotImplementedError


class Student:
    def __init__(self, method: Method, ids: torch.Tensor, trained: Tensors, device: torch.device) -> None:
        self.method = method
        self.device = device
        self.dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
        self.ids = ids.to(device)
        self.trained = {
            name: each.to(device, torch.float32, copy=True).requires_grad_() for name, each in trained.items()
        }
        self._fixed = {
            name: each.to(device, self.dtype) if each.is_floating_point() else each
            for name, each in method.fixed_tensors(ids).items()
        }
        self.output = self._fixed[OUTPUT]  # [vocabulary, width]: the target's own rows

    def states(self, batch: Batch, depth: int) -> Sequence[torch.Tensor]:
        # Loading stacks and converts the weights, and gradients flow back through that, so every step loads anew.
        weights, backend = _Weights(self._fixed | self.trained), _Backend(self.dtype, str(self.device))
        return self.method.states(HeadParts(self.method.spec, weights, self.method.target, backend), batch, depth)

    def checkpoint(self) -> Tensors:
        """In the target's type."""
        fixed = self.method.fixed_tensors(self.ids.cpu())
        return fixed | {
            self.method.saved_name(name): each.to(fixed[OUTPUT].dtype) for name, each in self.trained.items()
        }


def random_matrices(shapes: Mapping[str, tuple[int, int]], generator: torch.Generator) -> Tensors:
    return {name: torch.randn(shape, generator=generator) / (4 * shape[1]) ** 0.5 for name, shape in shapes.items()}


def has_fast_bfloat16(device: torch.device) -> bool:
    """Elsewhere it is emulated, and many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _Weights(Checkpoint):
    """A checkpoint that is in memory, and hands out its tensors themselves."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.name = "the head in training"
        self.shapes = {name: tuple(each.shape) for name, each in tensors.items()}
        self._in_memory = tensors

    def take(self, name: str, *shape: int, floating: bool = True, part: tuple[slice, ...] = ()) -> torch.Tensor:
        return self._in_memory[name]

    def take_matrix(self, name: str, outputs: int, inputs: int) -> torch.Tensor:
        return self._in_memory[name]


class _Backend(TorchBackend):
    """It does not copy a weight that is already in place, such as the embedding."""

    def matrix(
        self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False
    ) -> TorchMatrix:
        return TorchMatrix(dense(weight).to(self.dtype), None if bias is None else bias.to(self.dtype), gated)
