"""One step of making a head's distributions match its target's."""

import torch

from draft_service.training.student import Student
from draft_service.training.texts import Batch
from draftwire.errors import DraftwireError

_DEPTH_WEIGHT = 0.7  # a deeper guess counts only when those before it were right
_LOGIT_ROWS = 256  # logits exist for this many rows at a time
_HUBER = 0.67  # of the states' root mean square: a greater error pulls no harder


class Distillation:
    def __init__(self, student: Student) -> None:
        self._student = student
        tensors = list(student.trained.values())
        matrices, vectors = ([each for each in tensors if each.dim() == dim] for dim in (2, 1))
        self._optimizers = [
            student.method.optimizer(matrices, student.dtype),
            torch.optim.AdamW(vectors, betas=(0.9, 0.95), weight_decay=0),
        ]
        # With this factor an error is measured in logits, whatever the scale of a target's states.
        self._regression = student.method.regression * float(student.output.float().square().mean())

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
        """Of the cross-entropy against the target, and of any regression, by the [depth, rows, width] states.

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
        if self._regression:
            limit = _HUBER * ahead.square().mean().sqrt()
            for depth in range(depths):
                errors = states[depth] - ahead.roll(-depth, 0)[:rows]
                gradients[depth].add_(errors.clamp(-limit, limit), alpha=self._regression)
        return [
            each * (batch.rows_after > depth)[:, None] * (_DEPTH_WEIGHT**depth / rows)
            for depth, each in enumerate(gradients)
        ]
