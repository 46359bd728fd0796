"""Notices a drafter that is nearly always wrong. Output stays correct, so nothing else would show the mistake."""

import logging

log = logging.getLogger(__name__)

_WINDOW = 32
_HOPELESS = 1  # right at most this often in a window; a drafter that is right 30% of the time does so once in 6,000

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

    def observe(self, right: bool) -> None:
        self._rounds += 1
        self._right += right
        if self._rounds < _WINDOW:
            return
        if self._right <= _HOPELESS and not self._warned:
            self._warned = True
            message = "first-position acceptance of %s is near zero (%d of the last %d). Likely causes: %s"
            log.warning(message, self._name, self._right, self._rounds, self._causes)
        self._rounds = self._right = 0
