"""The small kernels around a formula's passes, which are the same for every rule, and how kernels are launched."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.backends import control, protocol

LANES = tl.constexpr(256)

# Without fused multiply-adds, the wide and the masked loops are sure to round alike.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

_SIZE, _FIRST_BLOCK = map(tl.constexpr, (protocol.SIZE, protocol.FIRST_BLOCK))
_SKIP, _FACTOR, _NORM, _RATES = map(
    tl.constexpr, (control.SKIP, control.FACTOR, control.NORM, control.LEARNING_RATES)
)
_APPLIED, _SKIPPED, _DROPPED, _RETIRED = map(
    tl.constexpr, (control.APPLIED, control.SKIPPED, control.DROPPED, control.RETIRED)
)
_FLOAT32, _FLOAT64, _TABLE = map(tl.constexpr, (control.FLOAT32, control.FLOAT64, control.TABLE))
_KIND, _VALUE, _ADDRESS, _START, _LAST = map(
    tl.constexpr, (control.KIND, control.VALUE, control.ADDRESS, control.START, control.LAST)
)


class Launch:
    """A kernel with its number of programs and its last arguments, which stay the same from call to call.

    Triton looks at every argument to pick a compiled kernel, which takes several times as long as the
    launch. So only the first call goes through Triton, and later calls go straight to the kernel that it picked.
    The arguments of a call must therefore keep their dtypes, and be in the kernel's `do_not_specialize` or keep
    their `binary_key`. Without a `device_index`, it runs on the device of the first of `arguments`.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        *arguments: Any,
        device_index: int | None = None,
        options: Mapping[str, Any] = OPTIONS,
    ) -> None:
        self.kernel, self._programs, self._arguments, self._options = kernel, programs, arguments, options
        self._by_address = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
        self._device_index = arguments[0].get_device() if device_index is None else device_index
        self._compiled: Any = None

    def __call__(self, *first: Any) -> None:
        if self._device_index >= 0 and self._device_index != torch.cuda.current_device():
            with torch.cuda.device(self._device_index):
                self(*first)
        elif self._compiled is not None:
            self._compiled(*first, *self._by_address)
        elif self._programs:
            # The interpreter computes with NumPy, also on the side of a `where` that is not taken.
            with np.errstate(all="ignore"):
                compiled = self.kernel[(self._programs,)](*first, *self._arguments, **self._options)
            # The interpreter compiles nothing, and returns None.
            self._compiled = None if compiled is None else compiled[self._programs, 1, 1]


def binary_key(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What Triton looks at in these tensors to pick a kernel: the device's index, then dtypes and alignments."""
    return tensors[0].get_device(), *[(each.dtype, each.data_ptr() % 16 == 0) for each in tensors]


def cached_launches(kernel: Any, options: Mapping[str, Any] = OPTIONS) -> Callable[..., Launch]:
    """Make a function `(binary_key, programs, *last_arguments) -> Launch`, for a kernel whose tensors change."""

    @lru_cache(maxsize=1024)
    def launch_for(key: tuple[Any, ...], programs: int, *arguments: Any) -> Launch:
        return Launch(kernel, programs, *arguments, device_index=key[0], options=options)

    return launch_for


@triton.jit(do_not_specialize=["count"])
def count_steps(counters: tl.tensor, count: tl.tensor, control: tl.tensor) -> None:
    """`tick`'s work on the step counters, for a device that takes its control vector from another."""
    _advance(counters, tl.where(tl.load(control + _SKIP) == 0, count, 0))


@triton.jit
def _advance(counters: tl.tensor, count: tl.tensor) -> None:
    """Add one to each of the counters at these addresses. A weight without a gradient has a negative address."""
    for offset in range(0, count, LANES):
        index = offset + tl.arange(0, LANES)
        address = tl.load(counters + index, mask=index < count, other=0)
        counter, counts = address.to(tl.pointer_type(tl.float32)), address > 0
        tl.store(counter, tl.load(counter, mask=counts, other=0.0) + 1.0, mask=counts)


@triton.jit
def _total(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros([LANES], tl.float64)
    for offset in range(0, count, LANES):
        index = offset + tl.arange(0, LANES)
        total += tl.load(values + index, mask=index < count, other=0.0)
    return tl.sum(total)


@triton.jit
def larger(total: tl.tensor, term: tl.tensor) -> tl.tensor:
    return tl.where((term > total) | (term != term), term, total)


@triton.jit
def largest(values: tl.tensor) -> tl.tensor:
    """`tl.max` passes over a NaN. The sum is NaN if there is any, and otherwise a zero."""
    is_nan = values != values
    return tl.max(tl.where(is_nan, float("-inf"), values)) + tl.sum(tl.where(is_nan, values, 0.0))


@triton.jit
def nearest_bfloat16(value: tl.tensor) -> tl.tensor:
    """Rounding up a NaN with every payload bit set, as GPUs make them, would carry into the sign."""
    whole = tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True))
    return ((whole + 0x7FFF + ((whole >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _maximum(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.full([LANES], float("-inf"), tl.float64)
    for offset in range(0, count, LANES):
        index = offset + tl.arange(0, LANES)
        total = larger(total, tl.load(values + index, mask=index < count, other=float("-inf")))
    return largest(total)


@triton.jit(do_not_specialize=["chunks"])
def add_up(
    table: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    chunks: tl.tensor,
    width: tl.constexpr,
    chunk: tl.constexpr,
    total_count: tl.constexpr,
    maxima_from: tl.constexpr,
    sums_from: tl.constexpr,
    end: tl.constexpr,
) -> None:
    """Combine one tensor's partial results of one pass, in a fixed order."""
    tensor = tl.program_id(0).to(tl.int64)
    first = tl.load(table + tensor * width + _FIRST_BLOCK)
    count = ((tl.load(table + tensor * width + _SIZE) + (chunk - 1)) // chunk).to(tl.int32)
    for column in tl.static_range(maxima_from, sums_from):
        tl.store(totals + total_count * tensor + column, _maximum(partials + column * chunks + first, count))
    for column in tl.static_range(sums_from, end):
        tl.store(totals + total_count * tensor + column, _total(partials + column * chunks + first, count))


@triton.jit
def _lrs(rows: tl.tensor, inside: tl.tensor, update: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each group's learning rate for an update, and whether it comes from a table."""
    kind = tl.load(rows + _KIND, mask=inside, other=0.0)
    value = tl.load(rows + _VALUE, mask=inside, other=0.0)
    address = tl.load(rows + _ADDRESS, mask=inside, other=0.0).to(tl.int64)
    start = tl.load(rows + _START, mask=inside, other=0.0).to(tl.int64)
    index = tl.minimum(update - start, tl.load(rows + _LAST, mask=inside, other=0.0).to(tl.int64))
    is_double = (kind == _FLOAT64) | (kind == _TABLE)
    double = tl.load(address.to(tl.pointer_type(tl.float64)) + index, mask=is_double, other=1.0)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), mask=kind == _FLOAT32, other=1.0)
    return value * double * single.to(tl.float64), kind == _TABLE


_CHANGING = ["counts", "next_lrs", "found_inf", "grad_scale", "squares", "square_count"]


@triton.jit(do_not_specialize=[*_CHANGING, "groups", "counter_count"])
def tick(
    counts: tl.tensor,
    next_lrs: tl.tensor,
    found_inf: tl.tensor,
    grad_scale: tl.tensor,
    squares: tl.tensor,
    square_count: tl.tensor,
    control: tl.tensor,
    sources: tl.tensor,
    groups: tl.tensor,
    counters: tl.tensor,
    counter_count: tl.tensor,
    lanes: tl.constexpr,
) -> None:
    """`Control.tick` in one program, which also advances the weights' step counters."""
    group = tl.arange(0, lanes)
    inside = group < groups
    rows = sources + group * (_LAST + 1)
    applied = tl.load(counts + _APPLIED)
    skipped = tl.load(counts + _SKIPPED)
    dropped = tl.load(counts + _DROPPED)
    lrs, from_table = _lrs(rows, inside, applied)
    drops = (tl.max((from_table & (lrs != lrs)).to(tl.int32)) != 0) | (tl.load(counts + _RETIRED) != 0)
    skips = drops | (tl.load(found_inf) != 0)
    factor = tl.full([], 1.0, tl.float64) / tl.load(grad_scale).to(tl.float64)
    norm = tl.sqrt(_total(squares, square_count)) * factor
    limit = tl.load(sources + groups * (_LAST + 1) + _VALUE)
    factor = tl.where(norm > limit, factor * (limit / norm), factor)
    _advance(counters, tl.where(skips, 0, counter_count))
    applied += 1 - skips.to(tl.int64)
    following, from_table = _lrs(rows, inside, applied)
    # Every thread must have read the counts before one of them writes.
    tl.debug_barrier()
    tl.store(control + _SKIP, skips.to(tl.float64))
    tl.store(control + _FACTOR, factor)
    tl.store(control + _NORM, norm)
    tl.store(control + _RATES + group, lrs, mask=inside)
    tl.store(next_lrs + group, following, mask=from_table)
    tl.store(counts + _APPLIED, applied)
    tl.store(counts + _SKIPPED, skipped + skips.to(tl.int64) - drops.to(tl.int64))
    tl.store(counts + _DROPPED, dropped + drops.to(tl.int64))


INTERPRETED = not isinstance(tick, triton.JITFunction)
"""Whether TRITON_INTERPRET=1 was set when these kernels were defined."""
