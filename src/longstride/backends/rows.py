"""A tensor as rows of blocks, for state in fewer bits. Kernels take memory as it lies; this does the same in torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longstride.backends import memory
from longstride.rule.narrow import BLOCK, SCALES


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    if tensor.is_contiguous() or not memory.is_dense(tensor):
        return list(range(tensor.ndim))
    # The stride of a dimension of size 1 means nothing.
    spread = [dim for dim in range(tensor.ndim) if tensor.size(dim) > 1]
    single = [dim for dim in range(tensor.ndim) if dim not in spread]
    return [*single[: 0 in single], *sorted(spread, key=tensor.stride, reverse=True), *single[0 in single :]]


def shape_of(shape: Sequence[int], order: Sequence[int]) -> tuple[int, int]:
    """The number of rows, and their length. A vector is one row."""
    sizes = [shape[dim] for dim in order]
    return (sizes[0], torch.Size(sizes[1:]).numel()) if len(sizes) > 1 else (1, sizes[0])


def blocks_in(length: Any) -> Any:
    return -(-length // BLOCK)


class Piece(NamedTuple):
    """Matching views of some columns: `rows` rows of `length` elements, of which the first has the index `start`."""

    views: dict[str, Tensor]
    rows: int
    length: int
    start: int

    def blocks(self, name: str) -> Tensor:
        """A column in the shape (rows, blocks, elements), with zeros after each row's end."""
        if name.endswith(SCALES):
            return self.views[name][..., None]
        return self._padded(self.views[name])

    def indices(self) -> Tensor:
        """Each element's index in the whole tensor, in 32 bits."""
        device = next(iter(self.views.values())).device
        return self._padded(
            torch.arange(self.start, self.start + self.rows * self.length, device=device).int()
        )

    def write(self, name: str, blocks: Tensor) -> None:
        view = self.views[name]
        view.copy_(
            blocks[..., 0]
            if name.endswith(SCALES)
            else blocks.flatten(1)[:, : self.length].reshape(view.shape)
        )

    def _padded(self, tensor: Tensor) -> Tensor:
        flat = tensor.reshape(self.rows, self.length)
        padded = functional.pad(flat, (0, -self.length % BLOCK)) if self.length % BLOCK else flat
        return padded.reshape(self.rows, -1, BLOCK)


def pieces(columns: Mapping[str, Tensor], order: Sequence[int], limit: int | None) -> Iterator[Piece]:
    """Cut the columns between blocks, into pieces of about `limit` elements. The first has the weight's shape."""
    rows, length = shape_of(next(iter(columns.values())).shape, order)
    if not rows * length:
        return
    laid = {
        name: tensor if name.endswith(SCALES) else tensor.permute(*order) if len(order) > 1 else tensor[None]
        for name, tensor in columns.items()
    }
    if limit is None or length <= limit or not all(each[0].is_contiguous() for each in laid.values()):
        count = rows if limit is None else max(1, limit // length)
        for first in range(0, rows, count):
            views = {name: each[first : first + count] for name, each in laid.items()}
            yield Piece(views, min(count, rows - first), length, first * length)
        return
    for row in range(rows):
        for first in range(0, length, limit):
            views = {}
            for name, each in laid.items():
                unit = BLOCK if name.endswith(SCALES) else 1
                views[name] = each[row].view(1, -1)[:, first // unit : (first + limit) // unit]
            yield Piece(views, 1, min(limit, length - first), row * length + first)
