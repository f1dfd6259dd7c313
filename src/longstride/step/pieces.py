"""Describes flat partitions, in which another stack has joined this rank's pieces of many tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MARK = "_longstride_piece"


class Piece(NamedTuple):
    """This rank's run of a flattened tensor's elements. It may be empty, and may begin and end in mid-row.

    Attributes:
        name, shape: The whole tensor's.
        mesh: The ranks that share the tensor, as a device mesh of one dimension.
        offset: Where the piece begins in its partition.
        cuts: Rank r has the tensor's elements from `cuts[r]` up to `cuts[r + 1]`.
    """

    name: str
    shape: torch.Size
    mesh: Any
    offset: int
    cuts: Sequence[int]

    @property
    def elements(self) -> range:
        rank = self.mesh.get_local_rank()
        return range(self.cuts[rank], self.cuts[rank + 1])


class Partition(NamedTuple):
    """A flat tensor that an optimizer is given in place of some parameters of a group.

    Attributes:
        group: The index of that group.
        pieces: In the same order on every rank. There may be padding between them.
        obstacle: Why the pieces cannot be stepped as parts of whole tensors, if there is a reason.
    """

    flat: Tensor
    group: int
    pieces: Sequence[Piece]
    obstacle: str | None


def mark(view: Tensor, piece: Piece, flat: Tensor) -> None:
    """Make a step treat this view of `flat` as a shard."""
    setattr(view, _MARK, (piece, flat))


def piece_of(tensor: Tensor) -> Piece | None:
    return getattr(tensor, _MARK, (None,))[0]


def container_of(tensor: Tensor) -> Tensor:
    """The partition that a view lies in. Any other tensor is its own container."""
    return getattr(tensor, _MARK, (None, tensor))[1]


def whole_shape(tensor: Tensor) -> torch.Size:
    return (piece_of(tensor) or tensor).shape
