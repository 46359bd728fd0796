"""Notices a drafter that is nearly always wrong. Output stays correct, so nothing else would show the mistake."""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

_HOPELESS = 32  # rounds for each right guess, over all of them: a weak head has long bad spells

_MODEL_CAUSES = "it is a poor match for the target, or the prompts lack the chat template"
_HEAD_CAUSES = (
    "the head was trained for another target (or the target's weights were rotated for quantization), its aux layers "
    "are off by one (--aux-layers), its RoPE base or a norm flag is wrong (--rope-theta, --norm-before-residual, "
    "--norm-output), or the prompts lack the chat template"
)


class AgreementWatch:
    def __init__(self, name: str, is_head: bool) -> None:
        self._name = name
        self._causes = _HEAD_CAUSES if is_head else _MODEL_CAUSES
        self._rounds = self._right = 0
        self._warned = False

    def observe(self, right: Sequence[bool]) -> None:
        """Whether each of some first guesses was."""
        self._rounds += len(right)
        self._right += sum(right)
        if self._rounds >= _HOPELESS * max(self._right, 1) and not self._warned:
            self._warned = True
            message = "first-position acceptance of %s is near zero (%d of %d). Likely causes: %s"
            log.warning(message, self._name, self._right, self._rounds, self._causes)
