"""Gets small host arrays to a device without waiting for it, in eager steps and in CUDA graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.backends.rule import scalar_dtype

_SPARES = 8

_held_for_graphs: list[Any] = []


def is_capturing(device: torch.device) -> bool:
    """Whether work sent to `device` is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> Any:
    """The stream on which work for `device` is queued now, or None if it has no streams."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def current_streams(devices: Iterable[torch.device]) -> list[Any]:
    return list(map(current_stream, devices))


def use_on_current_stream(tensors: Iterable[Tensor]) -> None:
    """Keep the memory of tensors, once they are freed, from being reused before this stream is done with it.

    By itself the allocator waits only for the stream on which a tensor was made.
    """
    for tensor in tensors:
        if (stream := current_stream(tensor.device)) is not None:
            tensor.record_stream(stream)


def hold_for_graph(*owners: Any) -> None:
    """Keep small buffers alive for good: a graph has their addresses, and nothing tells when it is gone."""
    _held_for_graphs.extend(owners)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `values` on `device`."""
    host = torch.from_numpy(values.copy())
    if device.type == "cuda":
        # A fresh pinned buffer each time: the host runs ahead, and an earlier copy may still be queued.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device, scalar_dtype(device) if host.is_floating_point() else host.dtype)


class Upload:
    """An array of fixed shape that is sent to a device again whenever it changes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sent: bytes | None = None
        self._spares: list[Tensor] = []
        self._captured: list[Tensor] = []

    def send(self, values: np.ndarray) -> Tensor:
        if is_capturing(self._device):
            return self._send_at_every_replay(values)
        if not self._spares:
            # Pinned memory cannot be allocated during a capture, so it is set aside before one.
            dtype, pinned = torch.from_numpy(values).dtype, self._device.type == "cuda"
            self._spares = list(
                torch.empty(_SPARES, *values.shape, dtype=dtype, device="cpu", pin_memory=pinned)
            )
        if (content := values.tobytes()) != self._sent:
            self._on_device, self._sent = to_device(values, self._device), content
        return self._on_device

    def buffers(self) -> list[Tensor]:
        return [] if self._sent is None else [self._on_device]

    def rewrite(self, values: np.ndarray) -> None:
        """Change what the captured graphs will send, once the replays that are under way have finished."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for host in self._captured:
            host.copy_(torch.from_numpy(values))

    def _send_at_every_replay(self, values: np.ndarray) -> Tensor:
        """A captured copy reads its source again at each replay, so it gets a source of its own."""
        if not self._spares:
            raise RuntimeError("Run this step once outside the CUDA graph before capturing it.")
        host = self._spares.pop()
        host.numpy()[...] = values
        on_device = torch.empty(host.shape, dtype=host.dtype, device=self._device)
        self._captured.append(host)
        hold_for_graph(host, on_device)
        return on_device.copy_(host, non_blocking=True)
