"""What must be true of a tensor's memory before a kernel is given its address."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride import _torch

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_addressable(tensor: Tensor) -> bool:
    """Whether `tensor` is nothing but numbers in memory that a fused back end can reach."""
    return (
        type(tensor) in _PLAIN_TYPES and (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided
    )


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """Strides and sizes. Those of a dimension of size 1 mean nothing."""
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in sorted(_steps(tensor)):
        if stride != filled:
            return False
        filled *= size
    return True


def is_expanded(tensor: Tensor) -> bool:
    """Whether several elements are one place in memory."""
    return not tensor.is_contiguous() and any(stride == 0 for stride, _ in _steps(tensor))


def same_order(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape lay their elements out alike."""
    return tensor.stride() == other.stride() or tensor.numel() == 0 or _steps(tensor) == _steps(other)


def span(tensor: Tensor) -> int:
    """The number of bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum(stride * (size - 1) for stride, size in _steps(tensor))) * tensor.itemsize


def has_storage(tensor: Tensor) -> bool:
    """False if the storage has been resized to less than the tensor needs, as sharding libraries do."""
    needed = tensor.storage_offset() * tensor.itemsize + span(tensor)
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() >= needed


class Layouts:
    """Tells whether other tensors differ from these in nothing but address and values."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layouts = list(map(_layout, tensors))
        self._arm(tensors)

    def match(self, tensors: Sequence[Any]) -> bool:
        if self._guard is not None and len(tensors) == len(self._layouts) and self._guard(*tensors):
            return True
        # The quick guard also objects to what does not matter here, such as a change of autocast mode.
        if list(map(_layout, tensors)) != self._layouts:
            return False
        self._arm(tensors)
        return True

    def _arm(self, tensors: Sequence[Tensor]) -> None:
        self._guard = _torch.layout_guard(tensors) if tensors and all(map(is_addressable, tensors)) else None


def _layout(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return None
    strides = (tensor.stride(), tensor.is_neg()) if is_addressable(tensor) else None
    return type(tensor), tensor.dtype, tensor.device, tensor.layout, tensor.shape, strides


class Footprint:
    """The stretches of memory under a step's tensors, followed as their addresses change.

    Attributes:
        addresses: For each slot; 0 if not addressable. The array is replaced, never changed.
        spans: For each slot, its length in bytes.
        null: For each slot, the address that it has if its storage has been freed.
        written: The slots that a step writes to, but for empty ones.
    """

    def __init__(self, tensors: Sequence[Tensor], written: Sequence[bool]) -> None:
        self._addressable = [is_addressable(tensor) for tensor in tensors]
        self._all_addressable = all(self._addressable)
        pairs = list(zip(tensors, self._addressable, strict=True))
        self.spans = np.array([span(tensor) if known else 0 for tensor, known in pairs], dtype=np.int64)
        offsets = [tensor.storage_offset() * tensor.itemsize if known else 0 for tensor, known in pairs]
        self.null = np.where(self.spans > 0, np.array(offsets, dtype=np.int64), -1)
        is_written = np.array(written, dtype=bool)
        self.written = np.flatnonzero(is_written & (self.spans > 0))
        self._read = np.flatnonzero(~is_written & (self.spans > 0))
        self._read_spans = self.spans[self._read]
        self._written_addresses = b""
        self.addresses = self._addresses_of(tensors)
        self.overlapping = self._find_overlapping()

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """Take the current addresses. False if a tensor has lost its storage or the overlaps have changed."""
        addresses = self._addresses_of(tensors)
        # Bytes, because NumPy's own comparisons take tens of microseconds when their code is out of cache.
        if addresses.tobytes() == self.addresses.tobytes():
            return True
        previous, self.addresses = self.addresses, addresses
        if np.count_nonzero(addresses == self.null) or self._find_overlapping() != self.overlapping:
            self.addresses = previous
            return False
        return True

    def _addresses_of(self, tensors: Sequence[Tensor]) -> np.ndarray:
        if self._all_addressable:
            return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
        pairs = zip(tensors, self._addressable, strict=True)
        return np.array([tensor.data_ptr() if known else 0 for tensor, known in pairs], dtype=np.int64)

    def _find_overlapping(self) -> set[int]:
        """The slots that share memory with another, where at least one of the two is written."""
        if not len(self.written):
            return set()
        written_addresses = self.addresses[self.written]
        if written_addresses.tobytes() != self._written_addresses:
            self._sort_written(written_addresses)
        starts = self.addresses[self._read]
        ends = starts + self._read_spans
        (hits,) = (self._reach[self._starts.searchsorted(ends)] > starts).nonzero()
        overlapping = set(self._overlapping_written)
        for hit in hits:
            overlapping.add(int(self._read[hit]))
            overlapping.update(self._order[(self._starts < ends[hit]) & (self._ends > starts[hit])].tolist())
        return overlapping

    def _sort_written(self, addresses: np.ndarray) -> None:
        self._written_addresses = addresses.tobytes()
        self._order = self.written[np.argsort(addresses)]
        self._starts = self.addresses[self._order]
        self._ends = self._starts + self.spans[self._order]
        # How far the first so many stretches reach.
        self._reach = np.maximum.accumulate(np.append(0, self._ends))
        later, earlier = self._starts[1:] < self._reach[1:-1], self._starts[1:] < self._ends[:-1]
        self._overlapping_written = self._order[1:][later].tolist() + self._order[:-1][earlier].tolist()
