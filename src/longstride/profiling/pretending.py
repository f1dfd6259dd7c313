"""One process that acts as rank 0 of a larger job. It holds and computes what that rank would, and sends nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from longstride import _torch
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.joining import join_ranks
from longstride.train.recipe.keys import Recipe
from longstride.train.run import Run
from longstride.train.support.errors import TrainingError

T = TypeVar("T")


class PretendedCluster(Cluster):
    """Every other rank is taken to say what this rank says."""

    def gather(self, value: T) -> list[T]:
        return [value] * self.world_size

    def broadcast(self, value: T) -> T:
        return value

    def gather_local_ranks(self) -> list[int]:
        return [rank % self.local_world_size for rank in range(self.world_size)]


@contextmanager
def pretended_ranks(recipe: Recipe, world_size: int, per_node: int | None) -> Iterator[Cluster]:
    """By default, a pretended node has a rank for each of this machine's GPUs. Without GPUs there is one node."""
    if dist.is_initialized():
        raise TrainingError(
            "--ranks makes a process group of its own, and this process has a process group already."
        )
    with join_ranks(recipe.device, recipe.timeout_seconds) as alone:
        if world_size == 1:
            yield alone
            return
        per_node = per_node or (torch.cuda.device_count() if alone.device.type == "cuda" else world_size)
        _torch.pretend_to_be_rank_0(world_size)
        try:
            with patch.multiple(dist, **_completed_collectives()):
                yield PretendedCluster(
                    alone.device, world_size=world_size, local_world_size=min(per_node, world_size)
                )
        finally:
            dist.destroy_process_group()


def reduce_from_python(run: Run) -> None:
    """DDP's own reduction is native code, which cannot take the fake back end's futures. This hook does the same."""
    wrapped = run.passes.wrapped_task
    if isinstance(wrapped, DistributedDataParallel) and run.passes.strategy.options.reduce_dtype is None:
        wrapped.register_comm_hook(None, allreduce_hook)


def _completed_collectives() -> dict[str, Any]:
    """torch's fake back end gives its futures no value, which DDP's hook reads. In torch 2.9 it writes no output."""

    def with_output(collective: Any, output: Tensor, *arguments: Any, **options: Any) -> Any:
        return collective(output.zero_(), *arguments, **options)

    def with_value(collective: Any, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        if (work := collective(tensor, *arguments, **options)) is None:
            return None
        future: Any = torch.futures.Future()
        future.set_result([tensor])
        return SimpleNamespace(wait=work.wait, get_future=lambda: future)

    wrappers = {
        "reduce_scatter_tensor": with_output,
        "all_to_all_single": with_output,
        "all_reduce": with_value,
    }
    return {name: partial(wrapper, getattr(dist, name)) for name, wrapper in wrappers.items()}
