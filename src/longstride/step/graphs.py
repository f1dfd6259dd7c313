"""A step inside a user's CUDA graph.

A replay runs no Python. So a step that a graph would get wrong is refused when it is captured. The memory whose
addresses a graph holds is kept alive. A later change of an option reaches the graph at the moment it is made.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longstride import _torch
from longstride.backends import memory
from longstride.backends.control import DROPPED, FLOAT32, FLOAT64, RETIRED, LrSource
from longstride.rule.contract import Group
from longstride.step.gather import keys_of, label_of
from longstride.step.groups import Groups
from longstride.step.plan import StepPlan
from longstride.step.settings import Settings, SettingsReader
from longstride.step.workspace import Workspace

_RUN_ONCE = "Run this step once outside the CUDA graph before capturing it."
_STALE = (
    "This CUDA graph of a longstride step is out of date: a state has been loaded, the groups have changed, or the "
    "graph's table of learning rates has ended. Take a step outside the graph, and capture it again."
)

# Nothing tells when a graph is gone, so its plan's buffers are kept for good.
_held: list[Any] = []


def refuse_new_plan(tensors: Iterable[Tensor]) -> None:
    """A plan cannot be built during a capture, as it compiles kernels and allocates pinned memory."""
    if any(map(memory.is_capturing, {tensor.device for tensor in tensors})):
        raise RuntimeError(
            "Before capturing a CUDA graph, run one step outside it, with the same gradients present."
        )


def record_upload(plan: StepPlan, workspace: Workspace) -> Tensor:
    """Capture the upload. Each replay reads the upload's source again, so return a source that is its own."""
    if not workspace.spares:
        raise RuntimeError(_RUN_ONCE)
    source, workspace.is_captured = workspace.spares.pop(), True
    source.numpy()[:] = workspace.host.numpy()
    workspace.on_device.copy_(source, non_blocking=True)
    _held.append((plan, source))
    return source


@dataclass
class _Captured:
    """One captured step, with the numbers that its replays now upload from `source`."""

    workspace: Workspace
    source: Tensor
    settings: Settings
    lrs: list[LrSource]


class Graphs:
    """The captured steps of one optimizer."""

    def __init__(self, reader: SettingsReader, groups: Groups) -> None:
        self._reader, self._groups = reader, groups
        self._state: list[Any] = []
        self.captured: list[_Captured] = []

    def check(self, plan: StepPlan) -> None:
        """Raise if replays of this step would be wrong, and warn if they will come to an end."""
        groups, workspace = self._groups.members, plan.workspaces[0]
        params = [param for group in groups for param in group["params"]]
        for key, param in zip(keys_of(groups), params, strict=True):
            if param.requires_grad and param.grad is None:
                raise RuntimeError(
                    f"A CUDA graph would leave {label_of(key)} out for good, as it has no gradient now. "
                    "Give it one, or set its requires_grad to False."
                )
        if len(plan.workspaces) > 1:
            devices = [each.device for each in plan.workspaces]
            raise RuntimeError(f"A CUDA graph cannot capture a step over several devices: {devices}.")
        if self._reader.has_mutable_values:
            raise RuntimeError("A CUDA graph cannot follow an option that is a tensor or a list, except lr.")
        if self._groups.on_device is None or not workspace.spares:
            raise RuntimeError(_RUN_ONCE)
        for index, group in enumerate(groups):
            if isinstance(group["lr"], Tensor) and group["lr"].device != workspace.device:
                raise RuntimeError(
                    f"The lr of group {index} is a tensor on another device, which a graph cannot read."
                )
        if ends := [table.end for table in self._groups.tables.values() if not table.is_final]:
            warnings.warn(
                f"This graph has learning rates up to update {min(ends) - 1} only, since the schedule has no end in "
                "sight. A later replay fails with a device-side assertion: capture it again before then.",
                stacklevel=2,
            )

    def record(
        self,
        groups: list[Group],
        state: Mapping[Any, Any],
        plan: StepPlan,
        settings: Settings,
        lrs: list[LrSource],
    ) -> None:
        """Capture a step's upload, and from now on watch the optimizer's `groups` for changes."""
        (workspace,) = plan.workspaces
        self.captured.append(_Captured(workspace, record_upload(plan, workspace), settings, lrs))
        _held.append((self._groups.on_device, lrs, [group["lr"] for group in groups]))
        self._state += [dict(values) for values in state.values()]
        groups[:] = self._groups.wrap(lambda group: WatchedGroup(group, self._pass_on))

    def record_guard(self) -> None:
        """Capture an assertion that fails if a replay is out of date, since no Python will be there to raise."""
        assert self._groups.on_device is not None
        _torch.assert_on_device(self._groups.on_device.updates[DROPPED] == 0, _STALE)

    def retire(self, because: str) -> None:
        """Make replays of the captured steps fail from now on."""
        if self.captured and self._groups.on_device is not None:
            message = f"{because}, so CUDA graphs of this optimizer's step now fail if they are replayed."
            warnings.warn(f"{message} Take a step outside a graph, and capture it again.", stacklevel=2)
            self._groups.on_device.updates[RETIRED].fill_(1)
        self.captured = []

    def _pass_on(self) -> None:
        """Give the captured steps the numbers that the groups now have."""
        if not self.captured:
            return
        latest = self.captured[-1]
        settings, device = self._reader.read(self._groups.members), latest.workspace.device
        same_clip = (settings.max_grad_norm is None) == (latest.settings.max_grad_norm is None)
        same_kernels = settings.kernel_key == latest.settings.kernel_key and same_clip
        if not same_kernels or self._reader.has_mutable_values:
            raise RuntimeError("This change needs other kernels than a CUDA graph has captured.")
        sources = self._groups.sources(self._groups.lrs(device))
        _held.extend(source.tensor for source in sources if source.tensor is not None and source.last)
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # Replays that are under way still read their sources.
        for step in self.captured:
            if step.settings.kernel_key == settings.kernel_key:
                step.settings = settings
            # A graph goes on reading a tensor lr from where it was captured.
            pairs = zip(step.lrs, sources, strict=True)
            step.lrs = [
                old._replace(value=new.value) if old.kind in (FLOAT32, FLOAT64) else new for old, new in pairs
            ]
            step.workspace.write_coefficients(step.settings.table)
            step.workspace.write_sources(step.lrs, settings.max_grad_norm)
            numbers = slice(step.workspace.numbers_end)
            step.source[numbers] = step.workspace.host[numbers]


class WatchedGroup(dict[str, Any]):
    """A parameter group that reports each assignment, and takes it back if the report raises."""

    def __init__(self, group: Group, report: Callable[[], None]) -> None:
        super().__init__(group)
        self._report = report

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **changes: Any) -> None:
        before = dict(self)
        super().update(*args, **changes)
        try:
            old, new = before["lr"], self["lr"]
            if old is not new and (isinstance(old, Tensor) or isinstance(new, Tensor)):
                raise RuntimeError(
                    "A CUDA graph has captured where this group's lr comes from. Change a tensor with fill_(), "
                    "and a number by assigning a number. Leave a scheduled lr alone, or use ls.Scheduler instead."
                )
            self._report()
        except Exception:
            self.clear()
            super().update(before)
            raise

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
