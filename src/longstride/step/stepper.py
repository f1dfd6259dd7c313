"""One step, after the closure: gather, check, and only then change."""

from typing import Any

import torch
from torch import Tensor

from longstride.backends import control, memory
from longstride.backends.control import Signals
from longstride.rule.contract import Group, Rule
from longstride.step import graphs
from longstride.step.gather import StepTensors
from longstride.step.groups import Groups
from longstride.step.norm_group import NormGroup
from longstride.step.plan import Deferred, StepPlan
from longstride.step.settings import Settings, SettingsReader, Setup


class Stepper:
    """What an optimizer carries from one step to the next, apart from its state. None of it is saved.

    Attributes:
        clipped_by: If the last step had a `max_grad_norm`, the control vector that holds the norm it saw.
        last: The tensors of the last step that ran, and which of them had gradients, for `stats()`.
    """

    def __init__(self, rule: Rule, setup: Setup, groups: Groups) -> None:
        self.reader, self.setup, self.groups = SettingsReader(rule), setup, groups
        self._graphs = graphs.Graphs(self.reader, groups)
        self._streams: list[Any] = []
        self.forget()

    def forget(self) -> None:
        """Let go of the parameters and their state."""
        self._tensors: StepTensors | None = None
        self.last: tuple[StepTensors, list[bool]] | None = None
        self.clipped_by: Tensor | None = None

    def leave_device(self, because: str) -> None:
        """Call before changing the groups or their counts, which the device's counts and graphs cannot follow."""
        self._graphs.retire(because)
        self.groups.leave_device()

    def step(
        self,
        groups: list[Group],
        state: dict[Tensor, Any],
        settings: Settings,
        signals: Signals,
        *,
        defer: bool,
    ) -> Deferred:
        """With `defer`, the arithmetic that `torch.compile` can trace is returned instead of done."""
        tensors = self._tensors
        if tensors is None or not tensors.gather(groups, state, settings):
            graphs.refuse_new_plan(param for group in groups for param in group["params"])
            tensors = StepTensors(groups, state, settings, self.setup, tensors)
        plan = tensors.plan
        try:
            norm = NormGroup(self.setup.norm_group, plan)
            is_idle = not state and self.groups.were_zeroed() and not plan.any_gradient_on_any_rank()
            if is_idle and norm.are_all_idle():
                # This is distributed checkpointing's dummy step, whose only purpose is to make the state.
                self._keep(tensors, state)
                return []
            first = plan.workspaces[0]
            if because := self.groups.why_outdated(None if first.is_host else first.device):
                self.leave_device(because)
            if first.is_host:
                is_applied = self._begin_on_host(plan, settings, signals, norm)
            else:
                is_applied = self._begin_on_device(groups, state, plan, settings, signals, norm)
            self.clipped_by = None if settings.max_grad_norm is None else first.buffers.control
            deferred = []
            if is_applied:
                self._keep(tensors, state)
                deferred = plan.run(may_skip=not self.groups.host_knows, defer=defer)
                torch.autograd.graph.increment_version(tensors.stepped_weights())
                self.last = tensors, tensors.has_gradient
            self.groups.count(skipped=not is_applied)
            return deferred
        finally:
            plan.release()

    def _begin_on_host(self, plan: StepPlan, settings: Settings, signals: Signals, norm: NormGroup) -> bool:
        """Make the control vector. False if an overflow skips the step."""
        (workspace,) = plan.workspaces
        lrs = self.groups.lrs(None)
        workspace.write_coefficients(settings.table)
        signals = norm.completed(signals, clips=settings.max_grad_norm is not None)
        control.on_host(workspace.buffers.control.numpy(), lrs, signals, settings.max_grad_norm)
        return signals.found_inf is None or not signals.found_inf

    def _begin_on_device(
        self,
        groups: list[Group],
        state: dict[Tensor, Any],
        plan: StepPlan,
        settings: Settings,
        signals: Signals,
        norm: NormGroup,
    ) -> bool:
        """Have the device make the control vector. Only the device will know if the step is skipped."""
        first = plan.workspaces[0]
        lrs = self.groups.lrs(first.device)
        if capturing := memory.is_capturing(first.device):
            self._graphs.check(plan)
        else:
            # Tables of learning rates save an upload. A capture needs them, but cannot make them.
            with_tables = signals.found_inf is not None or first.device.type in ("cuda", "cpu")
            self.groups.prepare(
                first.device, with_tables=with_tables, was_replayed=bool(self._graphs.captured)
            )
            self._protect_buffers(plan)
        if capturing or signals.found_inf is not None:
            self.groups.stop_counting_on_host()

        sources = self.groups.sources(lrs)
        first.write_sources(sources, settings.max_grad_norm)
        for workspace in plan.workspaces:
            workspace.write_coefficients(settings.table)
            if capturing:
                self._graphs.record(groups, state, plan, settings, sources)
            else:
                workspace.send()
        signals = norm.completed(signals, clips=settings.max_grad_norm is not None)
        assert self.groups.on_device is not None
        plan.tick(self.groups.on_device, sources, signals)
        if capturing:
            self._graphs.record_guard()
        return True

    def _protect_buffers(self, plan: StepPlan) -> None:
        """When a step comes on another stream than the last step, tell the allocator which buffers it will use."""
        streams = [memory.current_stream(workspace.device) for workspace in plan.workspaces]
        if streams != self._streams:
            self._streams = streams
            memory.use_on_current_stream([*plan.buffers(), *self.groups.buffers()])

    def _keep(self, tensors: StepTensors, state: dict[Tensor, Any]) -> None:
        if tensors is not self._tensors:
            tensors.commit(state)
            self._tensors = tensors
