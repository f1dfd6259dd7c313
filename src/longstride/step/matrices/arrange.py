"""Checks the weights that have a stage for matrices, and sorts them into rounds."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch.distributed as dist
from torch import Tensor

from longstride.backends import memory
from longstride.backends.protocol import Entry, MatrixKernels
from longstride.rule.matrices import MatrixStage
from longstride.step import shards
from longstride.step.matrices.rounds import ReplicatedRound, Round, local_rounds
from longstride.step.matrices.sharded import ShardedRound
from longstride.step.matrices.stacks import Matrix, StackKey
from longstride.step.pieces import piece_of, whole_shape
from longstride.step.shard_slices import slices_by_rank


def matrix_of(entry: Entry, weight: Any, stage: MatrixStage, fused: MatrixKernels | None) -> Matrix:
    """Raises if the stage cannot take the weight."""
    local = shards.local(weight)
    dtype = stage.direction_dtype(local, entry.label)
    key = StackKey(tuple(local.shape), _memory_order(local), stage, fused, local.device, dtype)
    shape, piece = tuple(whole_shape(weight)), piece_of(weight)
    length = stage.layout(shape, entry.label).vector_length
    if piece is not None and piece.is_cut:
        return Matrix(
            entry, key, range(length), piece.mesh, [(range(*ends),) for ends in pairwise(piece.cuts)], shape
        )
    mesh = weight.device_mesh if shards.is_dtensor(weight) else None
    if mesh is None or mesh.size() == 1 or mesh.get_coordinate() is None:
        return Matrix(entry, key, range(length))
    by_place = slices_by_rank(shape, tuple(mesh.shape), weight.placements)
    place = mesh.mesh.flatten().tolist().index(dist.get_rank())
    # torch gives an empty shard various shapes.
    if by_place is None or (
        tuple(map(len, by_place[place])) != key.shape and (key.size or all(by_place[place]))
    ):
        raise ValueError(
            f"Cannot tell which part of {entry.label} each rank has: its placements are {weight.placements}, "
            f"and this rank has {key.shape} of {shape}."
        )
    return Matrix(entry, key, range(length), mesh, by_place, shape)


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    dims = range(tensor.ndim)
    if not memory.is_addressable(tensor) or tensor.is_contiguous() or not memory.is_dense(tensor):
        return tuple(dims)
    return tuple(sorted(dims, key=tensor.stride().__getitem__, reverse=True))


def into_rounds(matrices: Iterable[Matrix], replicas: Any) -> list[Round]:
    """The rounds, in the same order on every rank. `replicas` is the group of ranks that share the work, or None."""
    by_place: dict[tuple[Any, ...], list[Matrix]] = {}
    for matrix in matrices:
        by_place.setdefault((matrix.mesh, matrix.key.device, matrix.key.dtype), []).append(matrix)
    rounds: list[Round] = []
    for alike in by_place.values():
        if alike[0].mesh is not None:
            rounds.append(ShardedRound(alike))
        elif replicas is not None and dist.get_world_size(replicas) > 1:
            rounds.append(ReplicatedRound(alike, replicas))
        else:
            rounds += local_rounds(alike)
    return rounds
