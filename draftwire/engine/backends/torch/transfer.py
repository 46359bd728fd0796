"""Moving tensors between the host and a device, with as few waits for the device as can be."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    # CUDA has staged pageable memory by the time the call returns. Other devices may read it after it is freed.
    return values.to(device, non_blocking=device.type == "cuda")


def select_rows(values: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """Indexing by a list would wait for the device, as it copies the list there."""
    return values.index_select(0, upload(torch.tensor(rows, dtype=torch.int64), values.device))


def wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """All in one copy, so that the host waits for the device once."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    # The widest types go first, which leaves each tensor's bytes aligned.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
    joined = torch.cat([tensors[index].contiguous().view(-1).view(torch.uint8) for index in order]).cpu()
    pieces = dict(zip(order, joined.split([tensors[index].nbytes for index in order]), strict=True))
    return [pieces[index].view(tensor.dtype).view(tensor.shape) for index, tensor in enumerate(tensors)]


class Downloads(Mapping[int, torch.Tensor]):
    """Tensors that all come to the host together, when the first of them is read."""

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        self._on_device = tensors

    def __getitem__(self, key: int) -> torch.Tensor:
        if key not in self._on_device:
            raise KeyError(key)
        return self._on_host[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._on_device)

    def __len__(self) -> int:
        return len(self._on_device)

    @cached_property
    def _on_host(self) -> dict[int, torch.Tensor]:
        return dict(zip(self._on_device, download(list(self._on_device.values())), strict=True))
