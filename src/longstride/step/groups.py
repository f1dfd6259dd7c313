"""The one owner of an optimizer's groups, of the schedule that each follows, and of the counts of updates."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride import _torch
from longstride.backends import control, memory
from longstride.rule.contract import Group
from longstride.step.learning_rates import LrTable, Schedule, given_lr, lr_or_nan, scheduled_lr, source_of
from longstride.step.lr_scale import scale_of

APPLIED, SKIPPED = "applied_updates", "skipped_updates"


class Groups:
    """Writes the counts and the scheduled learning rates into the groups, and notices when other code writes there.

    A step on a device also counts on that device. The host counts too, until a step may be skipped or replayed
    without its knowledge. From then on the groups hold views of the device's counts and learning rates.

    Attributes:
        members, schedules: The groups that have been checked, and each group's schedule or None.
        host_knows: Whether the host still counts, so that the groups hold integers.
        on_device: The device's counts, if a step has run on a device.
        tables: By the id of a schedule, its values on the device.
    """

    def __init__(self, members: Sequence[Group] = (), schedules: Sequence[Schedule | None] = ()) -> None:
        self.members, self.schedules, self.host_knows = list(members), list(schedules), True
        self.on_device: control.Counts | None = None
        self.tables: dict[int, LrTable] = {}
        self._written: dict[int, Any] = {}
        # While the host counts, these equal the device's counts. Afterwards they are an upper bound on its updates.
        self._device_counts = self._counts_without_groups = (0, 0)
        self._version = 0

    def are(self, groups: Sequence[Group]) -> bool:
        return len(groups) == len(self.members) and all(map(is_, groups, self.members))

    def replace(
        self,
        members: Sequence[Group],
        schedules: Sequence[Schedule | None],
        counts: tuple[int, int],
        first: int = 0,
    ) -> None:
        """Replace the groups from index `first` on. Call `leave_device` before."""
        self.members[first:], self.schedules[first:], self._counts_without_groups = members, schedules, counts
        self._written = {index: lr for index, lr in self._written.items() if index < first}
        self._publish(*counts, first)

    def wrap(self, wrapper: Callable[[Group], Group]) -> list[Group]:
        """Replace each group by an equal dict of another class."""
        self.members = list(map(wrapper, self.members))
        return self.members

    def counts(self) -> tuple[int, int]:
        """The applied and the skipped updates. Waits for the device if only it knows them."""
        return counts_in(self.members[0]) if self.members else self._counts_without_groups

    def count(self, *, skipped: bool = False) -> None:
        """Count a step that has been taken, or that the host has skipped."""
        if self.on_device is not None:
            self._device_counts = (self._device_counts[0] + 1, self._device_counts[1])
            self._version = _torch.version(self.on_device.next_lrs)  # So that other writes can be noticed.
        if self.host_knows:
            counts = self.counts()
            self._publish(counts[0] + (not skipped), counts[1] + skipped)

    def plain_values(self) -> list[Group]:
        """For each group, the entries that the device holds, as numbers."""
        if self.host_knows:
            return [{} for _ in self.members]
        (copy := Groups()).replace([dict(group) for group in self.members], self.schedules, self.counts())
        return [{key: group[key] for key in (APPLIED, SKIPPED, "lr")} for group in copy.members]

    def were_zeroed(self) -> bool:
        """Whether every learning rate is zero on the host, and no schedule has set it so."""
        lrs = [group["lr"] for group in self.members]
        if any(lr is self._written.get(index) for index, lr in enumerate(lrs)):
            return False
        return all((not isinstance(lr, Tensor) or lr.is_cpu) and lr == 0 for lr in lrs)

    def lrs(self, device: torch.device | None) -> list[Any]:
        """Each group's learning rate: a number, or an unscaled tensor on `device`. Raises if any is not valid."""
        lrs: list[Any] = []
        latest, value = None, math.nan
        for index, (group, schedule) in enumerate(zip(self.members, self.schedules, strict=True)):
            lr, written = group["lr"], self._written.get(index)
            if schedule is None:
                lrs.append(given_lr(index, lr, device, scale_of(group)))
                continue
            if not self.host_knows and lr is written:
                is_ours = _torch.version(group["lr"]) == self._version
            else:
                if schedule is not latest:
                    latest, value = schedule, scheduled_lr(schedule, int(group[APPLIED]))
                expected = value * scale_of(group)
                # Equal values pass, because wrappers copy the groups back and forth.
                is_ours = lr is written or (isinstance(lr, Real) and lr in (expected, written))
                lr = given_lr(index, expected, None) if is_ours else lr
            if not is_ours:
                raise RuntimeError(
                    f"Group {index} follows a schedule, but something else has set its lr to {lr!r}. "
                    "Either give the optimizer a plain number and drive it with ls.Scheduler, or remove the other "
                    "scheduler."
                )
            lrs.append(lr)
        return lrs

    def sources(self, lrs: Sequence[Any]) -> list[control.LrSource]:
        """Where the device is to find the learning rates that `lrs` has given."""
        update = int(self.members[0][APPLIED]) if self.host_knows else None
        triples = zip(lrs, self.members, self.schedules, strict=True)
        return [
            source_of(lr, scale_of(group), self.tables.get(id(its)), update) for lr, group, its in triples
        ]

    def buffers(self) -> list[Tensor]:
        """The device memory that is kept from step to step."""
        return [*(self.on_device or ()), *(table.values for table in self.tables.values())]

    def why_outdated(self, device: torch.device | None) -> str | None:
        """Why the device's counts cannot serve a step on `device`, or on the host if that is None."""
        if self.on_device is None:
            return None
        if device != self._device:
            return "The step has left the device" if device is None else "The parameters have moved"
        agree = (
            self.counts() == self._device_counts
            if self.host_knows
            else self.members[0][APPLIED] is self._view
        )
        return None if agree else "The count of updates has been set"

    def leave_device(self) -> None:
        """Go back to counting on the host alone."""
        if not self.host_knows:
            self._publish(*self.counts())
        self.host_knows, self.on_device, self.tables = True, None, {}

    def prepare(self, device: torch.device, *, with_tables: bool, was_replayed: bool) -> None:
        """Get ready to count on `device`, and to read the scheduled learning rates there if `with_tables`."""
        if self.on_device is None:
            self._device, self._device_counts = device, self.counts()
            arrays = np.array([*self._device_counts, 0, 0]), np.zeros(len(self.members))
            self.on_device = control.Counts(*(memory.to_device(array, device) for array in arrays))
        schedules = [schedule for schedule in self.schedules if schedule is not None]
        ends = (table.end for table in self.tables.values() if table.failed)
        if not self.host_knows and (was_replayed or any(self._device_counts[0] >= end for end in ends)):
            self._device_counts = self.counts()  # This waits for the device.
            for schedule in schedules:
                scheduled_lr(schedule, self._device_counts[0])  # A schedule that has failed raises its error.
        for schedule in schedules if with_tables or not self.host_knows else ():
            if id(schedule) not in self.tables:
                self.tables[id(schedule)] = LrTable(schedule, self._device_counts[0], device)
            self.tables[id(schedule)].cover(self._device_counts[0])

    def stop_counting_on_host(self) -> None:
        """Call before a step that the host will not learn the outcome of."""
        if self.host_knows and self.on_device is not None:
            (updates, next_lrs), self.host_knows = self.on_device, False
            self._view: Tensor = updates[control.APPLIED]
            self._publish(self._view, updates[control.SKIPPED], next_lrs=next_lrs)

    def _publish(self, applied: Any, skipped: Any, first: int = 0, next_lrs: Tensor | None = None) -> None:
        """Write into the groups from `first` on. The methods of `dict` bypass `WatchedGroup`."""
        latest, value = None, math.nan
        for index, group in enumerate(self.members[first:], first):
            dict.update(group, {APPLIED: applied, SKIPPED: skipped})
            if (schedule := self.schedules[index]) is not None:
                if next_lrs is None and schedule is not latest:
                    latest, value = schedule, lr_or_nan(schedule, applied)
                self._written[index] = value * scale_of(group) if next_lrs is None else next_lrs[index]
                dict.__setitem__(group, "lr", self._written[index])


def counts_in(group: Group) -> tuple[int, int]:
    return int(group[APPLIED]), int(group[SKIPPED])
