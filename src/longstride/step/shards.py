"""Sharded tensors: this rank's part of a tensor, and reductions over all the ranks' parts."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from longstride import _torch
from longstride.backends import memory
from longstride.backends.protocol import Bucket
from longstride.rule.maths import scalar_dtype
from longstride.rule.trace import REDUCTIONS
from longstride.step.pieces import piece_of


class Sharding(NamedTuple):
    """A device mesh, and the dimensions of it over which a tensor is split."""

    mesh: Any
    dims: tuple[int, ...]


def is_dtensor(tensor: object) -> bool:
    # There can be no DTensor until someone has imported the module, which takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`."""
    return _torch.local_shard(tensor) if is_dtensor(tensor) else tensor


def sharding_of(tensor: Any) -> Sharding | None:
    """None if this rank has all of `tensor`, or is outside its mesh."""
    if (piece := piece_of(tensor)) is not None:
        return Sharding(piece.mesh, (0,)) if piece.is_cut else None
    if not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is None:
        return None
    mesh = tensor.device_mesh
    dims = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    dims = [dim for dim in dims if mesh.size(dim) > 1]
    return Sharding(mesh, tuple(dims)) if dims else None


class MeshSum:
    """Combines the local totals of the buckets on one mesh, with one all-reduce for all of them.

    Attributes:
        rows: For each bucket, its entries' positions. Sums are sent by position, because two ranks may choose
            different back ends, and so different buckets, for the same tensor.
    """

    def __init__(self, shardings: Mapping[Bucket, Sharding], weight_count: int) -> None:
        mesh = next(iter(shardings.values())).mesh
        dims = sorted({dim for sharding in shardings.values() for dim in sharding.dims})
        if len(dims) > 1 and mesh.size() == dist.get_world_size():
            dims, self._groups = list(range(mesh.ndim)), [dist.group.WORLD]
        else:
            # Making a group for several dimensions of a part of the world would need every rank's help.
            self._groups = [mesh.get_group(dim) for dim in dims]
        self._device, self._weight_count = torch.device(mesh.device_type), weight_count
        self.rows = {
            bucket: memory.to_device(np.array([entry.position for entry in bucket.entries]), self._device)
            for bucket in shardings
        }
        # Of the ranks that hold the same shard, only the first rank's sums count.
        self._counted = {
            bucket
            for bucket, sharding in shardings.items()
            if all(mesh.get_coordinate()[dim] == 0 for dim in dims if dim not in sharding.dims)
        }

    def all_reduce_grad_squares(self) -> Tensor:
        total = self.zeros(1)
        for bucket in self.rows:
            if bucket in self._counted:
                total += bucket.grad_squares(per_entry=False).sum().to(total)
        return self.all_reduce(total)

    def all_reduce_totals(
        self, totals: Mapping[Bucket, Tensor], op: str, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Replace the local sums or maxima of this mesh's buckets, in place, by the whole tensors' totals."""
        if not (
            own := {
                bucket: totals[bucket] for bucket in self.rows if bucket in totals and totals[bucket].size(1)
            }
        ):
            return
        joined = self.zeros(self._weight_count, max(each.size(1) for each in own.values())).fill_(
            REDUCTIONS[op]
        )
        for bucket in own.keys() & self._counted:
            joined[self.rows[bucket], : own[bucket].size(1)] = own[bucket].to(joined)
        if op == "sum":
            self.all_reduce(joined, op, meanwhile)
        else:  # A collective's maximum may pass over a NaN, so a flag goes with each value.
            joined, has_nan = self.all_reduce(torch.stack([joined, joined.isnan().to(joined)]), op, meanwhile)
            joined.masked_fill_(has_nan > 0, torch.nan)
        for bucket, each in own.items():
            each.copy_(joined[self.rows[bucket], : each.size(1)])

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=scalar_dtype(self._device), device=self._device)

    def all_reduce(
        self, values: Tensor, op: str = "sum", meanwhile: Callable[[], None] | None = None
    ) -> Tensor:
        """`meanwhile` is called while a collective is under way."""
        for group in self._groups:
            sending: Any = dist.all_reduce(
                values, getattr(dist.ReduceOp, op.upper()), group, async_op=bool(meanwhile)
            )
            if meanwhile:
                meanwhile()
                sending.wait()
        return values


def mesh_sums(shardings: Mapping[Bucket, Sharding | None], weight_count: int) -> list[MeshSum]:
    """One `MeshSum` for each mesh, in order of first appearance, which is the same on every rank."""
    by_mesh: dict[Any, dict[Bucket, Sharding]] = {}
    for bucket, sharding in shardings.items():
        if sharding is not None:
            by_mesh.setdefault(sharding.mesh, {})[bucket] = sharding
    return [MeshSum(members, weight_count) for members in by_mesh.values()]


def refuse_overlap(norm_group: Any, shardings: Iterable[Sharding | None]) -> None:
    """A sum over a mesh is complete already, so a sum over `norm_group` must not include that mesh's other ranks."""
    for mesh in {each.mesh for each in shardings if each} if norm_group is not None else ():
        if len(both := set(dist.get_process_group_ranks(norm_group)) & set(mesh.mesh.flatten().tolist())) > 1:
            raise ValueError(
                f"The ranks {sorted(both)} are in norm_group, but they also share tensors, whose norms would count "
                "more than once. Pass a group that has one rank of each stage of the pipeline."
            )


def placed_like(tensor: Any, weight: Any, label: str, name: str) -> Tensor:
    """The part of `tensor` that goes with this rank's part of `weight`."""
    if not is_dtensor(weight) and not is_dtensor(tensor):
        return tensor
    if not (is_dtensor(weight) and is_dtensor(tensor) and tensor.device_mesh == weight.device_mesh):
        raise ValueError(f"The {name} of {label} is not on the same device mesh as its weight.")
    if tensor is weight and any(placement.is_partial() for placement in weight.placements):
        raise ValueError(
            f"The {name} of {label} is a partial sum {weight.placements}: redistribute it first."
        )
    if tensor.placements != weight.placements:
        if name != "grad":
            raise ValueError(f"The {name} of {label} is placed as {tensor.placements}, unlike its weight.")
        # Tensor parallelism leaves the gradients of replicated weights as partial sums.
        return tensor.redistribute(placements=weight.placements).to_local()
    return _torch.local_shard(tensor)


def distributed_like(value: Any, weight: Any, what: str) -> Tensor:
    """`value`, which every rank may hold whole, with the placements of `weight`."""
    if not is_dtensor(weight):
        if is_dtensor(value):
            raise ValueError(
                f"{what} is sharded, but the parameter is not: load it with torch.distributed.checkpoint."
            )
        return value
    if not is_dtensor(value):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(value.detach(), weight.device_mesh, weight.placements, src_data_rank=None)
    if (value.device_mesh, value.placements) != (weight.device_mesh, weight.placements):
        raise ValueError(f"{what} is sharded in another way: load it with torch.distributed.checkpoint.")
    return value


def reduced(tensor: Any) -> Tensor:
    """`tensor`, with any partial sums all-reduced."""
    if not is_dtensor(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tensor.redistribute(placements=[whole if p.is_partial() else p for p in tensor.placements])
