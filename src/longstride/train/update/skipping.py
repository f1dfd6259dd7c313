"""Skipping the updates whose gradient or loss is not finite, as `max_skipped_updates` allows."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from longstride import _torch
from longstride.train.distributed.cluster import Cluster
from longstride.train.support.errors import DIVERGED_ADVICE, Diverged


class Skipper:
    """Decides on the device, so the host does not wait. Every rank makes the same calls, and gets the same decision.

    Attributes:
        skips: A float32 scalar that is 1 if the present update is skipped, and else 0. It changes in place only, so
            that a CUDA graph can read it.
    """

    def __init__(self, limit: int, task: nn.Module, cluster: Cluster) -> None:
        self._limit, self._cluster = limit, cluster
        self.skips = torch.zeros((), dtype=torch.float32, device=cluster.device)
        self._in_a_row = torch.zeros((), dtype=torch.int64, device=cluster.device)
        self._updates_since_failure = torch.zeros_like(self._in_a_row)
        saved = task.state_dict().keys()
        self._buffer_places = [
            (task.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, buffer in task.named_buffers()
            if name in saved and buffer.layout == torch.strided
        ]
        self._buffers_before: dict[torch.dtype, Tensor] = {}

    def resume(self, skipped_in_a_row: int) -> None:
        self._in_a_row.fill_(skipped_in_a_row)

    def before_passes(self) -> None:
        """A batch that is not finite would spoil batch norm's running statistics for good, so they are copied."""
        self._buffers_before = {dtype: _joined(buffers) for dtype, buffers in self._buffers().items()}

    @torch.no_grad()
    def decide(self, loss: Tensor, grad_norm: Tensor | float) -> None:
        """Set `skips`, and undo what the passes of a skipped update did to the buffers. `loss` is this rank's part."""
        self.skips.copy_(~(loss + grad_norm).isfinite())
        if self._cluster.world_size > 1:
            torch.distributed.all_reduce(self.skips, torch.distributed.ReduceOp.MAX)
        skips = self.skips != 0
        self._in_a_row.add_(1).mul_(skips)
        self._updates_since_failure += (self._in_a_row > self._limit) | (self._updates_since_failure > 0)
        for dtype, buffers in self._buffers().items():
            before, now = self._buffers_before.get(dtype), _joined(buffers)
            if before is not None and before.shape == now.shape:  # A model may have resized a buffer.
                parts = torch.where(skips, before, now).split([each.numel() for each in buffers])
                _torch.copy_all(buffers, list(map(Tensor.view_as, parts, buffers)))

    def count_in_a_row(self, step: int) -> int:
        """Count the skipped updates that end with update `step`. This waits for the device.

        Raises:
            Diverged: If more updates in a row than the limit have been skipped at any time.
        """
        if since := int(self._updates_since_failure):
            last = step - since + 1
            raise Diverged(
                f"The gradient or the loss is not finite in every update from {last - self._limit:,} to {last:,}, and "
                f"max_skipped_updates is {self._limit:,}. {DIVERGED_ADVICE}"
            )
        return int(self._in_a_row)

    def _buffers(self) -> dict[torch.dtype, list[Tensor]]:
        """A forward pass may assign new tensors to its buffers, so they are looked up each time."""
        by_dtype = defaultdict(list)
        for owner, name in self._buffer_places:
            if isinstance(buffer := getattr(owner, name), Tensor):
                by_dtype[buffer.dtype].append(buffer.detach())
        return by_dtype


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
