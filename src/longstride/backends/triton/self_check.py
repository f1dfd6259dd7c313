"""Compares a step on scratch tensors with plain torch, before `backend="auto"` trusts kernels with a model.

The kernels are generated for each formula and dtype, so most have never run on the user's GPU
and release of Triton. This catches a kernel that is wrong there, and a kernel that cannot be built, as on a
machine without the C compiler that Triton needs.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.backends import rows
from longstride.backends.control import LEARNING_RATES, TABLE, Buffers, Counts, LrSource, Signals
from longstride.backends.memory import to_device, waiting_allowed
from longstride.backends.portable import PortableBucket
from longstride.backends.protocol import COUNTER, NO_GRAD, STEP, Bucket, Entry, MatrixKernels, plain_product
from longstride.rule import codecs, quantisation
from longstride.rule.matrices import DIRECTION
from longstride.rule.passes import KernelSpec

# Shapes and offsets: several chunks with a tail, a view that is not aligned, and two tensors of less than a block.
_SCRATCH = (((559, 32), 0), ((7, 293), 1), ((1, 5), 0), ((1, 5), 0))

_faults: dict[tuple[KernelSpec, torch.device], str | None] = {}


def fault(
    fused: type[Bucket], spec: KernelSpec, coefficients: Sequence[float], device: torch.device
) -> str | None:
    """What is wrong with the kernels for `spec`, or None. Only the first call for a spec runs them."""
    if (spec, device) not in _faults:
        # The rounding of a direction carries over into the weights.
        least = max(1e-4, torch.finfo(dict(spec.tensors).get(DIRECTION, torch.float32)).eps)
        run = partial(_two_steps, spec=spec, coefficients=coefficients, device=device)
        with waiting_allowed(device):
            _faults[spec, device] = _compare(run, fused, PortableBucket, least)
    return _faults[spec, device]


@cache
def matrix_fault(fused: MatrixKernels, device: torch.device) -> str | None:
    """What is wrong with these kernels, or None. The product is tried on wide, tall and square operands."""

    def results(kernels: MatrixKernels) -> list[Tensor]:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        source = torch.from_numpy(np.random.default_rng(0).normal(0, 1, (2, 144, 208))).to(device, dtype)
        wide, back = torch.empty_like(source, dtype=torch.float16), torch.empty_like(source)
        kernels.cast(source, wide, to_device(np.array([[[17.0]], [[19.0]]]), device))
        kernels.cast(wide, back)
        tall, gram = wide.mT.contiguous().mT, plain_product(wide, wide.mT)
        operands = [(wide, wide.mT), (tall, tall.mT), (gram, gram, gram, 0.5, -0.25)]
        norms = kernels.norms(source) if kernels.norms else source.double().norm(dim=(1, 2), keepdim=True)
        return [wide, back, norms, *(kernels.product(*each) for each in operands)]

    with waiting_allowed(device), torch.autocast(device.type, enabled=False):
        # Twice, since only a kernel's first launch goes through Triton.
        return _compare(lambda kernels: results(kernels) + results(kernels), fused, MatrixKernels(), 1e-4)


def _compare(run: Callable[[Any], list[Tensor]], fused: Any, plain: Any, least: float) -> str | None:
    expected = run(plain)
    try:
        results = run(fused)
    except Exception as error:
        return f"a Triton kernel could not be built or run ({type(error).__name__}: {error})"
    for result, wanted in zip(results, expected, strict=True):
        # A last-place difference in float32 can tip the rounding to a shorter type.
        tolerance = max(least, 2 * torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0.0
        if wanted.itemsize == 1 and (result != wanted).sum() <= 1 + wanted.numel() // 100:
            continue
        if not torch.allclose(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True):
            return "a Triton kernel disagreed with plain torch on scratch tensors"
    return None


def _two_steps(
    kind: type[Bucket], spec: KernelSpec, coefficients: Sequence[float], device: torch.device
) -> list[Tensor]:
    """Return every result of a skipped step and then a real step, which is launched as all later steps are."""
    entries, tensors, addresses = _scratch(spec, device)
    bucket = kind(spec, entries, [count * length for (count, length), _ in _SCRATCH], device)
    table = bucket.table.copy()
    table[:, COUNTER:] = addresses[bucket.slots]
    lrs = to_device(np.array([0.5, 0.25, 0.125]), device)
    source = LrSource(TABLE, 0.5, lrs.data_ptr(), 0, 2, lrs)
    sources = np.array([source[:5], [0, 100.0, 0, 0, 0]])
    counters, vector = addresses[bucket.counter_slots], np.zeros(LEARNING_RATES + 1)
    arrays = np.array([coefficients], float), sources, counters, vector
    buffers = Buffers(*(to_device(array, device) for array in arrays))
    counts = Counts(to_device(np.array([1, 0, 0, 0]), device), to_device(np.zeros(1), device))
    bucket.attach(buffers, to_device(table, device))
    bucket.bind(tensors)
    control, dtypes, results = kind.control(buffers), dict(spec.tensors), []
    for overflowed in (1.0, 0.0):
        results = [bucket.grad_squares(per_entry=True)] if "grad" in dtypes else []
        if "weight" in dtypes:
            flags = to_device(np.array([overflowed, 2.0], np.float32), device)
            control.tick(counts, [source], Signals(*flags, *results))
            bucket.run(may_skip=True)
    for entry in entries:
        if codecs.REMAINDER in entry.slots:
            slot = entry.slots[codecs.REMAINDER]
            tensors[slot] = codecs.exchanged(tensors[entry.leading], codecs.REMAINDER, tensors[slot])
    # Nothing reads the totals of the last entry, which has no gradient.
    results += [*counts, buffers.control, bucket.totals[:-1]]
    return results + [each for each in tensors if each is not None]


def _scratch(spec: KernelSpec, device: torch.device) -> tuple[list[Entry], list[Any], np.ndarray]:
    """Make entries, their tensors and the tensors' addresses. The last entry has no gradient, if the rule takes any."""
    random, entries = np.random.default_rng(0), []
    tensors: list[Any] = []
    for (count, length), offset in _SCRATCH:
        names = [*spec.columns, STEP] if spec.counted else spec.columns
        slots = {name: len(tensors) + at for at, name in enumerate(names)}
        entries.append(
            Entry("scratch", 0, 0, slots, count * length, spec.scalars, None, spec.quantised, length, -length)
        )
        for name, dtype in spec.tensors:
            # Small, positive state keeps every root real, also the root of a mean square less a squared mean.
            low, high = (-2.0, 2.0) if name in ("weight", "grad") else (0.1, 0.3)
            width = length
            if name.endswith(quantisation.CODES):
                low, high = 100, 127
            elif name.endswith(quantisation.SCALES):
                low, high, width = 124, 126, rows.blocks_in(length)
            values = torch.from_numpy(random.uniform(low, high, count * width + offset)).to(device, dtype)
            tensors.append(values[offset:].view(count, width))
        tensors += [torch.full((), 0.25, dtype=spec.compute_dtype, device=device) for _ in spec.scalars]
        if spec.counted:
            tensors.append(torch.full((), 2.0, dtype=torch.float32, device=device))
    addresses = np.array([tensor.data_ptr() for tensor in tensors])
    if "grad" in (slots := entries[-1].slots):
        tensors[slots["grad"]], addresses[list(slots.values())] = None, NO_GRAD
    return entries, tensors, addresses
