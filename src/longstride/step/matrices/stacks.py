"""Lays directions of one shape side by side in scratch memory, so that a stage can take them together."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride.backends.protocol import Entry, MatrixKernels
from longstride.rule.matrices import MatrixStage
from longstride.step.shard_slices import ShardSlice

_ALIGNMENT = 64


class StackKey(NamedTuple):
    """All that directions must have in common to share a stack.

    Attributes:
        order: The dimensions, from the outermost in memory to the innermost. It is the weight's order, for the kernels.
        dtype: The directions' dtype.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    stage: MatrixStage
    kernels: MatrixKernels | None
    device: torch.device
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def new_scratch(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=self.dtype, device=self.device)


class Matrix(NamedTuple):
    """A weight, this rank's shard of a weight, or some layers of a stacked weight.

    Attributes:
        in_vector: Its part of the weight's vector.
        mesh, slices: For a shard, the weight's mesh, and every rank's slice in the order of the flattened mesh.
            The slices of a flat partition's piece have one dimension, which runs over all the weight's elements.
        whole_shape: For a shard, the weight's shape.
    """

    entry: Entry
    key: StackKey
    in_vector: range
    mesh: Any = None
    slices: Sequence[ShardSlice] = ()
    whole_shape: tuple[int, ...] = ()


def room_for(matrices: Sequence[Matrix]) -> int:
    """How many elements of scratch `lay_out` needs."""
    return sum(_aligned(len(alike) * key.size) for key, alike in by_key(matrices).items())


def lay_out(matrices: Sequence[Matrix], scratch: Tensor) -> list["Stack"]:
    stacks, start = [], 0
    for key, alike in by_key(matrices).items():
        size = len(alike) * key.size
        in_memory = scratch[start : start + size].view(len(alike), *(key.shape[dim] for dim in key.order))
        stacks.append(Stack(alike, in_memory.movedim(_shifted(range(len(key.order))), _shifted(key.order))))
        start += _aligned(size)
    return stacks


def by_key(matrices: Sequence[Matrix]) -> dict[StackKey, list[Matrix]]:
    alike: dict[StackKey, list[Matrix]] = {}
    for matrix in matrices:
        alike.setdefault(matrix.key, []).append(matrix)
    return alike


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _shifted(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim + 1 for dim in dims)


class Stack(NamedTuple):
    """Matrices with the same key, whose directions lie along the first dimension of `directions`."""

    matrices: Sequence[Matrix]
    directions: Tensor

    def items(self) -> Iterator[tuple[Matrix, Tensor]]:
        return ((matrix, self.directions[index]) for index, matrix in enumerate(self.matrices))
