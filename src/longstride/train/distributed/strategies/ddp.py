"""Data parallelism with torch's DistributedDataParallel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from longstride import _torch
from longstride.train.data.batches import MicroBatchSpec
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.strategies.base import Strategy, StrategyOptions
from longstride.train.distributed.strategies.unused_parameters import UsageTracker


class DDP(Strategy):
    """Every rank holds the whole model. The gradients are reduced once, in an update's last backward pass."""

    # DDP rearranges its buckets after its first reduction, and the buckets fix the order of the sums.
    rounds_first_update_differently = True

    def __init__(self, cluster: Cluster, options: StrategyOptions) -> None:
        super().__init__(cluster, options)
        self.replicas = dist.group.WORLD

    def wrap(self, task: nn.Module) -> nn.Module:
        is_checked = dist.get_debug_level() == dist.DebugLevel.DETAIL
        with _without_logging_construction() if is_checked else nullcontext():
            # DDP need not search for unused parameters, since `backward` gives them gradients.
            self._ddp = DistributedDataParallel(task, gradient_as_bucket_view=True)
        if self.options.reduce_dtype == torch.bfloat16:
            # DDP refuses a hook named bf16_compress_hook unless the ranks use NCCL. gloo carries bfloat16 too, so the
            # lambda hides the name.
            self._ddp.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
        _torch.stop_timing(self._ddp)
        # Freeing a gloo group waits for its threads, which need the GIL. In torch 2.9, DDP's reducer keeps the GIL
        # while it frees the group, and hangs. Attributes are freed in order, so this later attribute frees the group.
        vars(self._ddp)["_group_to_free_last"] = self._ddp.process_group
        self._usage = UsageTracker(task, self.cluster)
        return self._ddp

    @contextmanager
    def micro_batch(self, spec: MicroBatchSpec, *, may_reduce: bool = True) -> Iterator[None]:
        # DDP broadcasts the buffers in the pass after a reduction, but it does not see a pass that a graph replays.
        self._ddp.require_forward_param_sync = spec.first
        self._usage.start_micro_batch()
        with nullcontext() if spec.last and may_reduce else self._ddp.no_sync():
            yield

    def backward(
        self, spec: MicroBatchSpec, tensors: Sequence[Tensor], gradients: Sequence[Tensor] | None = None
    ) -> None:
        with self._usage.backward_pass(spec):
            super().backward(spec, tensors, gradients)
        if spec.last and (missed := self._usage.missed_by_micro_batch()):
            torch.autograd.backward(missed, [torch.zeros_like(param) for param in missed])

    def finish_reduction(self) -> None:
        self._usage.drop_gradients_unused_on_all_ranks()


@contextmanager
def _without_logging_construction() -> Iterator[None]:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL, DDP's logger takes torch's checking wrapper for gloo itself, and crashes."""
    logger: Any = dist.Logger
    log, logger.set_construction_data_and_log = vars(logger)["set_construction_data_and_log"], lambda *_: None
    try:
        yield
    finally:
        logger.set_construction_data_and_log = log
