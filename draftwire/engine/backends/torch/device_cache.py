"""The paged cache as one tensor, for the torch and the Triton back ends."""

import torch

from draftwire.engine.models.layers.cache.plan import CachePlan


class DeviceCache:
    def __init__(self, plan: CachePlan, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.plan = plan
        width = plan.pages.width // dtype.itemsize
        self.items = torch.empty(plan.pages.planes, slots, width, dtype=dtype, device=device)
        self.entries: dict[str, torch.Tensor] = {}  # views of [vectors, slots, size]
        for name, place in plan.pages.places.items():
            entry, first = plan.spec.paged[name], place.offset // dtype.itemsize
            self.entries[name] = self.items[place.plane : place.plane + entry.vectors, :, first : first + entry.size]
