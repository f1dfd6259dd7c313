"""Makes a step's control vector, which the kernels read.

It holds whether to skip the step, the factor on its gradients, and each group's learning rate. `on_host` fills it in
where the host knows all of these. `Control` does the same on a device, from which the host cannot read the overflow
flag, the gradients' norm or the count of updates without waiting.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.rule.maths import sqrt, where
from longstride.rule.trace import Value

SKIP, FACTOR, NORM, LEARNING_RATES = range(4)
"""Places in the control vector. `NORM` is the gradients' norm before clipping."""

APPLIED, SKIPPED, DROPPED, RETIRED = range(4)
"""Places in `Counts.updates`. An update is dropped if it has no learning rate, or if `RETIRED` is set."""

NUMBER, FLOAT32, FLOAT64, TABLE = range(4)
KIND, VALUE, ADDRESS, START, LAST = range(5)


class LrSource(NamedTuple):
    """Where the device finds one group's learning rate. The first five fields are a row of `Buffers.sources`.

    Attributes:
        kind: `NUMBER`, a tensor of one `FLOAT32` or `FLOAT64`, or a `TABLE` of a schedule's values.
        value: The learning rate itself, or the factor on the value in `tensor`.
        address: The address of `tensor`. It is below 2**53, so float64 holds it exactly.
        start, last: The update that a table starts at, and its last index, which serves all later updates.
    """

    kind: int
    value: float
    address: int = 0
    start: int = 0
    last: int = 0
    tensor: Tensor | None = None


class Buffers(NamedTuple):
    """A plan's memory on one device. The host fills the first three.

    Attributes:
        coefficients: One row for each group.
        sources: One row for each group's learning rate, and a last row whose value is `max_grad_norm`.
        counters: The addresses of the buckets' `counter_slots`.
        control: The control vector.
    """

    coefficients: Tensor
    sources: Tensor
    counters: Tensor
    control: Tensor


class Counts(NamedTuple):
    """An optimizer's counts on a device.

    Attributes:
        updates: How many were applied, skipped and dropped.
        next_lrs: For each group whose learning rate comes from a table, the next update's learning rate.
    """

    updates: Tensor
    next_lrs: Tensor


class Signals(NamedTuple):
    """What may scale or skip a step. Each is None where it does not apply."""

    found_inf: Tensor | None = None
    grad_scale: Tensor | None = None
    grad_squares: Tensor | None = None


def on_host(vector: np.ndarray, lrs: Sequence[Value], signals: Signals, limit: float | None) -> None:
    """Fill in the control vector of a step that is not skipped."""
    scale = 1.0 if signals.grad_scale is None else float(signals.grad_scale)
    # Sorting makes the total independent of the number of threads, and of the zeros of weights without a gradient.
    squares = 0.0 if signals.grad_squares is None else np.sort(signals.grad_squares.numpy()).cumsum()[-1]
    vector[:] = 0.0, *_factor_and_norm(scale, float(squares), limit or 0.0), *lrs


def _factor_and_norm(grad_scale: Value, grad_squares: Value, limit: Value) -> tuple[Value, Value]:
    factor = 1.0 / grad_scale
    norm = sqrt(grad_squares) * factor
    # The inner `where` only keeps Python from dividing by zero.
    return factor * where(norm > limit, limit / where(norm > 0, norm, 1.0), 1.0), norm


class Control:
    """Counts a step and fills in the control vector, with plain torch operations."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def tick(self, counts: Counts, lrs: Sequence[LrSource], signals: Signals) -> None:
        sources, vector, updates = self._buffers.sources, self._buffers.control, counts.updates
        now = [_lr(source, row, updates[APPLIED]) for source, row in zip(lrs, sources, strict=False)]
        from_table = [index for index, source in enumerate(lrs) if source.kind == TABLE]
        dropped = updates[RETIRED] != 0
        for index in from_table:
            dropped = dropped | now[index].isnan()
        never, one = dropped & False, torch.ones_like(now[0])
        overflow = never if signals.found_inf is None else signals.found_inf.to(vector.device).sum() != 0
        skip = overflow | dropped
        updates += torch.stack([~skip, overflow & ~dropped, dropped, never])
        for index in from_table:
            counts.next_lrs[index] = _lr(lrs[index], sources[index], updates[APPLIED])
        scale = one if signals.grad_scale is None else signals.grad_scale.to(one).sum()
        squares = 0 * one if signals.grad_squares is None else signals.grad_squares.sum()
        vector.copy_(torch.stack([skip.to(one), *_factor_and_norm(scale, squares, sources[-1, VALUE]), *now]))

    def follow(self, vector: Tensor) -> None:
        """Take the control vector that another device has made."""
        self._buffers.control.copy_(vector)


def _lr(source: LrSource, row: Tensor, update: Tensor) -> Tensor:
    if source.tensor is None:
        return row[VALUE]
    if source.kind != TABLE:
        return source.tensor.to(row.dtype).reshape(()) * row[VALUE]
    index = (update - source.start).clamp(max=source.last)
    return source.tensor.index_select(0, index[None])[0] * row[VALUE]
