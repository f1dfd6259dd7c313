"""Makes a step's control vector: whether to skip it, the factor on its gradients, and each group's rate.

Where the host knows all of these, `on_host` is enough. `DeviceControl` does the same where the overflow flag,
the gradient norm or the count of updates is on a device that must not be waited for.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride._values import as_number
from longstride.backends import upload
from longstride.backends.rule import Value, scalar_dtype, sqrt, where

APPLIED, SKIPPED, DROPPED, RETIRED = range(4)
"""Places in `DeviceControl.counts`. An update is dropped if it has no rate, or if `RETIRED` is set."""

NUMBER, FLOAT32, FLOAT64, TABLE = range(4)
KIND, VALUE, ADDRESS, START, LAST = range(5)
"""A row of the table of sources: how to find one group's rate. The last row's value is `max_grad_norm`."""

_LOOK_AHEAD = 1 << 17
_LONGEST_WHOLE_SCHEDULE = 1 << 20


class Signals(NamedTuple):
    """What may scale or skip a step. Each is None where it does not apply."""

    found_inf: Tensor | None = None
    grad_scale: Tensor | None = None
    grad_squares: Tensor | None = None
    max_grad_norm: float | None = None


def gradient_factor(grad_scale: Value, grad_squares: Value, max_grad_norm: Value) -> Value:
    factor = 1.0 if grad_scale is None else 1.0 / grad_scale
    if grad_squares is None:
        return factor
    norm = sqrt(grad_squares) * factor
    # The inner `where` only keeps Python from dividing by zero.
    return factor * where(norm > max_grad_norm, max_grad_norm / where(norm > 0, norm, 1.0), 1.0)


def on_host(rates: Sequence[float | Tensor], signals: Signals) -> Tensor:
    """The control vector of a step that is not skipped."""
    scale = None if signals.grad_scale is None else float(signals.grad_scale)
    # NumPy's sum, unlike torch's, does not depend on the number of threads.
    squares = None if signals.grad_squares is None else float(signals.grad_squares.numpy().sum())
    return torch.from_numpy(np.array([0.0, gradient_factor(scale, squares, signals.max_grad_norm), *rates]))


class RateTable:
    """A schedule's values on a device, from update `start` on.

    Attributes:
        holds: Whether the last value is also that of every later update.
        failed: Whether the schedule raised an error, or gave no finite number, for the update after the last.
    """

    def __init__(self, schedule: Callable[[int], float], start: int, device: torch.device) -> None:
        self._schedule, self._device, self.start = schedule, device, start
        self._rates = np.zeros(0)
        self.holds = self.failed = False

    @property
    def end(self) -> int:
        return self.start + len(self._rates)

    @property
    def last(self) -> int:
        """The place in `values` that serves every later update: the last rate if it holds, else a NaN."""
        return len(self._rates) - self.holds

    def cover(self, update: int) -> None:
        """Make the table reach well past `update`, and to the schedule's end if that is in sight."""
        if self.holds or self.failed or update + _LOOK_AHEAD // 2 < self.end:
            return
        known: Any = getattr(self._schedule, "_constant_from", lambda: None)()
        settles = math.inf if known is None else known
        whole = settles < update + _LONGEST_WHOLE_SCHEDULE
        rates = []
        for step in range(self.end, max(math.ceil(settles), self.end) + 1 if whole else update + _LOOK_AHEAD):
            if not math.isfinite(rate := rate_or_nan(self._schedule, step)):
                self.failed = True
                break
            rates.append(rate)
        self.holds = whole and not self.failed
        self._rates = np.append(self._rates, rates)
        self.values = upload.to_device(np.append(self._rates, math.nan), self._device)

    def at(self, update: Tensor) -> Tensor:
        """The rate of an update; NaN past the end."""
        index = (update - self.start).clamp(max=self.last)
        return self.values.index_select(0, index[None])[0]


def rate_or_nan(schedule: Callable[[int], float], update: int) -> float:
    """For looking ahead: a schedule may end with the run, so its error counts only when the update comes."""
    try:
        rate = schedule(update)
    except Exception:
        return math.nan
    number = rate if type(rate) is float else as_number(rate)
    return math.nan if number is None else number


class TableRate(NamedTuple):
    table: RateTable
    scale: float


Rate = float | Tensor | TableRate


class DeviceControl:
    """Counts updates on a device and makes the control vector there, with plain torch operations.

    Attributes:
        counts: See `APPLIED`.
        next_rates: For each group whose rate comes from a table, that of the next update.
    """

    def __init__(self, device: torch.device, groups: int, applied: int, skipped: int) -> None:
        self.device = device
        self.counts = upload.to_device(np.array([applied, skipped, 0, 0]), device)
        self.next_rates = torch.zeros(groups, dtype=scalar_dtype(device), device=device)
        self._sources = upload.Upload(device)

    def tick(self, rates: Sequence[Rate], signals: Signals) -> Tensor:
        """Count one step, and return its control vector."""
        sources = self._sources.send(self._describe(rates, signals.max_grad_norm))
        dtype, applied = self.next_rates.dtype, self.counts[APPLIED]
        dropped = self.counts[RETIRED] != 0
        now = []
        for index, rate in enumerate(rates):
            if isinstance(rate, TableRate):
                now.append(rate.table.at(applied) * sources[index, VALUE])
                dropped = dropped | now[-1].isnan()
            else:
                now.append(
                    rate.to(self.device, dtype).reshape(())
                    if isinstance(rate, Tensor)
                    else sources[index, VALUE]
                )
        overflow = (
            dropped & False if signals.found_inf is None else signals.found_inf.to(self.device).sum() != 0
        )
        skip = overflow | dropped
        self.counts += torch.stack([~skip, overflow & ~dropped, dropped, dropped & False])
        for index, rate in enumerate(rates):
            if isinstance(rate, TableRate):
                self.next_rates[index] = rate.table.at(self.counts[APPLIED]) * sources[index, VALUE]
        scale = torch.ones_like(now[0]) if signals.grad_scale is None else signals.grad_scale.to(now[0]).sum()
        squares = None if signals.grad_squares is None else signals.grad_squares.sum()
        return torch.stack([skip.to(dtype), gradient_factor(scale, squares, sources[-1, VALUE]), *now])

    def buffers(self) -> list[Tensor]:
        return [self.counts, self.next_rates, *self._sources.buffers()]

    def rewrite(self, rates: Sequence[Rate], max_grad_norm: float | None) -> None:
        """Change the numbers of the steps that have been captured in graphs."""
        self._sources.rewrite(self._describe(rates, max_grad_norm))

    def _describe(self, rates: Sequence[Rate], max_grad_norm: float | None) -> np.ndarray:
        sources = np.zeros((len(rates) + 1, LAST + 1))
        sources[-1, VALUE] = max_grad_norm or 0.0
        for row, rate in zip(sources, rates, strict=False):
            if not isinstance(rate, Tensor):
                row[VALUE] = rate.scale if isinstance(rate, TableRate) else rate
        return sources
