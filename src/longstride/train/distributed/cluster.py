"""This process's place among the ranks: its device, and the few messages that ranks exchange.

`sum`, `maximum`, `gather`, `gather_local_ranks`, `broadcast` and `fail_on_all_ranks` are collectives, so every rank
must call them in the same order.
"""

import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from longstride.train.support import plugins
from longstride.train.support.errors import RankFailed, describe
from longstride.train.support.seeding import seed_host

T = TypeVar("T")
_MOST_PASSES_QUEUED = 3


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    host_group: Any = None
    """A gloo group, for numbers and objects on the host, whatever the device is."""
    _queued: deque[Any] = field(default_factory=deque, init=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, per_node: int) -> int:
        """This rank's share of a count, such as the loader workers, that is given for a whole node."""
        each, extra = divmod(per_node, self.local_world_size)
        return each + (self.local_rank < extra)

    def sum(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def maximum(self, value: float) -> float:
        largest = torch.tensor(value, dtype=torch.float64, device="cpu")
        if self.world_size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.host_group)
        return largest.item()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_local_ranks(self) -> list[int]:
        return self.gather(self.local_rank)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]

    @contextmanager
    def fail_on_all_ranks(self) -> Iterator[None]:
        """Run a block that contains no collectives. If the block fails on any rank, raise on every rank."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if self.sum([float(failure is not None)])[0]:
            causes = self.gather(None if failure is None else describe(failure))
            if failure is not None:
                raise failure
            rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
            raise RankFailed(f"Rank {rank} failed: {cause}")

    def seed(self, seed: int) -> None:
        seed_host(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "xla":
            torch_xla().manual_seed(seed)

    def throttle(self) -> None:
        """Call this after each pass. It makes XLA run what it has recorded, and keeps the host close to a GPU.

        The host may be a few passes ahead, so the GPU always has work. Without a limit, the host could queue
        minutes of work, and a stop signal would wait for all of it.
        """
        if self.device.type == "xla":
            torch_xla().sync()
        elif self.device.type == "cuda":
            self._queued.append(torch.cuda.current_stream(self.device).record_event())
            if len(self._queued) > _MOST_PASSES_QUEUED:
                self._queued.popleft().synchronize()

    def describe_node(self) -> str:
        # A scheduler may deal ranks to the nodes in turn, so a node's ranks need not be a range.
        others = f" and {self.local_world_size - 1} more" if self.local_world_size > 1 else ""
        device = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        over = f" over {dist.get_backend()}" if self.world_size > 1 else ""
        return f"{socket.gethostname()}: rank {self.rank}{others} of world size {self.world_size} on {device}{over}"


def torch_xla() -> Any:
    return plugins.require("torch_xla", 'device = "xla"')
