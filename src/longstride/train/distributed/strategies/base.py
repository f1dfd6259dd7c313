"""What a strategy decides, with the answers for a single process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from longstride.train.data.batches import MicroBatchSpec
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.tensors import broadcast_in_place

Copier = Callable[[nn.Module], Sequence[nn.Module]]
"""Makes the copies of a model that must be laid out as the model is, such as its weight average."""


class StrategyOptions(NamedTuple):
    """What a recipe asks of its strategy.

    Attributes:
        autocast_dtype: The 16-bit dtype that the passes compute in, or None for float32.
        reduce_dtype: The dtype that gradients are rounded to before they travel, or None to send them as they are.
    """

    shard_size: int | str | None = None
    autocast_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    timeout: timedelta = timedelta(minutes=30)


class Strategy:
    """Trains in one process. A subclass spreads the model over several ranks, and every rank makes the same calls.

    A run calls `build_model`, `distribute` and `wrap` once, in that order. Each micro-batch then runs inside
    `micro_batch`, and ends in `backward`. After an update's last micro-batch comes `finish_reduction`.

    Attributes:
        shards_weights: Whether a rank holds only a shard of each weight, gradient and optimizer state.
        frees_blocks: Whether a block's whole weights are freed as soon as the block has run.
        rules_out_graphs: Why CUDA graphs cannot replay an update, as a phrase that follows "because".
        rounds_first_update_differently: Whether the gradients are added in another order in the first update.
        builds_on_rank_0: Whether `build_model` has given the weights' values to rank 0 alone.
        gather_dtype: The 16-bit dtype that sharded matrices are gathered in, or None for their own dtype.
        replicas: The process group whose ranks hold the same whole weights, if there is such a group.
    """

    shards_weights: ClassVar[bool] = False
    frees_blocks: ClassVar[bool] = False
    rules_out_graphs: ClassVar[str | None] = None
    rounds_first_update_differently: ClassVar[bool] = False

    def __init__(self, cluster: Cluster, options: StrategyOptions) -> None:
        self.cluster, self.options = cluster, options
        self.builds_on_rank_0 = False
        self.gather_dtype: torch.dtype | None = None
        self.replicas: Any = None

    def build_model(self, build: Callable[[bool], nn.Module], scratch: Path | None) -> nn.Module:
        """Call `build`, whose argument says whether to use the meta device. Large weights may go to `scratch`."""
        with self.cluster.fail_on_all_ranks():
            return build(False)

    def distribute(self, model: nn.Module, copy: Copier, *, may_skip_blocks: bool) -> Sequence[nn.Module]:
        """Put the model on the ranks' devices with rank 0's weights. Return its copies, laid out in the same way."""
        model.to(self.cluster.device)
        # A model may have drawn its weights from a generator that the trainer does not seed.
        broadcast_in_place(model.parameters(), self.cluster)
        return copy(model)

    def wrap(self, task: nn.Module) -> nn.Module:
        """Return the module to call for training. `task` holds the distributed model and the loss."""
        return task

    def micro_batch(self, spec: MicroBatchSpec, *, may_reduce: bool = True) -> AbstractContextManager[None]:
        """A context for one forward and backward pass, which decides whether the pass reduces the gradients."""
        return nullcontext()

    def backward(
        self, spec: MicroBatchSpec, tensors: Sequence[Tensor], gradients: Sequence[Tensor] | None = None
    ) -> None:
        if tensors:  # The list is empty if only a coupled loss's parameters are trained.
            torch.autograd.backward(tensors, gradients)

    def finish_reduction(self) -> None:
        """Leave each parameter with the mean of the ranks' gradients, or with None if no rank has used it."""

    def free_gathered_weights(self, model: nn.Module) -> None:
        """Call after forward passes that no backward pass follows."""
