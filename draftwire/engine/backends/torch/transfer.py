"""Moving tensors between the host and a device, with as few waits for the device as can be."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_ALIGNMENT = 16  # bytes; Triton compiles another kernel for a tensor that lacks it
_TYPES = {np.dtype(name): getattr(torch, name) for name in ("int64", "float32", "bool")}


class Uploaded(list[int]):
    """Numbers that went up with their pass's other inputs, and are on the device until the next pass."""

    def __init__(self, numbers: Sequence[int], on_device: torch.Tensor) -> None:
        super().__init__(numbers)
        self.on_device = on_device


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    # CUDA has staged pageable memory by the time the call returns. Other devices may read it after it is freed.
    return values.to(device, non_blocking=device.type == "cuda")


def upload_ids(ids: Sequence[int], device: torch.device) -> torch.Tensor:
    if isinstance(ids, Uploaded):
        return ids.on_device
    return upload(torch.tensor(ids, dtype=torch.int64), device)


def upload_all(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[torch.Tensor]:
    """In one copy."""
    joined = bytearray()
    for array in arrays:
        joined += array.tobytes() + bytes(-array.nbytes % _ALIGNMENT)
    buffer = upload(torch.frombuffer(joined, dtype=torch.uint8), device)
    return carve(buffer, [(_TYPES[array.dtype], array.shape) for array in arrays])


def aligned(dtype: torch.dtype, shape: Sequence[int]) -> int:
    """The bytes that a tensor takes in a buffer of several."""
    size = prod(shape) * dtype.itemsize
    return size + -size % _ALIGNMENT


def carve(buffer: torch.Tensor, parts: Collection[tuple[torch.dtype, Sequence[int]]]) -> list[torch.Tensor]:
    """Tensors of these types and shapes, one after another in a buffer of bytes."""
    tensors, start = [], 0
    typed = {dtype: buffer.view(dtype) for dtype in {dtype for dtype, _ in parts}}
    for dtype, shape in parts:
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        tensors.append(typed[dtype].as_strided(shape, strides, start // dtype.itemsize))
        start += aligned(dtype, shape)
    return tensors


def select_rows(values: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """Indexing by a list would wait for the device, as it copies the list there."""
    return values.index_select(0, upload_ids(rows, values.device))


def wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """All in one copy, so that the host waits for the device once."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined, split = _joined(tensors)
    return split(joined.cpu())


def start_download(tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Gives a function that waits for these tensors, and for nothing that is launched after them."""
    if not tensors[0].is_cuda:
        return lambda: download(tensors)
    joined, split = _joined(tensors)
    on_host = joined.to("cpu", non_blocking=True)  # which torch pins
    arrival = torch.cuda.current_stream(joined.device).record_event()

    def finish() -> list[torch.Tensor]:
        arrival.synchronize()
        return split(on_host)

    return finish


def _joined(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Callable[[torch.Tensor], list[torch.Tensor]]]:
    """One tensor that holds them all, and the way to take a copy of it apart."""
    if len(tensors) == 1:
        return tensors[0], lambda copy: [copy]
    # The widest types go first, which leaves each tensor's bytes aligned.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())

    def split(copy: torch.Tensor) -> list[torch.Tensor]:
        pieces = dict(zip(order, copy.split([tensors[index].nbytes for index in order]), strict=True))
        return [pieces[index].view(tensor.dtype).view(tensor.shape) for index, tensor in enumerate(tensors)]

    return torch.cat([tensors[index].contiguous().view(-1).view(torch.uint8) for index in order]), split


class Downloads(Mapping[int, torch.Tensor]):
    """Parts of one [rows, columns, width] tensor, which comes to the host whole when the first of them is read."""

    def __init__(self, whole: torch.Tensor, parts: Mapping[int, tuple[slice, list[int]]]) -> None:
        """Each part is some rows, and some columns."""
        self._whole = whole
        self._parts = parts

    def __getitem__(self, key: int) -> torch.Tensor:
        rows, columns = self._parts[key]
        return self._on_host[rows, columns]

    def select(self, chosen: Mapping[int, Sequence[int]]) -> torch.Tensor:
        """Some rows, counted from the end, of parts that have the same columns. They are still on the device."""
        selected = select_rows(self._whole, [self._parts[key][0].stop + row for key in chosen for row in chosen[key]])
        columns = self._parts[next(iter(chosen))][1]
        return torch.stack([selected[:, column] for column in columns], 1)

    def __contains__(self, key: object) -> bool:
        return key in self._parts

    def __iter__(self) -> Iterator[int]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    @cached_property
    def _on_host(self) -> torch.Tensor:
        return self._whole.cpu()
