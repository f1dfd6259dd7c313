"""The training loss, which is added up on the device and read only when it is needed."""

import math

import torch
from torch import Tensor

from longstride.train.distributed.cluster import Cluster


class LossMeter:
    """The meter changes its tensors in place only, so that a CUDA graph can update them.

    Attributes:
        running: This rank's part of the mean loss of the current update.
        weight: Where the loss is a mean over targets: the summed weight of this rank's targets in the current update.
    """

    def __init__(self, cluster: Cluster, *, keeps_first_failure: bool = True) -> None:
        self._cluster, self._keeps_first_failure = cluster, keeps_first_failure
        self.running = torch.zeros((), dtype=torch.float32, device=cluster.device)
        self.weight, self._latest = torch.zeros_like(self.running), torch.zeros_like(self.running)
        self._finite_updates = torch.zeros((), dtype=torch.int64, device=cluster.device)
        self._is_finite = torch.ones((), dtype=torch.bool, device=cluster.device)

    def all_reduce_weight(self, assumed: int) -> Tensor:
        """The passes have divided the loss by an `assumed` weight. Correct the loss, and return the correction."""
        if self._cluster.world_size > 1:
            torch.distributed.all_reduce(self.weight)
        factor = torch.where(self.weight > 0, torch.full_like(self.weight, assumed) / self.weight, 0)
        self.running *= factor
        self.weight.zero_()
        return factor

    def end_update(self) -> None:
        """With `keeps_first_failure`, a loss that is not finite is never replaced, so that a later read finds it."""
        self._latest.copy_(torch.where(self._is_finite, self.running, self._latest))
        if self._keeps_first_failure:
            self._is_finite.copy_(self._latest.abs() < math.inf)
        self._finite_updates += self._is_finite
        self.running.zero_()

    def all_reduce_loss(self) -> float:
        """Return the last update's mean loss over the global batch. This waits for the device."""
        return self._cluster.sum([self._latest.item()])[0]

    def gather_finite_updates(self) -> int:
        """Count the updates that came before the first loss that was not finite on some rank."""
        return min(self._cluster.gather(int(self._finite_updates)))
