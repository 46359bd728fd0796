"""What a sampler is asked, for a whole batch at once, and what it answers.

Every back end's sampler takes the same steps in the same order: bias, penalties, bans, grammar, temperature, min-p,
top-k, top-p, noise. A draw's token depends on its own logits, and on nothing else that is drawn with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from draftwire.logprobs import TokenLogprobs
from draftwire.packed_trees import Bools, Floats, Ints
from draftwire.sampling import SamplingParams

if TYPE_CHECKING:
    import torch

NO_TOKEN = -1  # where the logits are not finite, or every token is ruled out

NEGLIGIBLE = 40.0  # a million tokens this far behind the best weigh under 1e-11 together
DRAFTED_GAP = 12.0  # how far behind its best guess a drafter looks for the others, in units of temperature
SHARPNESS = 1.25  # the target's best token is the drafter's more often than the drafter's softmax says


class Constraint(Protocol):
    def allowed(self) -> Bools: ...

    def commit(self, token: int) -> None: ...


class Edits(NamedTuple):
    """Bias, penalties and bans for some draws of one sequence, and only for the ids that they touch.

    A logit gains its bias, is divided by `repetition` if it is then positive and else multiplied, and loses `penalty`.
    A ban, by `min_tokens` or a bad word, is an infinite penalty.
    An id that the logits lack is passed over, since a drafter's vocabulary may lack the target's padding.
    """

    draws: Sequence[int]
    ids: Ints
    bias: Floats  # [ids]
    repetition: Floats  # [draws, ids]
    penalty: Floats  # [draws, ids]
    allowed_ids: Ints | None = None  # if all the others are banned

    def outside_allowed(self, size: int) -> Bools:
        """For logits of this size, and edits that have `allowed_ids`."""
        assert self.allowed_ids is not None
        outside = np.ones(size, bool)
        outside[self.allowed_ids[self.allowed_ids < size]] = False
        return outside


@dataclass(slots=True)
class Draws:
    """The first three have an entry for each draw, unless there are `counts`."""

    rows: Sequence[int]  # of the logits
    params: Sequence[SamplingParams]
    positions: Sequence[int]  # of the token that is drawn, the prompt counted
    edits: Sequence[Edits] = ()
    allowed: Mapping[int, Bools] = field(default_factory=dict)  # by draw: the [vocabulary] that a grammar leaves
    counts: Sequence[int] = ()  # of the consecutive draws that share each of the `params`

    def params_by_draw(self) -> Sequence[SamplingParams]:
        if not self.counts:
            return self.params
        return [params for params, count in zip(self.params, self.counts, strict=True) for _ in range(count)]


class Picks(NamedTuple):
    tokens: Ints  # [draws]
    logprobs: Mapping[int, TokenLogprobs]  # by draw, where the parameters ask for them


class Guesses(NamedTuple):
    """A drafter's best tokens, the best first. Where it has too few, the rest are NO_TOKEN."""

    tokens: Ints  # [draws, count]
    confidences: Floats  # [draws, count]


class Sampler(Protocol):
    """`logits` are [rows, vocabulary], and stay as they are. Log-probabilities are those of the unedited logits."""

    on_device: bool  # so that one call for every node of a tree is cheaper than one for each that is reached

    def sample(self, logits: "torch.Tensor", draws: Draws) -> Picks:
        """Also for other threads than the one that runs passes, which then do not wait for a running pass."""

    def guess(self, logits: "torch.Tensor", draws: Draws, count: int) -> Guesses:
        """With the target's own noise."""

    def score(self, logits: "torch.Tensor", tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
        """The log-probability of one given token for each row."""
