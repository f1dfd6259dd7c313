"""Each group's rate: what its schedule or its `lr` gives, and where a device finds that."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride import _torch
from longstride._values import as_number
from longstride.backends import memory
from longstride.backends.control import FLOAT32, FLOAT64, NUMBER, TABLE, RateSource
from longstride.rule.contract import Group
from longstride.rule.maths import scalar_dtype
from longstride.step.lr_scale import scale_of

Schedule = Callable[[int], float]

_LOOK_AHEAD = 1 << 17
_LONGEST_WHOLE_SCHEDULE = 1 << 20
# How far ahead a schedule that gives 0 is searched for another value.
_PAUSE = 1 << 14


def scheduled_rate(schedule: Schedule, update: int) -> float:
    given = schedule(update)
    rate = given if type(given) is float else as_number(given)
    if rate is None or not math.isfinite(rate):
        raise ValueError(f"The schedule gives {given!r} for update {update}, which is not a finite number.")
    return rate


def rate_or_nan(schedule: Schedule, update: int) -> float:
    """For looking ahead: a schedule may end with the run, so its error counts only when the update comes."""
    try:
        return scheduled_rate(schedule, update)
    except Exception:
        return math.nan


def refuse_if_over(schedule: Schedule, update: int, expected: float, scale: float = 1.0) -> None:
    """Refuse a schedule that takes over at `update` though it has ended by then, as a fresh cool-down would have.

    `expected` is the rate that shows that nothing is amiss, such as the one that a finished run had saved.
    """
    if not update or not _is_over(schedule, update):
        return
    rate = rate_or_nan(schedule, update)
    if not math.isclose(rate * scale, expected, rel_tol=1e-6):
        raise ValueError(
            f"The optimizer is at update {update:,}, and its schedule is read there: it has ended, and gives a "
            f"learning rate of {rate:g}. For a schedule that is to start now, give "
            f"ls.schedules.shift(schedule, steps={update}). To go on at that rate, give "
            f"ls.schedules.constant({rate:g})."
        )


def refuse_epochs(schedule: Schedule | None) -> None:
    """Refuse to read once for each update a schedule that says that it counts epochs."""
    if getattr(schedule, "_counts_epochs", False):
        raise ValueError(
            "This schedule has t_in_epochs=True, but it would advance with every update. Give its lengths in "
            "updates and leave t_in_epochs out, or step an ls.Scheduler once an epoch."
        )


def _is_over(schedule: Schedule, update: int) -> bool:
    """A schedule without a length is over if it gives 0 now, and nothing else in the updates that follow."""
    if isinstance(length := getattr(schedule, "length", None), Real):
        return length <= update and not math.isnan(rate_or_nan(schedule, update))
    if getattr(schedule, "_constant_from", lambda: None)() == 0:
        return False
    later = (rate_or_nan(schedule, update + 2**power) for power in range(_PAUSE.bit_length()))
    return rate_or_nan(schedule, update) == 0 and all(rate == 0 or math.isnan(rate) for rate in later)


class RateTable:
    """A schedule's values on a device, from update `start` on.

    Attributes:
        holds: Whether the last value is also that of every later update. Otherwise a NaN follows it.
        failed: Whether the schedule raised an error, or gave no finite number, for the update after the last.
    """

    def __init__(self, schedule: Schedule, start: int, device: torch.device) -> None:
        self._schedule, self._device = schedule, device
        self.start = self.end = start
        self._rates = np.full(1, math.nan)
        self.holds = self.failed = False

    def cover(self, update: int) -> None:
        """Make the table reach well past `update`, and to the schedule's end if that is in sight."""
        if self.holds or self.failed or update + _LOOK_AHEAD // 2 < self.end:
            return
        known: Any = getattr(self._schedule, "_constant_from", lambda: None)()
        settles = math.inf if known is None else known
        whole = settles < update + _LONGEST_WHOLE_SCHEDULE
        rates = []
        for step in range(self.end, max(math.ceil(settles), self.end) + 1 if whole else update + _LOOK_AHEAD):
            if math.isnan(rate := rate_or_nan(self._schedule, step)):
                self.failed = True
                break
            rates.append(rate)
        self.holds, self.end = whole and not self.failed, self.end + len(rates)
        self._rates = np.concatenate([self._rates[:-1], rates, [math.nan]])
        self._last = self.end - self.start - self.holds
        self.values = memory.to_device(self._rates, self._device)
        self._address = _address(self.values)

    def at(self, update: int) -> float:
        return self._rates.item(min(update - self.start, self._last))

    def source(self, scale: float) -> RateSource:
        return RateSource(TABLE, scale, self._address, self.start, self._last, self.values)


class Rates:
    """Writes the scheduled rates into the groups, and notices when something else has.

    In the methods, `update` is the count of applied updates, or None while only the device knows it.

    Attributes:
        schedules: For each group, its schedule or None.
        tables: By the id of a schedule, its values on the device.
    """

    def __init__(self, schedules: Sequence[Schedule | None] = ()) -> None:
        self.schedules = list(schedules)
        self.tables: dict[int, RateTable] = {}
        self._written: dict[int, Any] = {}
        self._version = 0

    def publish(
        self, groups: Sequence[Group], update: int | None, on_device: Any = None, first: int = 0
    ) -> None:
        """Set the `lr` of the scheduled groups from `first` on: to a number, or to its place in `on_device`."""
        latest, value = None, math.nan
        for index in range(first, len(groups)):
            if (schedule := self.schedules[index]) is None:
                continue
            if update is not None and schedule is not latest:
                latest, value = schedule, rate_or_nan(schedule, update)
            rate = on_device[index] if update is None else value * scale_of(groups[index])
            # Past any subclass's __setitem__: this is no change by the user.
            dict.__setitem__(groups[index], "lr", rate)
            self._written[index] = rate

    def note_version(self, on_device: Tensor) -> None:
        """Call after each of our own writes to the rates on the device, so that others' can be told from them."""
        self._version = _torch.version(on_device)

    def were_zeroed(self, groups: Sequence[Group]) -> bool:
        """Whether every rate is zero on the host, and by no schedule's doing."""
        rates = [group["lr"] for group in groups]
        if any(rate is self._written.get(index) for index, rate in enumerate(rates)):
            return False
        return all((not isinstance(rate, Tensor) or rate.is_cpu) and rate == 0 for rate in rates)

    def checked(self, groups: Sequence[Group], update: int | None, device: torch.device | None) -> list[Any]:
        """Each group's rate: a number, or an unscaled tensor if it is on `device`. Raises if one is not valid."""
        rates: list[Any] = []
        latest, value = None, math.nan
        for index, (group, schedule) in enumerate(zip(groups, self.schedules, strict=True)):
            rate, written = group["lr"], self._written.get(index)
            if schedule is None:
                rates.append(_given_rate(index, rate, device, scale_of(group)))
                continue
            if update is None and rate is written:
                is_ours = _torch.version(group["lr"]) == self._version
            else:
                if schedule is not latest:
                    now = int(group["applied_updates"]) if update is None else update
                    latest, value = schedule, scheduled_rate(schedule, now)
                expected = value * scale_of(group)
                # Equal values pass, because wrappers copy the groups back and forth.
                is_ours = rate is written or (isinstance(rate, Real) and rate in (expected, written))
                rate = _given_rate(index, expected, None) if is_ours else rate
            if not is_ours:
                raise RuntimeError(
                    f"Group {index} takes its rate from a schedule, but something else has set its lr to {rate!r}. "
                    "Either give the optimizer a plain number and drive it with ls.Scheduler, or remove the other "
                    "scheduler."
                )
            rates.append(rate)
        return rates

    def cover(self, update: int, device: torch.device) -> None:
        """Have every schedule's values on `device`, from `update` to well past it."""
        for schedule in self.schedules:
            if schedule is not None:
                if (table := self.tables.get(id(schedule))) is None:
                    table = self.tables[id(schedule)] = RateTable(schedule, update, device)
                table.cover(update)

    def may_have_failed(self, update: int) -> bool:
        """Whether `update` is past the end of a table whose schedule failed there."""
        return any(table.failed and update >= table.end for table in self.tables.values())

    def sources(self, groups: Sequence[Group], rates: Sequence[Any], update: int | None) -> list[RateSource]:
        """Where the device is to find the rates that `checked` gave."""
        sources = []
        for group, schedule, rate in zip(groups, self.schedules, rates, strict=True):
            table = self.tables.get(id(schedule))
            # A user's function may have changed its mind since the table was made, which the host can see.
            if table is not None and (update is None or table.at(update) * scale_of(group) == rate):
                sources.append(table.source(scale_of(group)))
            elif isinstance(rate, Tensor):
                rate = rate if rate.dtype == torch.float32 else rate.to(scalar_dtype(rate.device))
                kind = FLOAT32 if rate.dtype == torch.float32 else FLOAT64
                sources.append(RateSource(kind, scale_of(group), _address(rate), tensor=rate))
            else:
                sources.append(RateSource(NUMBER, rate))
        return sources


def _given_rate(index: int, given: Any, device: torch.device | None, scale: float = 1.0) -> float | Tensor:
    if isinstance(given, Tensor) and given.device == device and given.numel() == 1:
        return given
    rate = given if type(given) is float else as_number(given)
    if rate is None or not math.isfinite(rate):
        raise ValueError(
            f"The lr of group {index} is {given!r}, not a finite number. "
            "A schedule goes to the constructor, to add_param_group() or to ls.Scheduler."
        )
    return rate * scale


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.is_cuda or tensor.is_cpu else 0
