"""Triton's `MatrixKernels`, for stacks of matrices.

The product takes float16, and computes only one triangle of its symmetric result. The norms and the cast are here
because torch's own kernels for mixed dtypes move one element at a time.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.backends.protocol import plain_cast, plain_product
from longstride.backends.triton.kernels import binary_key, cached_launches

_TILE, _DEPTH = 128, 64
_BLOCK = 4096
_FAR = tl.constexpr(2.0**64)


@triton.jit(do_not_specialize=["alpha", "beta", "tiles"])
def triangle(
    left: tl.tensor,
    right: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    side: tl.tensor,
    depth: tl.tensor,
    tiles: tl.tensor,
    row_stride: tl.tensor,
    depth_stride: tl.tensor,
    adds: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """One program for each tile on or below the diagonal of each matrix. It also stores the tile's mirror image."""
    matrix, index = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    # Row i of the triangle starts at index i·(i + 1)/2. The extra half keeps an approximate root on the right side.
    i = ((tl.sqrt(8.0 * index + 5.0) - 1.0) * 0.5).to(tl.int32)
    j = index - i * (i + 1) // 2
    rows, columns, along = i * tile + tl.arange(0, tile), j * tile + tl.arange(0, tile), tl.arange(0, step)
    has_row, has_column = rows < side, columns < side

    start = matrix * side * depth
    lefts = left + start + rows[:, None] * row_stride + along[None, :] * depth_stride
    # In memory, `right` is `left` itself or a symmetric matrix, so the same strides give its columns.
    rights = right + start + columns[None, :] * row_stride + along[:, None] * depth_stride
    total = tl.zeros([tile, tile], tl.float32)
    for offset in range(0, depth, step):
        is_inside = along < depth - offset
        some_left = tl.load(lefts, mask=has_row[:, None] & is_inside[None, :], other=0.0)
        some_right = tl.load(rights, mask=is_inside[:, None] & has_column[None, :], other=0.0)
        total = tl.dot(some_left, some_right, total)
        lefts += step * depth_stride
        rights += step * depth_stride

    start, is_wanted = matrix * side * side, has_row[:, None] & has_column[None, :]
    places = start + rows[:, None] * side + columns[None, :]
    total *= alpha
    if adds:
        total += beta * tl.load(added + places, mask=is_wanted, other=0.0).to(tl.float32)
    result = total.to(tl.float16)
    if i == j:
        # Reading a symmetric operand as its transpose needs it to be symmetric to the last bit. With only
        # rounding errors between the triangles, the Gram form of Newton-Schulz is off by 10%.
        result = tl.where(rows[:, None] >= columns[None, :], result, tl.trans(result))
    tl.store(out + places, result, mask=is_wanted)
    if i != j:
        mirrored = start + columns[:, None] * side + rows[None, :]
        tl.store(out + mirrored, tl.trans(result), mask=has_column[:, None] & has_row[None, :])


@triton.jit(do_not_specialize=["blocks"])
def measure(
    source: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    source_stride: tl.tensor,
    block: tl.constexpr,
) -> None:
    """One program for each block of each matrix. No square of a float32 overflows or underflows in float64."""
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    index = (tl.program_id(0) % blocks).to(tl.int64) * block + tl.arange(0, block)
    values = tl.load(source + matrix * source_stride + index, mask=index < size, other=0.0).to(tl.float32)
    wide = values.to(tl.float64)
    tl.store(out + tl.program_id(0), tl.sqrt(tl.sum(wide * wide)))


@triton.jit(do_not_specialize=["blocks"])
def convert(
    source: tl.tensor,
    divisors: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    source_stride: tl.tensor,
    out_stride: tl.tensor,
    divides: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program for each block of each matrix."""
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    index = (tl.program_id(0) % blocks).to(tl.int64) * block + tl.arange(0, block)
    values = tl.load(source + matrix * source_stride + index, mask=index < size, other=0.0).to(tl.float32)
    if divides:
        # A divisor may lie outside float32's range. A power of two brings it inside, and rounds nothing.
        divisor = tl.load(divisors + matrix).to(tl.float64)
        shift = tl.where(divisor > _FAR, 1.0 / _FAR, tl.where(divisor < 1.0 / _FAR, _FAR, 1.0))
        values = tl.div_rn(values * shift.to(tl.float32), (divisor * shift.to(tl.float64)).to(tl.float32))
    tl.store(out + matrix * out_stride + index, values.to(out.dtype.element_ty), mask=index < size)


_triangle = cached_launches(triangle, {"num_warps": 4, "num_stages": 3})
_measure, _convert = cached_launches(measure), cached_launches(convert)


@cache
def _reaches_tensor_cores(device: torch.device) -> bool:
    """Below sm_80, as on a T4 or a V100, only torch's product uses the tensor cores, so it is the quicker product."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def product(
    left: Tensor, right: Tensor, added: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    count, side, depth = left.shape
    # A single tile has no other triangle to save, and the kernel's offsets within a matrix have 32 bits.
    if side <= _TILE or side * depth >= 1 << 31 or not _reaches_tensor_cores(left.device):
        return plain_product(left, right, added, alpha, beta)
    out = left.new_empty(count, side, side)
    tensors = left, right, out if added is None else added, out
    across = -(-side // _TILE)
    tiles = across * (across + 1) // 2
    numbers = side, depth, tiles, *left.stride()[1:], added is not None, _TILE, _DEPTH
    _triangle(binary_key(tensors), count * tiles, *numbers)(*tensors, float(alpha), float(beta))
    return out


def cast(source: Tensor, out: Tensor, divisors: Tensor | None = None) -> None:
    if torch.float64 in (source.dtype, out.dtype):
        return plain_cast(source, out, divisors)
    tensors = source, source if divisors is None else divisors, out
    count, rows, columns = source.shape
    blocks = -(-rows * columns // _BLOCK)
    numbers = rows * columns, blocks, source.stride(0), out.stride(0), divisors is not None, _BLOCK
    return _convert(binary_key(tensors), count * blocks, *numbers)(*tensors)


def norms(source: Tensor) -> Tensor:
    count, rows, columns = source.shape
    blocks = -(-rows * columns // _BLOCK)
    of_blocks = source.new_empty((count, 1, blocks), dtype=torch.float64)
    tensors = source, of_blocks
    _measure(binary_key(tensors), count * blocks, rows * columns, blocks, source.stride(0), _BLOCK)(*tensors)
    return torch.linalg.vector_norm(of_blocks, dim=2, keepdim=True)
