"""The small kernels around the passes, which are the same for every rule, and the one place that launches."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from longstride.backends import batch, control, passes

LANES = tl.constexpr(256)

# Without fused multiply-adds, the wide and the masked loops are sure to round alike.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

_SIZE, _FIRST_BLOCK = map(tl.constexpr, (batch.SIZE, batch.FIRST_BLOCK))
_SKIP, _FACTOR, _RATES = map(tl.constexpr, (passes.SKIP, passes.FACTOR, passes.RATES))
_APPLIED, _SKIPPED, _DROPPED, _RETIRED = map(
    tl.constexpr, (control.APPLIED, control.SKIPPED, control.DROPPED, control.RETIRED)
)
_FLOAT32, _FLOAT64, _TABLE = map(tl.constexpr, (control.FLOAT32, control.FLOAT64, control.TABLE))
_KIND, _VALUE, _ADDRESS, _START, _LAST = map(
    tl.constexpr, (control.KIND, control.VALUE, control.ADDRESS, control.START, control.LAST)
)


def launch(kernel: Any, programs: int, *arguments: Any) -> None:
    """Launch on the device of the first argument."""
    device = arguments[0].device
    # The interpreter computes with NumPy, also on the side of a `where` that is not taken.
    context = np.errstate(all="ignore") if INTERPRETED else nullcontext()
    with context, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **OPTIONS)


@triton.jit(do_not_specialize=["rows"])
def count_step(
    table: tl.tensor, control: tl.tensor, rows: tl.tensor, width: tl.constexpr, column: tl.constexpr
) -> None:
    """Add one to each tensor's counter, unless the step is skipped."""
    row = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    counts = row < tl.where(tl.load(control + _SKIP) == 0, rows, 0)
    counter = tl.load(table + row * width + column, mask=counts, other=0).to(tl.pointer_type(tl.float32))
    tl.store(counter, tl.load(counter, mask=counts, other=0.0) + 1.0, mask=counts)


@triton.jit
def _total(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros([LANES], tl.float64)
    for offset in range(0, count, LANES):
        index = offset + tl.arange(0, LANES)
        total += tl.load(values + index, mask=index < count, other=0.0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["chunks"])
def add_up(
    table: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    chunks: tl.tensor,
    width: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Add up one tensor's partial sums, in a fixed order."""
    tensor = tl.program_id(0).to(tl.int64)
    first = tl.load(table + tensor * width + _FIRST_BLOCK)
    count = ((tl.load(table + tensor * width + _SIZE) + (chunk - 1)) // chunk).to(tl.int32)
    tl.store(sums + 2 * tensor, _total(partials + first, count))
    tl.store(sums + 2 * tensor + 1, _total(partials + chunks + first, count))


@triton.jit
def _rates(rows: tl.tensor, inside: tl.tensor, update: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each group's rate for an update, and whether it comes from a table."""
    kind = tl.load(rows + _KIND, mask=inside, other=0.0)
    value = tl.load(rows + _VALUE, mask=inside, other=0.0)
    address = tl.load(rows + _ADDRESS, mask=inside, other=0.0).to(tl.int64)
    start = tl.load(rows + _START, mask=inside, other=0.0).to(tl.int64)
    index = tl.minimum(update - start, tl.load(rows + _LAST, mask=inside, other=0.0).to(tl.int64))
    is_double = (kind == _FLOAT64) | (kind == _TABLE)
    double = tl.load(address.to(tl.pointer_type(tl.float64)) + index, mask=is_double, other=1.0)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), mask=kind == _FLOAT32, other=1.0)
    return value * double * single.to(tl.float64), kind == _TABLE


@triton.jit(do_not_specialize=["groups", "square_count"])
def tick(
    control: tl.tensor,
    counts: tl.tensor,
    next_rates: tl.tensor,
    sources: tl.tensor,
    groups: tl.tensor,
    found_inf: tl.tensor,
    grad_scale: tl.tensor,
    squares: tl.tensor,
    square_count: tl.tensor,
    lanes: tl.constexpr,
) -> None:
    """`DeviceControl.tick`, in one program. `found_inf`, `grad_scale` and `squares` may be None."""
    group = tl.arange(0, lanes)
    inside = group < groups
    rows = sources + group * (_LAST + 1)
    applied, skipped, dropped = (
        tl.load(counts + _APPLIED),
        tl.load(counts + _SKIPPED),
        tl.load(counts + _DROPPED),
    )
    rates, from_table = _rates(rows, inside, applied)
    drops = (tl.max((from_table & (rates != rates)).to(tl.int32)) != 0) | (tl.load(counts + _RETIRED) != 0)
    skips = drops
    if found_inf is not None:
        skips = drops | (tl.load(found_inf) != 0)
    factor = tl.full([], 1.0, tl.float64)
    if grad_scale is not None:
        factor = factor / tl.load(grad_scale).to(tl.float64)
    if squares is not None:
        norm = tl.sqrt(_total(squares, square_count)) * factor
        limit = tl.load(sources + groups * (_LAST + 1) + _VALUE)
        factor = tl.where(norm > limit, factor * (limit / norm), factor)
    applied += 1 - skips.to(tl.int64)
    following, from_table = _rates(rows, inside, applied)
    # Every thread must have read the counts before one of them writes.
    tl.debug_barrier()
    tl.store(control + _SKIP, skips.to(tl.float64))
    tl.store(control + _FACTOR, factor)
    tl.store(control + _RATES + group, rates, mask=inside)
    tl.store(next_rates + group, following, mask=from_table)
    tl.store(counts + _APPLIED, applied)
    tl.store(counts + _SKIPPED, skipped + skips.to(tl.int64) - drops.to(tl.int64))
    tl.store(counts + _DROPPED, dropped + drops.to(tl.int64))


INTERPRETED = not isinstance(tick, triton.JITFunction)
"""Whether TRITON_INTERPRET=1 was set when these kernels were defined."""
