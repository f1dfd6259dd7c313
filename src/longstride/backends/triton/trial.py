"""Tries each kernel on scratch tensors against plain torch before `backend="auto"` trusts it with a model.

This catches a kernel that is wrong on some GPU or release of Triton, and one that cannot be built, as on a
machine without the C compiler that Triton needs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from longstride.backends import precision, upload
from longstride.backends.batch import Batch, Entry, Inputs
from longstride.backends.choice import Chooser
from longstride.backends.control import DeviceControl, Rate, RateTable, Signals, TableRate
from longstride.backends.passes import Variant
from longstride.backends.portable import PortableBatch
from longstride.backends.triton import FusedBatch, source
from longstride.backends.triton.control import FusedControl

# Sizes and offsets: several chunks with a tail, a view that is not aligned, and less than a block.
_SCRATCH = ((2 * source.CHUNK + 1500, 0), (2051, 1), (5, 0))

_faults: dict[tuple[Variant, torch.device], str | None] = {}


def kernel_fault(variant: Variant, coefficients: tuple[float, ...], device: torch.device) -> str | None:
    """What is wrong with a variant's kernels, or None. Only the first call for a variant runs them."""
    if (variant, device) not in _faults:
        _faults[variant, device] = _fault(
            lambda: _step(FusedBatch, variant, coefficients, device),
            lambda: _step(PortableBatch, variant, coefficients, device),
            device,
        )
    return _faults[variant, device]


def control_class(device: torch.device, chooser: Chooser) -> type[DeviceControl]:
    """What makes the control vector for Triton's kernels on `device`."""
    if chooser.requested == "auto" and (fault := _control_fault(device)):
        chooser.fall_back("triton", "the count of updates and the rates", fault)
        return DeviceControl
    return FusedControl


@cache
def _control_fault(device: torch.device) -> str | None:
    return _fault(lambda: _ticks(FusedControl, device), lambda: _ticks(DeviceControl, device), device)


def _fault(
    fused: Callable[[], list[Tensor]], plain: Callable[[], list[Tensor]], device: torch.device
) -> str | None:
    with _waiting_allowed(device):
        expected = plain()
        try:
            results = fused()
        except Exception as error:
            return f"a Triton kernel could not be built or run ({type(error).__name__}: {error})"
        for result, wanted in zip(results, expected, strict=True):
            # A last-place difference in float32 can tip the rounding to a shorter type.
            tolerance = max(1e-4, 2 * torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0.0
            if not torch.allclose(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True):
                return "a Triton kernel disagreed with plain torch on scratch tensors"
    return None


@contextmanager
def _waiting_allowed(device: torch.device) -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _step(
    kind: type[Batch], variant: Variant, coefficients: tuple[float, ...], device: torch.device
) -> list[Tensor]:
    """What one step on the scratch tensors gives."""
    random = np.random.default_rng(0)
    tensors: list[Tensor] = []
    entries = []
    for size, offset in _SCRATCH:
        slots = {}
        for name, dtype in variant.columns:
            # Small, positive state keeps every root real, also that of a mean square less a squared mean.
            low, high = (-2.0, 2.0) if name in ("weight", "grad") else (0.1, 0.3)
            values = random.uniform(low, high, size + offset)
            slots[name] = len(tensors)
            tensors.append(torch.from_numpy(values).to(device, dtype)[offset:])
        entries.append(Entry("a scratch tensor", 0, slots, len(tensors) if variant.counted else None))
        tensors.append(torch.full((), 2.0, dtype=torch.float32, device=device))
    batch = kind(variant, entries, tensors)
    batch.bind(tensors, np.array([tensor.data_ptr() for tensor in tensors]))
    table = upload.to_device(np.array([coefficients], dtype=np.float64), device)
    dtypes = dict(variant.columns)
    results = [batch.grad_squares(table, per_entry=True)] if "grad" in dtypes else []
    if "weight" in dtypes:
        batch.step(Inputs(table, upload.to_device(np.array([0.0, 0.5, 0.25]), device), may_skip=False))
    for entry in entries:
        if precision.REMAINDER in entry.slots:
            weight, remainder = entry.slots["weight"], entry.slots[precision.REMAINDER]
            loaded = {"weight": tensors[weight].float(), precision.REMAINDER: tensors[remainder].int()}
            tensors[remainder] = precision.full_weight(loaded, torch.bfloat16)
    return [*results, batch.sums, *tensors]


def _ticks(kind: type[DeviceControl], device: torch.device) -> list[Tensor]:
    """What a few steps give that use every source of rates and every signal, and run off a table's end."""

    def number(value: float) -> Tensor:
        return torch.full((1,), value, dtype=torch.float32, device=device)

    table = RateTable((0.5, 0.25, 0.125).__getitem__, 1, device)
    table.cover(1)
    rates: list[Rate] = [0.1, number(0.2), number(0.3).double(), TableRate(table, 2.0)]
    squares = torch.arange(300, dtype=torch.float64, device=device)
    clipped, overflowed = (Signals(number(flag), number(4.0), squares, 1.0) for flag in (0.0, 1.0))
    counter = kind(device, len(rates), 1, 0)
    vectors = [counter.tick(rates, signals) for signals in (clipped, overflowed, Signals(), Signals())]
    return [*vectors, counter.counts, counter.next_rates]
