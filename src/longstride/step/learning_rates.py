"""A learning rate: what a schedule or a group's `lr` gives, and where a device finds that value."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride._values import as_number
from longstride.backends import memory
from longstride.backends.control import FLOAT32, FLOAT64, NUMBER, TABLE, LrSource
from longstride.rule.maths import scalar_dtype

Schedule = Callable[[int], float]

_LOOK_AHEAD = 1 << 17
_LONGEST_WHOLE_SCHEDULE = 1 << 20
# How far ahead a schedule that gives 0 is searched for another value.
_PAUSE = 1 << 14


def scheduled_lr(schedule: Schedule, update: int) -> float:
    given = schedule(update)
    lr = given if type(given) is float else as_number(given)
    if lr is None or not math.isfinite(lr):
        raise ValueError(f"The schedule gives {given!r} for update {update}, which is not a finite number.")
    return lr


def lr_or_nan(schedule: Schedule, update: int) -> float:
    """For looking ahead. A schedule may fail after the run's end, so its error counts only when that update comes."""
    try:
        return scheduled_lr(schedule, update)
    except Exception:
        return math.nan


def refuse_if_over(schedule: Schedule, update: int, expected: float, scale: float = 1.0) -> None:
    """Refuse a schedule that takes over at `update` but has ended by then, such as a cool-down that starts at 0.

    An ended schedule passes if it gives `expected`, such as the learning rate that a finished run has saved.
    """
    if not update or not _is_over(schedule, update):
        return
    lr = lr_or_nan(schedule, update)
    if not math.isclose(lr * scale, expected, rel_tol=1e-6):
        raise ValueError(
            f"The optimizer is at update {update:,}, and its schedule is read there: it has ended, and gives a "
            f"learning rate of {lr:g}. For a schedule that is to start now, give "
            f"ls.schedules.shift(schedule, steps={update}). To go on at that learning rate, give "
            f"ls.schedules.constant({lr:g})."
        )


def refuse_epochs(schedule: Schedule | None) -> None:
    """Refuse a schedule that counts epochs, where it would be read once for each update."""
    if getattr(schedule, "_counts_epochs", False):
        raise ValueError(
            "This schedule has t_in_epochs=True, but it would advance with every update. Give its durations in "
            "updates and leave t_in_epochs out, or step an ls.Scheduler once an epoch."
        )


def _is_over(schedule: Schedule, update: int) -> bool:
    """A schedule without a length is over if it gives 0 now, and nothing else in the updates that follow."""
    if isinstance(length := getattr(schedule, "length", None), Real):
        return length <= update and not math.isnan(lr_or_nan(schedule, update))
    if getattr(schedule, "_constant_from", lambda: None)() == 0:
        return False
    later = (lr_or_nan(schedule, update + 2**power) for power in range(_PAUSE.bit_length()))
    return lr_or_nan(schedule, update) == 0 and all(lr == 0 or math.isnan(lr) for lr in later)


class LrTable:
    """A schedule's values on a device, from update `start` on.

    Attributes:
        is_final: Whether the last value is also the value of every later update. Otherwise a NaN follows it.
        failed: Whether the schedule raised an error, or gave no finite number, for the update after the last.
    """

    def __init__(self, schedule: Schedule, start: int, device: torch.device) -> None:
        self._schedule, self._device = schedule, device
        self.start = self.end = start
        self._lrs = np.full(1, math.nan)
        self.is_final = self.failed = False

    def cover(self, update: int) -> None:
        """Make the table reach well past `update`, and to the schedule's end if that is in sight."""
        if self.is_final or self.failed or update + _LOOK_AHEAD // 2 < self.end:
            return
        known: Any = getattr(self._schedule, "_constant_from", lambda: None)()
        settles = math.inf if known is None else known
        whole = settles < update + _LONGEST_WHOLE_SCHEDULE
        lrs = []
        for step in range(self.end, max(math.ceil(settles), self.end) + 1 if whole else update + _LOOK_AHEAD):
            if math.isnan(lr := lr_or_nan(self._schedule, step)):
                self.failed = True
                break
            lrs.append(lr)
        self.is_final, self.end = whole and not self.failed, self.end + len(lrs)
        self._lrs = np.concatenate([self._lrs[:-1], lrs, [math.nan]])
        self.last = self.end - self.start - self.is_final
        self.values = memory.to_device(self._lrs, self._device)
        self.address = _address(self.values)

    def at(self, update: int) -> float:
        return self._lrs.item(min(update - self.start, self.last))


def source_of(lr: float | Tensor, scale: float, table: LrTable | None, update: int | None) -> LrSource:
    """Where a device finds a group's learning rate. `update` is None while only the device knows it."""
    # A user's function may now give another value than it gave for the table. The host's value wins.
    if table is not None and (update is None or table.at(update) * scale == lr):
        return LrSource(TABLE, scale, table.address, table.start, table.last, table.values)
    if not isinstance(lr, Tensor):
        return LrSource(NUMBER, lr)
    lr = lr if lr.dtype == torch.float32 else lr.to(scalar_dtype(lr.device))
    return LrSource(FLOAT32 if lr.dtype == torch.float32 else FLOAT64, scale, _address(lr), tensor=lr)


def given_lr(index: int, given: Any, device: torch.device | None, scale: float = 1.0) -> float | Tensor:
    if isinstance(given, Tensor) and given.device == device and given.numel() == 1:
        return given
    lr = given if type(given) is float else as_number(given)
    if lr is None or not math.isfinite(lr):
        raise ValueError(
            f"The lr of group {index} is {given!r}, not a finite number. "
            "A schedule goes to the constructor, to add_param_group() or to ls.Scheduler."
        )
    return lr * scale


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.is_cuda or tensor.is_cpu else 0
