"""One-sided Shampoo. Like Muon it evens out a step's directions, but at the cost of about one product, in float32."""

from collections.abc import Iterable
from typing import Any

import torch

_MOMENTUM = 0.9
_MEMORY = 0.9  # of the gradients' second moments, at each look
_LOOK_EVERY = 3  # steps
_INVERT_EVERY = 24  # steps; sooner at the start, when the moments change fast
_DAMPING = 1e-3  # of the mean eigenvalue
_STEP_RMS = 0.2  # AdamW's usual one, so that the same learning rate suits both


class Shampoo(torch.optim.Optimizer):
    """For matrices. Each is whitened along its shorter side."""

    def __init__(self, matrices: Iterable[torch.Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._steps = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._steps += 1
        (group,) = self.param_groups
        for matrix in group["params"]:
            is_wide = matrix.shape[0] < matrix.shape[1]
            direction = self._direction(self.state[matrix], matrix.grad.T if is_wide else matrix.grad)
            length = direction.norm().clamp(min=1e-30) / (_STEP_RMS * matrix.numel() ** 0.5)
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.addcdiv_(direction.T if is_wide else direction, length, value=-group["lr"])

    def _direction(self, state: dict[str, torch.Tensor], gradient: torch.Tensor) -> torch.Tensor:
        """From a [longer, shorter] gradient."""
        if not state:
            state["momentum"] = torch.zeros_like(gradient)
            state["moments"] = gradient.new_zeros(gradient.shape[1], gradient.shape[1])
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        is_due = self._steps in (1, 3, 6, 12) or self._steps % _INVERT_EVERY == 0
        if is_due or self._steps % _LOOK_EVERY == 0:
            state["moments"].addmm_(gradient.T, gradient, beta=_MEMORY)
        if is_due:
            state["whitening"] = _inverse_root(state["moments"])
        return state["momentum"].lerp(gradient, 1 - _MOMENTUM) @ state["whitening"]  # Nesterov's


def _inverse_root(moments: torch.Tensor) -> torch.Tensor:
    """Up to a scale. On the host, because not every device can find eigenvectors."""
    values, vectors = torch.linalg.eigh((moments / moments.diagonal().mean().clamp(min=1e-30)).cpu())
    root: torch.Tensor = vectors * (values.clamp(min=0) + _DAMPING).rsqrt() @ vectors.T
    return root.to(moments.device)
