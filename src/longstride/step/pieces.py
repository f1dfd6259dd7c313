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

    @property
    def is_cut(self) -> bool:
        """Whether several ranks have elements of the tensor. Otherwise one rank has the whole tensor."""
        return len(set(self.cuts)) > 2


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


class Splitter:
    """Makes a view of each of these pieces, in a tensor that is laid out as their partition is.

    With `keeps_shapes`, a piece that is a whole tensor gets that tensor's shape. All other views are flat.
    """

    def __init__(self, pieces: Sequence[Piece], size: int, *, keeps_shapes: bool) -> None:
        self._shapes = {
            index: each.shape for index, each in enumerate(pieces) if keeps_shapes and not each.is_cut
        }
        # The lengths of the pieces and of the padding between them, and where each piece is in that list.
        self._lengths, self._places, end = [], [0] * len(pieces), 0
        for index, piece in sorted(enumerate(pieces), key=lambda pair: pair[1].offset):
            if piece.elements and piece.offset > end:
                self._lengths.append(piece.offset - end)
            self._places[index] = len(self._lengths)
            self._lengths.append(len(piece.elements))
            end = piece.offset + len(piece.elements) if piece.elements else end
        self._lengths.append(size - end)

    def __call__(self, flat: Tensor) -> list[Tensor]:
        parts = flat.detach().split_with_sizes(self._lengths)
        views = [parts[place] for place in self._places]
        for index, shape in self._shapes.items():
            views[index] = views[index].view(shape)
        return views


def mark(view: Tensor, piece: Piece, flat: Tensor) -> None:
    """Tell a step which piece this view of `flat` is."""
    setattr(view, _MARK, (piece, flat))


def piece_of(tensor: Tensor) -> Piece | None:
    return getattr(tensor, _MARK, (None,))[0]


def container_of(tensor: Tensor) -> Tensor:
    """The partition that a view lies in. Any other tensor is its own container."""
    return getattr(tensor, _MARK, (None, tensor))[1]


def whole_shape(tensor: Tensor) -> torch.Size:
    return (piece_of(tensor) or tensor).shape
