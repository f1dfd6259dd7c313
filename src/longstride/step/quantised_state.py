"""Quantised state: which weights get it, and how it is made and converted. `rule/quantisation.py` has the formats."""

import math
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from longstride.backends import rows
from longstride.rule import codecs
from longstride.rule.quantisation import BLOCK, CODES, HALFWAY, SCALES, Blocks
from longstride.step import shards
from longstride.step.pieces import container_of, piece_of
from longstride.step.shard_slices import slices_by_rank

ORDER = "block_order"
"""The key of a number that lists the weight's dimensions in their order in memory when its blocks were cut. Each
dimension has two digits, counted from 01. The weight may have another order by the time that the state is used."""

# Smaller tensors, such as norms and biases, hold little of a model, and keep float32 state. Sharding would cut a
# vector's blocks, so vectors of the usual sizes keep float32 too. Their format then fits any number of ranks.
_SMALLEST, _SMALLEST_VECTOR = 1 << 12, 1 << 16
_ELEMENTS_AT_ONCE = 1 << 20


def storage_of(param: Any, asked: str) -> tuple[str, str | None]:
    """The dtype in which a weight's state is kept, and any reason to warn that it is not the dtype `asked` for.

    This depends on the whole parameter, and not on the shard that a rank has. For a piece of a flat partition,
    it depends on the partition, whose state it views.
    """
    param = container_of(param)
    if asked == "float32" or param.numel() < (_SMALLEST if param.ndim > 1 else _SMALLEST_VECTOR):
        return "float32", None
    if codecs.compute_dtype(param.dtype) != torch.float32:
        return "float32", f"it is {param.dtype}, whose state keeps that precision"
    if shards.local(param).device.type == "xla":
        return "float32", "XLA cannot take the bits of a float on its device"
    if asked == "int8" and not _shards_keep_blocks(param):
        return "bfloat16", f"its shards would cut through the blocks of {BLOCK} that share a scale"
    return asked, None


def _shards_keep_blocks(param: Any) -> bool:
    if not shards.is_dtensor(param):
        return True
    parts = [1] * param.ndim
    if rows.order_of(shards.local(param))[0] != 0:
        return False
    for axis, placement in enumerate(param.placements):
        if hasattr(placement, "dim"):
            parts[placement.dim] *= param.device_mesh.size(axis)
    if param.ndim == 1 or math.prod(parts[2:]) > 1:
        return math.prod(parts) == 1
    return parts[1] == 1 or (
        param.size(1) % parts[1] == 0 and math.prod(param.shape[1:]) % (parts[1] * BLOCK) == 0
    )


def row_length(param: Tensor) -> int:
    """The length of a row in this rank's part of a weight."""
    local = shards.local(param)
    return max(1, rows.shape_of(local.shape, rows.order_of(local))[1])


def seed_offset(param: Any, position: int) -> int:
    """Where a weight's random bits start. A shard of whole rows gets the bits that it would in the whole tensor."""
    first = 0
    if (piece := piece_of(param)) is not None:
        first = piece.elements.start
    elif (sharding := shards.sharding_of(param)) is not None:
        mesh = sharding.mesh
        found = slices_by_rank(tuple(param.shape), tuple(mesh.shape), tuple(param.placements))
        rank = mesh.mesh.flatten().tolist().index(mesh.get_rank())
        for size, indices in zip(param.shape, found[rank] if found else (), strict=False):
            first = first * size + indices.start
    return (zlib.crc32(position.to_bytes(8, "little")) + first + 2**31) % 2**32 - 2**31


def order_number(param: Tensor) -> int:
    return int("".join(f"{dim + 1:02d}" for dim in rows.order_of(shards.local(param))))


def filled(param: Tensor, name: str, initial: float, is_square: bool) -> dict[str, Any]:
    """The codes, the scales and the order of a value that is `initial` everywhere."""
    codec = Blocks(name, dtype := torch.uint8 if is_square else torch.int8)
    stored = codec.store(torch.full((1,), initial, dtype=torch.float32, device="cpu"), HALFWAY)
    codes, scales = torch.full_like(param, int(stored[codec.codes]), dtype=dtype), empty_scales(param)
    shards.local(scales).fill_(int(stored[codec.scales]))
    return {codec.codes: codes, codec.scales: scales, ORDER: order_number(param)}


def empty_scales(param: Any) -> Tensor:
    """The scales have as many rows as the weight, so they can be sharded as the weight is."""

    def shape_for(tensor: Tensor) -> torch.Size:
        count, length = rows.shape_of(tensor.shape, rows.order_of(shards.local(param)))
        return torch.Size((count, rows.blocks_in(length)))

    scales = shards.local(param).new_empty(shape_for(shards.local(param)), dtype=torch.uint8)
    if not shards.is_dtensor(param):
        return scales
    whole = {"shape": shape_for(param), "stride": (shape_for(param)[1], 1)}
    kind = sys.modules["torch.distributed.tensor"].DTensor
    return kind.from_local(scales, param.device_mesh, param.placements, **whole)


def encoded(param: Tensor, name: str, value: Tensor, is_square: bool) -> dict[str, Any]:
    """The codes, the scales and the order that are nearest to `value`, which is sharded as `param` is."""
    entries = filled(param, name, 0.0, is_square)
    codec = Blocks(name, entries[name + CODES].dtype)
    local = {key: shards.local(each) for key, each in ({name: value} | entries).items() if key != ORDER}
    for chunk in rows.slices(local, rows.order_of(shards.local(param)), _ELEMENTS_AT_ONCE):
        for key, stored in codec.store(chunk.blocks(name).float(), HALFWAY).items():
            chunk.write(key, stored)
    return entries


def checked(
    param: Tensor, label: str, name: str, state: Mapping[str, Any]
) -> tuple[Tensor, Tensor, list[int]]:
    """The codes, the scales and the order of the blocks. Raises unless they fit each other and `param`."""
    codes, scales = state.get(name + CODES), state.get(name + SCALES)
    if not (isinstance(codes, Tensor) and isinstance(scales, Tensor)):
        raise ValueError(f"The state of {label} is damaged: {name!r} needs both its codes and its scales.")
    if codes.dtype not in (torch.int8, torch.uint8) or scales.dtype != torch.uint8:
        raise TypeError(
            f"The 8-bit state {name!r} of {label} has been cast to {codes.dtype} and {scales.dtype}."
        )
    digits = str(state.get(ORDER)).zfill(2 * param.ndim)
    order = [int(digits[at : at + 2]) - 1 for at in range(0, len(digits), 2)] if digits.isdecimal() else []
    if sorted(order) != list(range(param.ndim)):
        raise ValueError(f"The state of {label} is damaged: its {ORDER} is {state.get(ORDER)!r}.")
    count, length = rows.shape_of(param.shape, order)
    if (codes.shape, scales.shape) != (param.shape, (count, rows.blocks_in(length))):
        raise ValueError(
            f"The 8-bit state {name!r} of {label} has codes of shape {tuple(codes.shape)} and scales of shape "
            f"{tuple(scales.shape)}, but the parameter has shape {tuple(param.shape)}."
        )
    return codes, scales, order


def decoded(param: Tensor, label: str, name: str, state: Mapping[str, Any]) -> Tensor:
    """A value in float32, whole or in shards as its codes are."""
    codes, scales, order = checked(param, label, name, state)
    if shards.is_dtensor(codes):
        if order != sorted(order) and shards.local(codes).shape[1:] != codes.shape[1:]:
            raise ValueError(
                f"The 8-bit state of {label} is from another memory format. Load it whole, and not in shards."
            )
        scales = shards.distributed_like(scales, codes, f"The state {name + SCALES!r} of {label}")
    codec, value = Blocks(name, codes.dtype), torch.empty_like(codes, dtype=torch.float32)
    tensors = {name: value, codec.codes: codes, codec.scales: scales}
    local = {key: shards.local(each).to(shards.local(value).device) for key, each in tensors.items()}
    for chunk in rows.slices(local, order, _ELEMENTS_AT_ONCE):
        chunk.write(name, codec.load({key: chunk.blocks(key).int() for key in (codec.codes, codec.scales)}))
    return value
