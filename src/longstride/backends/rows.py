"""A tensor as rows of blocks, for quantised state. Kernels read it in memory order, and so does this torch code."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longstride.backends import memory
from longstride.rule.quantisation import BLOCK, SCALES


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    if tensor.is_contiguous() or not memory.is_dense(tensor):
        return list(range(tensor.ndim))
    # The stride of a dimension of size 1 means nothing.
    spread = [dim for dim in range(tensor.ndim) if tensor.size(dim) > 1]
    single = [dim for dim in range(tensor.ndim) if dim not in spread]
    # A first dimension of size 1 stays first, so that the tensor is one row.
    first = 1 if 0 in single else 0
    return [*single[:first], *sorted(spread, key=tensor.stride, reverse=True), *single[first:]]


def shape_of(shape: Sequence[int], order: Sequence[int]) -> tuple[int, int]:
    """The number of rows, and their length. A vector is one row."""
    sizes = [shape[dim] for dim in order]
    return (sizes[0], torch.Size(sizes[1:]).numel()) if len(sizes) > 1 else (1, sizes[0])


def blocks_in(length: Any) -> Any:
    return -(-length // BLOCK)


class BlockSlice(NamedTuple):
    """Matching views of a weight's tensors: `rows` rows of `length` elements, from the element `start` on."""

    views: dict[str, Tensor]
    rows: int
    length: int
    start: int

    def blocks(self, name: str) -> Tensor:
        """One of the views in the shape (rows, blocks, elements), with zeros after each row's end."""
        if name.endswith(SCALES):
            return self.views[name][..., None]
        return self._padded(self.views[name])

    def indices(self) -> Tensor:
        """Each element's index in the whole tensor, in 32 bits."""
        device = next(iter(self.views.values())).device
        stop = self.start + self.rows * self.length
        return self._padded(torch.arange(self.start, stop, device=device).int())

    def inside(self) -> Tensor:
        """False for the padding."""
        return self._padded(
            next(iter(self.views.values())).new_ones(self.rows * self.length, dtype=torch.bool)
        )

    def write(self, name: str, blocks: Tensor) -> None:
        view = self.views[name]
        values = blocks[..., 0] if name.endswith(SCALES) else blocks.flatten(1)[:, : self.length]
        view.copy_(values.reshape(view.shape))

    def _padded(self, tensor: Tensor) -> Tensor:
        flat = tensor.reshape(self.rows, self.length)
        padded = functional.pad(flat, (0, -self.length % BLOCK)) if self.length % BLOCK else flat
        return padded.reshape(self.rows, -1, BLOCK)


def slices(columns: Mapping[str, Tensor], order: Sequence[int], limit: int | None) -> Iterator[BlockSlice]:
    """Cut tensors between blocks, into slices of about `limit` elements. The first tensor has the weight's shape."""
    rows, length = shape_of(next(iter(columns.values())).shape, order)
    if not rows * length:
        return
    in_order = {
        name: tensor if name.endswith(SCALES) else tensor.permute(*order) if len(order) > 1 else tensor[None]
        for name, tensor in columns.items()
    }
    if limit is None or length <= limit or not all(each[0].is_contiguous() for each in in_order.values()):
        count = rows if limit is None else max(1, limit // length)
        for first in range(0, rows, count):
            views = {name: each[first : first + count] for name, each in in_order.items()}
            yield BlockSlice(views, min(count, rows - first), length, first * length)
        return
    for row in range(rows):
        for first in range(0, length, limit):
            views = {}
            for name, each in in_order.items():
                unit = BLOCK if name.endswith(SCALES) else 1
                views[name] = each[row].view(1, -1)[:, first // unit : (first + limit) // unit]
            yield BlockSlice(views, 1, min(limit, length - first), row * length + first)
