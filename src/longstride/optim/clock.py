"""Counts an optimizer's updates and keeps the groups' scheduled rates in step with the count."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from longstride import _torch
from longstride._values import as_number
from longstride.backends import control, upload
from longstride.backends.control import DeviceControl, Rate, RateTable, Signals, TableRate
from longstride.optim.settings import Group

APPLIED, SKIPPED = "applied_updates", "skipped_updates"

Schedule = Callable[[int], float]


def scheduled_rate(schedule: Schedule, update: int, group: Group) -> float:
    given = schedule(update)
    rate = given if type(given) is float else as_number(given)
    if rate is None or not math.isfinite(rate):
        raise ValueError(f"The schedule gives {given!r} for update {update}, which is not a finite number.")
    return rate * rate_scale(group)


def rate_scale(group: Group) -> float:
    return float(group.get("lr_scale", 1.0))


class Clock:
    """The counts live in the groups, as integers for as long as the host can know them.

    On a device the count is kept there as well. Once a step may be skipped or replayed without the host's
    knowledge, the device leads: the groups then hold its counts and scheduled rates, as tensors.

    Attributes:
        schedules: For each group, its schedule or None.
        captured: Whether a step has been captured in a CUDA graph.
    """

    def __init__(self, schedules: Sequence[Schedule | None] = ()) -> None:
        self.schedules = list(schedules)
        self.captured = self.device_leads = False
        self._written: dict[int, Any] = {}
        self._device: DeviceControl | None = None
        self._tables: dict[int, RateTable] = {}
        # The counts that the device has while the host leads, and a bound on its count while it does not.
        self._expected, self._most_applied = (0, 0), 0
        self._counts_without_groups = (0, 0)

    def counts(self, groups: Sequence[Group]) -> tuple[int, int]:
        """The applied and the skipped updates. Waits for the device if it leads."""
        return (int(groups[0][APPLIED]), int(groups[0][SKIPPED])) if groups else self._counts_without_groups

    def regroup(
        self, groups: Sequence[Group], schedules: list[Schedule | None], counts: tuple[int, int]
    ) -> None:
        """Go on with other groups, while the host leads."""
        self.schedules, self._written, self._counts_without_groups = schedules, {}, counts
        self.publish(groups, *counts)

    def buffers(self) -> list[Tensor]:
        """The device memory that is kept from step to step."""
        tables = [table.values for table in self._tables.values()]
        return tables if self._device is None else tables + self._device.buffers()

    def dropped_message(self) -> str | None:
        """What to tell the user if the device has left updates out. Waits for it."""
        if not self.device_leads or self._device is None:
            return None
        applied, _, dropped, _ = self._device.counts.tolist()
        if not dropped:
            return None
        return (
            f"{dropped} steps moved nothing, because the schedule's table of rates on the device ends before "
            f"update {applied}. Take a step outside the CUDA graph, and capture it again."
        )

    def publish(self, groups: Sequence[Group], applied: int, skipped: int, *, first: int = 0) -> None:
        """Write the counts into the groups from `first` on, and the scheduled rates that go with them."""
        for index in range(first, len(groups)):
            group, schedule = groups[index], self.schedules[index]
            rate = None if schedule is None else control.rate_or_nan(schedule, applied) * rate_scale(group)
            self._write(index, group, applied, skipped, rate)

    def count(self, groups: Sequence[Group], *, skipped: bool) -> None:
        """Count one step on the host."""
        counts = self.counts(groups)
        self.publish(groups, counts[0] + (not skipped), counts[1] + skipped)

    def host_leads(self, groups: Sequence[Group], *, because: str) -> None:
        """Drop what is on the device. Graphs that were captured with it move nothing from here on."""
        if self._device is not None and self.device_leads:
            if self.captured:
                message = f"{because}, so CUDA graphs of this optimizer's step no longer move anything."
                warnings.warn(f"{message} Take a step outside a graph, and capture it again.", stacklevel=2)
                self._device.counts[control.RETIRED].fill_(1)
            self.publish(groups, *self.counts(groups))
        self._device, self._tables = None, {}
        self.captured = self.device_leads = False

    def plain_values(self, groups: Sequence[Group]) -> list[Group]:
        """For each group, the entries that the device holds, as numbers."""
        if not self.device_leads:
            return [{} for _ in groups]
        copies = [dict(group) for group in groups]
        Clock(self.schedules).publish(copies, *self.counts(groups))
        return [{key: copy[key] for key in (APPLIED, SKIPPED, "lr")} for copy in copies]

    def rates_were_zeroed(self, groups: Sequence[Group]) -> bool:
        """Whether every rate is zero on the host, and by no schedule's doing."""
        rates = [group["lr"] for group in groups]
        if any(rate is self._written.get(index) for index, rate in enumerate(rates)):
            return False
        return all((not isinstance(rate, Tensor) or rate.is_cpu) and rate == 0 for rate in rates)

    def rates(self, groups: Sequence[Group], device: torch.device | None) -> list[float | Tensor]:
        """Each group's rate, checked: a number, or a tensor if it is on `device`."""
        rates: list[float | Tensor] = []
        for index, (group, schedule) in enumerate(zip(groups, self.schedules, strict=True)):
            rate = group["lr"]
            if schedule is not None:
                rate = self._scheduled(index, group, schedule)
            elif type(rate) is not float and not (isinstance(rate, Tensor) and rate.device == device):
                rate = as_number(rate)
            if not (
                rate.numel() == 1 if isinstance(rate, Tensor) else rate is not None and math.isfinite(rate)
            ):
                raise ValueError(
                    f"The lr of group {index} is {group['lr']!r}, not a finite number. "
                    "A schedule goes to the constructor, to add_param_group() or to ls.Scheduler."
                )
            rates.append(rate)
        return rates

    def prepare(
        self, groups: Sequence[Group], device: torch.device, kind: type[DeviceControl], *, unseen: bool
    ) -> None:
        """Get ready to count on `device`. With `unseen`, the host will not learn if the step is applied."""
        current = self._device
        if current is not None and (current.device, type(current)) != (device, kind):
            self.host_leads(groups, because="The parameters have moved")
        elif current is not None and self.device_leads and groups[0][APPLIED] is not self._applied:
            self.host_leads(groups, because="The count of updates has been set")
        if upload.is_capturing(device):
            self._check_capture(groups)
            return
        if not self.device_leads and (self._device is None or self.counts(groups) != self._expected):
            self._expected = self.counts(groups)
            self._device, self._tables = kind(device, len(groups), *self._expected), {}
        if not self.device_leads:
            self._most_applied = self._expected[0]
        elif self.captured or any(
            table.failed and self._most_applied >= table.end for table in self._tables.values()
        ):
            self._catch_up(groups)
        # A capture cannot upload a table, and nothing tells that one is coming.
        if unseen or self.device_leads or device.type in ("cuda", "cpu"):
            for schedule in filter(None, self.schedules):
                if id(schedule) not in self._tables:
                    self._tables[id(schedule)] = RateTable(schedule, self._most_applied, device)
                self._tables[id(schedule)].cover(self._most_applied)

    def tick(self, groups: Sequence[Group], rates: Sequence[float | Tensor], signals: Signals) -> Tensor:
        """Count the step on the device, after `prepare`, and return its control vector."""
        assert self._device is not None
        capturing = upload.is_capturing(self._device.device)
        if (capturing or signals.found_inf is not None) and not self.device_leads:
            self._hand_over(groups)
        if capturing:
            self.captured = True
            tensors = [rate for rate in rates if isinstance(rate, Tensor)]
            upload.hold_for_graph(self._device, tensors, [table.values for table in self._tables.values()])
        vector = self._device.tick(self._sources(groups, rates), signals)
        self._most_applied += 1
        self._expected = (self._expected[0] + 1, self._expected[1])
        self._version = _torch.version(self._device.next_rates)
        return vector

    def rewrite(self, groups: Sequence[Group], max_grad_norm: float | None) -> None:
        """Give captured graphs the rates that the groups now have."""
        assert self._device is not None
        rates = self.rates(groups, self._device.device)
        self._device.rewrite(self._sources(groups, rates), max_grad_norm)

    def _sources(self, groups: Sequence[Group], rates: Sequence[float | Tensor]) -> list[Rate]:
        return [
            TableRate(self._tables[id(schedule)], rate_scale(group))
            if schedule and self.device_leads
            else rate
            for group, schedule, rate in zip(groups, self.schedules, rates, strict=True)
        ]

    def _scheduled(self, index: int, group: Group, schedule: Schedule) -> float | Tensor:
        rate, written = group["lr"], self._written.get(index)
        if self.device_leads and rate is written:
            if _torch.version(group["lr"]) == self._version:
                return group["lr"]
        else:
            expected = scheduled_rate(schedule, int(group[APPLIED]), group)
            # Equal values pass, because wrappers copy the groups back and forth.
            if rate is written or (isinstance(rate, Real) and rate in (expected, written)):
                return expected
        raise RuntimeError(
            f"Group {index} takes its rate from a schedule, but something else has set its lr to {rate!r}. "
            "Either give the optimizer a plain number and drive it with ls.Scheduler, or remove the other scheduler."
        )

    def _write(self, index: int, group: Group, applied: Any, skipped: Any, rate: Any) -> None:
        # Past any subclass's __setitem__: these are no changes by the user.
        dict.update(group, {APPLIED: applied, SKIPPED: skipped})
        if rate is not None:
            dict.update(group, lr=rate)
            self._written[index] = rate

    def _hand_over(self, groups: Sequence[Group]) -> None:
        assert self._device is not None
        counts, self.device_leads = self._device.counts, True
        self._applied, skipped = counts[control.APPLIED], counts[control.SKIPPED]
        for index, (group, schedule) in enumerate(zip(groups, self.schedules, strict=True)):
            self._write(
                index, group, self._applied, skipped, self._device.next_rates[index] if schedule else None
            )

    def _catch_up(self, groups: Sequence[Group]) -> None:
        """Read the count, which replays or the end of a table have made it necessary to know."""
        assert self._device is not None
        self._most_applied, _ = self.counts(groups)
        for group, schedule in zip(groups, self.schedules, strict=True):
            if schedule is not None:
                scheduled_rate(schedule, self._most_applied, group)
        if message := self.dropped_message():
            warnings.warn(message, stacklevel=2)
            self._device.counts[control.DROPPED].zero_()

    def _check_capture(self, groups: Sequence[Group]) -> None:
        if self._device is None or not (self.device_leads or self.counts(groups) == self._expected):
            raise RuntimeError("Run this step once outside the CUDA graph before capturing it.")
        for index, group in enumerate(groups):
            if isinstance(group["lr"], Tensor) and group["lr"].device != self._device.device:
                raise RuntimeError(
                    f"The lr of group {index} is a tensor on another device, which a graph cannot read."
                )
        if ends := [table.end for table in self._tables.values() if not table.holds]:
            warnings.warn(
                f"This graph has rates up to update {min(ends) - 1} only, since the schedule has no end in sight. "
                "Later replays move nothing and leave lr as NaN: capture it again before then.",
                stacklevel=2,
            )
