"""The kinds of draft head. A checkpoint is of the first that claims it, so the more particular ones come first."""

from draft_service.drafters import dflash, dflash2, domino, dspark, eagle, eagle3, gemma4_assistant, medusa, mtp, peagle
from draft_service.drafters.base.method import HeadMethod

_METHODS = (
    medusa.MedusaHeads(),
    dspark.DSparkHead(),
    domino.DominoHead(),
    dflash2.DFlash2Head(),
    dflash.DFlashHead(),
    peagle.ParallelEagleHead(),
    eagle3.Eagle3Head(),
    eagle.EagleHead(),
    mtp.MtpHead(),
    gemma4_assistant.AssistantHead(),
)

METHODS: dict[str, HeadMethod] = {method.name: method for method in _METHODS}
