"""Spreading a model over the ranks, with DDP or FSDP2."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from longstride.train.distributed.cluster import Cluster
from longstride.train.recipe.keys import Recipe

# Below this many weights, a block's own collectives cost more than the memory that they free.
_SMALLEST_BLOCK = 100_000


def parallelize(model: nn.Module, recipe: Recipe, cluster: Cluster) -> nn.Module:
    """Return the module to train through. FSDP2 changes `model` in place; DDP wraps it."""
    if cluster.world_size == 1:
        return model
    if recipe.strategy == "fsdp":
        if ":" not in recipe.loss.name:  # Our own losses change nothing in place.
            root = f".*{type(model).__name__}\\) returned a view tensor"
            warnings.filterwarnings("ignore", root)
        return shard(model, cluster)
    wrapped = DistributedDataParallel(
        model, gradient_as_bucket_view=True, find_unused_parameters=recipe.find_unused_parameters
    )
    # Freeing a gloo group waits for its threads, which need the GIL. In torch 2.9, DDP's reducer keeps the
    # GIL meanwhile and hangs. Attributes are freed in order, so this later one frees the group instead.
    vars(wrapped)["_group_to_free_last"] = wrapped.process_group
    return wrapped


def shard(model: nn.Module, cluster: Cluster) -> nn.Module:
    mesh = init_device_mesh(cluster.device.type, (cluster.world_size,))
    uses = _count_uses(model)
    for block in _blocks(model):
        is_large = sum(parameter.numel() for parameter in block.parameters()) >= _SMALLEST_BLOCK
        # A weight that is tied to one outside the block has to be gathered by the root.
        if is_large and all(uses[key] == count for key, count in _count_uses(block).items()):
            block.register_forward_hook(_copy_output)
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _copy_output(block: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP2 loses its hook on an output that is a view, if the next layer changes that in place."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad else output


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the items of a model's outermost lists of layers."""
    for child in module.children():
        if isinstance(module, nn.Sequential | nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


@contextmanager
def reducing_gradients(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Reduce gradients across ranks in this block's backward pass, or only accumulate them."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(enabled)
    if isinstance(model, DistributedDataParallel) and not enabled:
        with model.no_sync():
            yield
    else:
        yield


def reshard(model: nn.Module) -> None:
    """Free the gathered weights that FSDP2 keeps for a backward pass, when none will come."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def share(tensors: Iterable[Tensor], cluster: Cluster) -> None:
    """Give every rank's tensors the values of rank 0's."""
    if cluster.world_size > 1:
        for tensor in tensors:
            # A broadcast sends memory as it lies, whatever the order of the dimensions in it.
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, src=0)
            if not tensor.is_contiguous():
                tensor.copy_(shared)
