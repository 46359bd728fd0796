"""One step of making a head's distributions match its target's."""

import torch

from draft_service.training.student import Student
from draft_service.training.texts import Batch
from draftwire.errors import DraftwireError

_DEPTH_WEIGHT = 0.7  # a deeper guess counts only when those before it were right
_LOGIT_ROWS = 256  # logits exist for this many rows at a time
_WEIGHT_DECAY = 0.1


class Distillation:
    def __init__(self, student: Student) -> None:
        self._student = student
        tensors = list(student.trained.values())
        matrices, vectors = ([each for each in tensors if each.dim() == dim] for dim in (2, 1))
        # Muon learns more from each token, but it computes in bfloat16 whatever the device.
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
            if student.dtype == torch.bfloat16
            else torch.optim.AdamW(matrices, betas=(0.9, 0.95), weight_decay=_WEIGHT_DECAY),
            torch.optim.AdamW(vectors, betas=(0.9, 0.95), weight_decay=0),
        ]

    def step(self, batch: Batch, depth: int, learning_rate: float) -> None:
        states = self._student.states(batch, depth)
        torch.autograd.backward(list(states), self._gradients(batch, torch.stack(list(states)).detach()))
        if not torch.nn.utils.clip_grad_norm_(self._student.trained.values(), 1.0).isfinite():
            raise DraftwireError("training diverged: the gradients are not finite")
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()

    def _gradients(self, batch: Batch, states: torch.Tensor) -> list[torch.Tensor]:
        """Of the cross-entropy against the target, by the [depth, rows, width] states.

        By the logits, that gradient is the difference of the two distributions. Using this here, instead of autograd,
        means that a batch's logits are never all in memory.
        """
        output, (depths, rows, _) = self._student.output, states.shape
        # Past the end of a text these are another's, and weigh nothing.
        ahead = batch.states[:, -1].to(output.dtype).repeat(2, 1)[1:]
        gradients = torch.empty_like(states)
        for first in range(0, rows, _LOGIT_ROWS):
            count = min(_LOGIT_ROWS, rows - first)
            wanted = (ahead[first : first + count + depths] @ output.T).softmax(1)
            for depth in range(depths):
                own = (states[depth, first : first + count] @ output.T).softmax(1)
                gradients[depth, first : first + count] = own.sub_(wanted[depth : depth + count]) @ output
        return [
            each * (batch.rows_after > depth)[:, None] * (_DEPTH_WEIGHT**depth / rows)
            for depth, each in enumerate(gradients)
        ]
