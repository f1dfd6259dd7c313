"""How the ranks agree on the update after which a stop signal takes effect."""

import time
from typing import Any

import torch
import torch.distributed as dist

from longstride._signals import StopRequest
from longstride.train.distributed.cluster import Cluster

# Beside an update that takes this long, waiting for the other ranks' votes costs nothing.
_SLOW_SECONDS = 1.0


class StopVote:
    """Any rank may get the signal. Every rank makes the same calls, and gets the same answers."""

    def __init__(self, cluster: Cluster, request: StopRequest) -> None:
        self._cluster, self._request = cluster, request
        self._under_way: tuple[Any, torch.Tensor] | None = None
        self._last_poll = time.monotonic()

    def poll(self) -> bool:
        """Cast a vote in the background, and count the one from the call before, which has had time to arrive."""
        if self._cluster.world_size == 1:
            return self.settle()
        before, self._last_poll = self._last_poll, time.monotonic()
        is_slow = self._last_poll - before > _SLOW_SECONDS
        votes = torch.tensor([self._request.signal_number, is_slow], dtype=torch.int64, device="cpu")
        earlier = self._under_way
        self._under_way = dist.all_reduce(votes, group=self._cluster.host_group, async_op=True), votes
        if earlier is None:
            return False
        earlier[0].wait()
        signals, slow_ranks = earlier[1].tolist()
        return self.settle() if signals or slow_ranks else False

    def settle(self) -> bool:
        """Whether any rank has had a signal by now. This waits for the other ranks, but not for the device."""
        return bool(self._cluster.sum([self._request.signal_number])[0])

    def signal_number(self) -> int:
        return max(self._cluster.gather(self._request.signal_number))
