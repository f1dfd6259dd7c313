"""Fully sharded data parallelism with torch's FSDP2."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from longstride import _torch
from longstride._structure.blocks import blocks_of
from longstride.train.data.batches import MicroBatchSpec
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.strategies import large_models, mixed_precision
from longstride.train.distributed.strategies.base import Copier, Strategy, StrategyOptions
from longstride.train.distributed.strategies.call_order import CallOrder
from longstride.train.distributed.strategies.mesh import build_mesh
from longstride.train.distributed.strategies.unused_parameters import UsageTracker
from longstride.train.distributed.tensors import average_gradients
from longstride.train.support.trees import tensors_of

# A block with fewer weights is gathered with its parent, since its own collectives would cost more than they save.
_SMALLEST_BLOCK = 100_000


class FSDP(Strategy):
    """Every rank holds a shard of each weight. A block's weights are gathered only while the block runs.

    Every backward pass reduces the gradients within the shard group, so they stay sharded too. The groups add their
    shards together once in an update. A "unit" is a module whose weights are gathered together: a block, or the model
    with all its other weights.
    """

    shards_weights = True
    rules_out_graphs = "FSDP2 manages its memory and streams in Python"
    frees_blocks = True

    def __init__(self, cluster: Cluster, options: StrategyOptions) -> None:
        super().__init__(cluster, options)
        self.gather_dtype = options.autocast_dtype

    def build_model(self, build: Callable[[bool], nn.Module], scratch: Path | None) -> nn.Module:
        self._mesh = build_mesh(self.cluster, self.options.shard_size, self.options.timeout)
        model, self.builds_on_rank_0 = large_models.build_on_meta_if_large(build, self.cluster, scratch)
        if self.gather_dtype is not None and not mixed_precision.can_be_rounded(model):
            self.gather_dtype = None
            self._warn("The weights are not gathered in 16 bits, since some are float64 or whole numbers.")
        return model

    def distribute(self, model: nn.Module, copy: Copier, *, may_skip_blocks: bool) -> Sequence[nn.Module]:
        if self.builds_on_rank_0:
            if may_skip_blocks and self.frees_blocks:
                self._warn("Each rank gathers the whole model for a pass, since the model may skip blocks.")
            weights = large_models.move_to_meta(model)
            copies = copy(model)
        else:
            weights, copies = None, super().distribute(model, copy, may_skip_blocks=may_skip_blocks)
        for each in (*copies, model):
            self._shard(each, blocks=() if may_skip_blocks else blocks_of(each))
            if weights is not None:
                large_models.fill_shards(each, weights, self.cluster)
        self._model, self._units = model, _units_of(model)
        return copies

    def wrap(self, task: nn.Module) -> nn.Module:
        self._usage = UsageTracker(task, self.cluster)
        self._replicated = [param for param in self._usage.parameters if not isinstance(param, DTensor)]
        self._gathered: list[Tensor] = []
        indices: dict[Tensor, int] = {param: index for index, param in enumerate(self._usage.parameters)}
        for unit in self._units:
            gathered = self._watch_gathered_parameters(unit, indices)
            unit.register_forward_hook(partial(self._prepare_backward, gathered))
            self._gathered += gathered
        return task

    @contextmanager
    def micro_batch(self, spec: MicroBatchSpec, *, may_reduce: bool = True) -> Iterator[None]:
        self._prepare_pass(ends_update=spec.last and may_reduce)
        yield
        self._end_pass()

    def backward(
        self, spec: MicroBatchSpec, tensors: Sequence[Tensor], gradients: Sequence[Tensor] | None = None
    ) -> None:
        with self._usage.backward_pass(spec):
            super().backward(spec, tensors, gradients)
        if not tensors:  # The weights after a coupled loss's join point may still have gradients to reduce.
            _torch.end_backward_pass(self._model)

    def finish_reduction(self) -> None:
        average_gradients(self._replicated, self.cluster)
        self._usage.drop_gradients_unused_on_all_ranks()

    def free_gathered_weights(self, model: nn.Module) -> None:
        for unit in _units_of(model):
            unit.reshard()

    def _prepare_pass(self, ends_update: bool) -> None:
        for unit in self._units:
            unit.set_requires_all_reduce(ends_update, recurse=False)

    def _end_pass(self) -> None:
        """A coupled loss has a backward pass of its own, through blocks that no later pass may reach."""
        for unit in self._units:
            unit.set_requires_all_reduce(True, recurse=False)
            if self.options.reduce_dtype is not None:
                _torch.keep_partial_sums_in_float32(unit)

    def _shard(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        replicated = mixed_precision.replicated_parameters(model, is_mixed=self.gather_dtype is not None)
        if self.gather_dtype is not None:
            mixed_precision.look_up_in_float32(model)

        def make_unit(module: nn.Module) -> None:
            own = [
                each
                for each in module.parameters()
                if each not in replicated and not isinstance(each, DTensor)
            ]
            policy = mixed_precision.policy_for(own, self.gather_dtype, self.options.reduce_dtype)
            # The backward pass starts with the model's own weights, and so does a loss that skips the head.
            reshards = self.frees_blocks and module is not model
            fully_shard(
                module,
                mesh=self._mesh,
                reshard_after_forward=reshards,
                mp_policy=policy,
                ignored_params=replicated,
            )

        uses, sharded = _count_uses(model), []
        for block in blocks:
            is_worthwhile = sum(param.numel() for param in block.parameters()) >= _SMALLEST_BLOCK
            # A weight that is tied to a weight outside the block has to be gathered by the root.
            if is_worthwhile and all(uses[key] == count for key, count in _count_uses(block).items()):
                block.register_forward_hook(_copy_output)
                make_unit(block)
                sharded.append(block)
        make_unit(model)
        if sharded:
            CallOrder(model, sharded)

    def _watch_gathered_parameters(self, unit: Any, indices: dict[Tensor, int]) -> list[Tensor]:
        """Gather a unit once, and return the whole parameters that its gradients will arrive at.

        FSDP2 gathers into the same parameters every time. It also needs them to exist if a block is never called.
        """
        shards = {name: each for name, each in unit.named_parameters() if isinstance(each, DTensor)}
        unit.unshard()
        gathered = []
        for name, shard in shards.items():
            # A parameter that is still sharded belongs to an inner block.
            if shard.requires_grad and not isinstance(param := unit.get_parameter(name), DTensor):
                gathered.append(param)
                self._usage.watch(param, indices[shard])
        unit.reshard()
        return gathered

    @_torch.opaque
    def _prepare_backward(self, params: list[Tensor], unit: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_of(output):
            if tensor.requires_grad:
                tensor.register_hook(partial(self._zero_missing_gradients, params))

    def _zero_missing_gradients(self, params: list[Tensor], _: Tensor) -> None:
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)

    def _warn(self, message: str) -> None:
        if self.cluster.is_main:
            warnings.warn(message, stacklevel=3)


def _units_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(param) for _, param in module.named_parameters(remove_duplicate=False))


def _copy_output(block: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP2 loses its hook on an output that is a view, if the next layer changes the output in place."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad else output
