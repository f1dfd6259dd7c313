"""One step, after the closure: gather, check, and only then change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longstride import _torch
from longstride.backends import control, upload
from longstride.backends.choice import Chooser
from longstride.backends.control import Signals
from longstride.backends.plan import Plan
from longstride.backends.rule import Rule
from longstride.optim.capture import Graphs
from longstride.optim.clock import Clock
from longstride.optim.roster import Roster
from longstride.optim.settings import Settings, SettingsReader
from longstride.optim.stats import LastStep

Deferred = list[Callable[[], None]]


class Stepper:
    """What an optimizer carries from one step to the next, apart from its state. None of it is saved.

    Attributes:
        last: What `stats()` needs of the last step that ran.
    """

    def __init__(self, rule: Rule, reader: SettingsReader, chooser: Chooser, clock: Clock) -> None:
        self.reader, self.chooser, self.clock = reader, chooser, clock
        self._rule, self._graphs = rule, Graphs(reader, clock)
        self._streams: list[Any] = []
        self.forget()

    def forget(self) -> None:
        """Let go of the parameters and their state."""
        self._roster: Roster | None = None
        self.last: LastStep | None = None

    def step(self, optimizer: Any, *, defer: bool = False) -> Deferred:
        """With `defer`, the arithmetic that `torch.compile` can trace is returned instead of done."""
        groups, state = optimizer._groups(), optimizer.state
        if not groups:
            return []
        settings = self.reader.read(groups)
        roster = self._roster
        if roster is None or not roster.bind(groups, state, settings):
            roster = Roster(self._rule, groups, state, settings, self.chooser)
        try:
            if not state and self.clock.rates_were_zeroed(groups) and not roster.plan.any_gradient():
                # Distributed checkpointing's dummy step, whose only purpose is to make the state.
                self._adopt(roster, state)
                return []
            return self._run(optimizer, roster, settings, defer)
        finally:
            roster.plan.release()

    step_outside_graph = _torch.opaque(step)

    def _run(
        self, optimizer: torch.optim.Optimizer, roster: Roster, settings: Settings, defer: bool
    ) -> Deferred:
        groups, clock, plan = optimizer.param_groups, self.clock, roster.plan
        # GradScaler sets these two for the length of the call. The flag is the integer 0 without gradients.
        found_inf, grad_scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        found_inf = found_inf if isinstance(found_inf, Tensor) else None
        device, on_device = plan.control_place(self.chooser)
        rates = clock.rates(groups, device if on_device else None)
        if capturing := upload.is_capturing(device):
            self._graphs.refuse_uncapturable(groups, plan)
        if on_device:
            clock.prepare(groups, device, on_device, unseen=found_inf is not None)
        else:
            clock.host_leads(groups, because="The step has left the device")
            if found_inf is not None and found_inf:
                clock.count(groups, skipped=True)
                return []

        self._adopt(roster, optimizer.state)
        if not capturing:
            self._protect_buffers(plan)
        coefficients = plan.send(settings.table)
        squares = None if settings.max_grad_norm is None else plan.grad_squares(coefficients, device)
        signals = Signals(found_inf, grad_scale, squares, settings.max_grad_norm)
        vector = clock.tick(groups, rates, signals) if on_device else control.on_host(rates, signals)
        deferred = plan.run(coefficients, vector, may_skip=clock.device_leads, defer=defer)
        torch.autograd.graph.increment_version(roster.weights)
        self.last = LastStep(roster, settings.coefficients, vector)
        if not clock.device_leads:
            clock.count(groups, skipped=False)
        if capturing:
            self._graphs.add(optimizer, plan, settings)
        return deferred

    def _protect_buffers(self, plan: Plan) -> None:
        """When a step comes on another stream than the last, tell the allocator what it will use there."""
        streams = upload.current_streams(plan.devices)
        if streams != self._streams:
            self._streams = streams
            upload.use_on_current_stream([*plan.buffers(), *self.clock.buffers()])

    def _adopt(self, roster: Roster, state: dict[Tensor, Any]) -> None:
        if roster is not self._roster:
            roster.commit(state)
            self._roster = roster
