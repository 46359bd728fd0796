"""One-sided SOAP: Adam, along the principal axes of a matrix's inputs.

A few directions carry most of a hidden state's variance. Plain Adam must keep its steps small for their sake, and so
learns the others slowly. Muon mends that too, but in float32 its iteration takes longer than the batch does.
"""

from collections.abc import Iterable
from typing import Any

import torch

_BETAS = 0.9, 0.95
_BLOCK = 1024  # inputs that are rotated together, which bounds the cost for each weight
_LOOK_EVERY = 4  # steps between additions to the gradients' moments
_MEMORY = 0.9  # of those moments, at each
_TURN_AT = (1, 8, 24)  # the steps that find new axes, beside every
_TURN_EVERY = 64


class Soap(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[torch.Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._steps = 0
        self._blocks: dict[tuple[int, int], _Block] = {}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._steps += 1
        (group,) = self.param_groups
        rate = group["lr"] * (1 - _BETAS[1] ** self._steps) ** 0.5 / (1 - _BETAS[0] ** self._steps)
        turning = self._steps in _TURN_AT or self._steps % _TURN_EVERY == 0
        for index, matrix in enumerate(group["params"]):
            count = -(-matrix.shape[1] // _BLOCK)
            for part, (weights, gradient) in enumerate(
                zip(matrix.chunk(count, 1), matrix.grad.chunk(count, 1), strict=True)
            ):
                if (index, part) not in self._blocks:
                    self._blocks[index, part] = _Block(gradient)
                block = self._blocks[index, part]
                if turning or self._steps % _LOOK_EVERY == 0:
                    block.moments.addmm_(gradient.T, gradient, beta=_MEMORY)
                if turning:
                    block.turn()
                kept = 1 - group["lr"] * group["weight_decay"]
                weights.addmm_(block.direction(gradient), block.axes.T, beta=kept, alpha=-rate)


class _Block:
    """Adam's two averages are kept along the axes."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self.axes = torch.eye(gradient.shape[1], device=gradient.device)
        self.moments = torch.zeros_like(self.axes)
        self._mean, self._square = gradient.new_zeros(2, *gradient.shape)

    def turn(self) -> None:
        """On the host, because not every device can find eigenvectors."""
        scaled = self.moments / self.moments.diagonal().mean().clamp(min=1e-30)
        axes = torch.linalg.eigh(scaled.cpu()).eigenvectors.to(scaled.device)
        change = self.axes.T @ axes
        self.axes, self._mean, self._square = axes, self._mean @ change, self._square @ change.square()

    def direction(self, gradient: torch.Tensor) -> torch.Tensor:
        along = gradient @ self.axes
        self._mean.lerp_(along, 1 - _BETAS[0])
        self._square.lerp_(along.square_(), 1 - _BETAS[1])
        return torch.sqrt(self._square, out=along).add_(1e-12).reciprocal_().mul_(self._mean)
