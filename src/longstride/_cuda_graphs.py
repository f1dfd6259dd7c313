"""Every call into CUDA that our own graphs make. Without a GPU, the tests put a recorder in their place."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and autograd and DDP remember the stream on which they began."""
    if device.type != "cuda":
        yield
        return
    stream, outer = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        yield
    outer.wait_stream(stream)


def generator(device: torch.device) -> torch.Generator:
    """The generator that dropout draws from. A replay starts from its state, as eager code does."""
    return torch.cuda.default_generators[device.index]


class Observed(NamedTuple):
    has_waited: bool
    bytes_borrowed: int
    """The most memory that the work held, beyond what was in use before it."""
    bytes_free: int


def observe(work: Callable[[], None], device: torch.device) -> Observed:
    """Run `work` eagerly."""
    torch.cuda.reset_peak_memory_stats(device)
    in_use, mode = torch.cuda.memory_allocated(device), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    # Any other warning was shown when the same work ran before, unobserved.
    has_waited = any("called a synchronizing" in str(each.message) for each in caught)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    borrowed = torch.cuda.max_memory_allocated(device) - in_use
    return Observed(has_waited, borrowed, torch.cuda.mem_get_info(device)[0] + cached)


class Pool:
    """Graphs that share their memory. They may run in any order, since their results lie outside the pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work` without running it on the device, and return the function that replays it."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        # The loader's thread pins memory and NCCL's watchdog queries events, which by default end a capture.
        with torch.cuda.graph(graph, self._handle, stream, capture_error_mode="thread_local"):
            work()
        self._graphs.append(graph)
        return graph.replay

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds one of its collectives."""
        while self._graphs:
            self._graphs.pop().reset()
