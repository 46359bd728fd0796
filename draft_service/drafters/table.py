"""The kinds of draft head. A checkpoint is of the first that claims it, so the more particular ones come first."""

from draft_service.drafters import dflash, eagle, eagle3, medusa, peagle
from draft_service.drafters.base.method import HeadMethod

_METHODS = (
    medusa.MedusaHeads(),
    dflash.DFlashHead(),
    peagle.ParallelEagleHead(),
    eagle3.Eagle3Head(),
    eagle.EagleHead(),
)

METHODS: dict[str, HeadMethod] = {method.name: method for method in _METHODS}
