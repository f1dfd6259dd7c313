"""What a kernel must know about a tensor's memory before it takes its address, and helpers for device memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.rule.maths import scalar_dtype

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_addressable(tensor: Tensor) -> bool:
    """Whether `tensor` is nothing but numbers in memory that a fused back end can reach."""
    return (
        type(tensor) in _PLAIN_TYPES and (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided
    )


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Each dimension's stride and size. Dimensions of size 1 are left out, since their strides mean nothing."""
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in sorted(_axes(tensor)):
        if stride != filled:
            return False
        filled *= size
    return True


def is_expanded(tensor: Tensor) -> bool:
    """Whether several elements share one address."""
    return not tensor.is_contiguous() and any(stride == 0 for stride, _ in _axes(tensor))


def same_order(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape lay their elements out alike."""
    return tensor.stride() == other.stride() or tensor.numel() == 0 or _axes(tensor) == _axes(other)


def span(tensor: Tensor) -> int:
    """The number of bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum(stride * (size - 1) for stride, size in _axes(tensor))) * tensor.itemsize


def has_storage(tensor: Tensor) -> bool:
    """False if the storage has been resized to less than the tensor needs, as sharding libraries do."""
    needed = tensor.storage_offset() * tensor.itemsize + span(tensor)
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() >= needed


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `values` on `device`, made without waiting for it."""
    host = torch.from_numpy(values.copy())
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device, scalar_dtype(device) if host.is_floating_point() else host.dtype)


def current_stream(device: torch.device) -> Any:
    """The stream on which work for `device` is queued now, or None if it has no streams."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    """Whether work sent to `device` is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def waiting_allowed(device: torch.device) -> Iterator[None]:
    """For a check that runs once. A user may have told torch to raise whenever the host waits for a GPU."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def use_on_current_stream(tensors: Iterable[Tensor]) -> None:
    """Keep the allocator from reusing these tensors' memory until the current stream has finished with it.

    By itself the allocator waits only for the stream on which a tensor was made.
    """
    for tensor in tensors:
        if (stream := current_stream(tensor.device)) is not None:
            tensor.record_stream(stream)
