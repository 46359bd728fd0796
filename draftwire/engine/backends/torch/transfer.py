"""Moving tensors between the host and a device, with as few waits for the device as can be."""

from collections.abc import Sequence

import torch


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    # CUDA has staged pageable memory by the time the call returns. Other devices may read it after it is freed.
    return values.to(device, non_blocking=device.type == "cuda")


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """All in one copy, which is the only time in a pass that the host waits for the device."""
    if not tensors:
        return []
    # The widest types go first, which leaves each tensor's bytes aligned.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
    joined = torch.cat([tensors[index].contiguous().view(-1).view(torch.uint8) for index in order]).cpu()
    pieces = dict(zip(order, joined.split([tensors[index].nbytes for index in order]), strict=True))
    return [pieces[index].view(tensor.dtype).view(tensor.shape) for index, tensor in enumerate(tensors)]
