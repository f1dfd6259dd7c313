"""Keeps a captured step honest. A replay runs no Python, so a change of options has to be caught when made."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from longstride.backends.plan import Plan
from longstride.optim.clock import Clock
from longstride.optim.roster import keys_of, label_of
from longstride.optim.settings import Group, Settings, SettingsReader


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
            if isinstance(before["lr"], Tensor) or isinstance(self["lr"], Tensor):
                _refuse_other_rate_tensor(before["lr"], self["lr"])
            self._report()
        except Exception:
            self.clear()
            super().update(before)
            raise

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _refuse_other_rate_tensor(before: Any, after: Any) -> None:
    if before is not after:
        raise RuntimeError(
            "A CUDA graph has captured where this group's lr comes from. Change a tensor with fill_(), "
            "and a number by assigning another; leave a schedule's rate alone, or use ls.Scheduler instead."
        )


class Graphs:
    """The captured steps of one optimizer."""

    def __init__(self, reader: SettingsReader, clock: Clock) -> None:
        self._reader, self._clock = reader, clock
        self._captured: list[tuple[Plan, Settings]] = []
        self._tensors: list[Any] = []

    def refuse_uncapturable(self, groups: Sequence[Group], plan: Plan) -> None:
        params = [param for group in groups for param in group["params"]]
        for key, param in zip(keys_of(groups), params, strict=True):
            if param.requires_grad and param.grad is None:
                raise RuntimeError(
                    f"A CUDA graph would leave {label_of(key)} out for good, as it has no gradient now. "
                    "Give it one, or set its requires_grad to False."
                )
        if len(plan.devices) > 1:
            raise RuntimeError(f"A CUDA graph cannot capture a step over several devices: {plan.devices}.")
        if self._reader.has_mutable_values:
            raise RuntimeError("A CUDA graph cannot follow an option that is a tensor or a list, except lr.")

    def add(self, optimizer: Any, plan: Plan, settings: Settings) -> None:
        """Keep alive what a graph has the addresses of, and pass later changes of options on to it."""
        self._captured.append((plan, settings))
        self._tensors += [dict(state) for state in optimizer.state.values()]
        groups = optimizer.param_groups
        groups[:] = [WatchedGroup(group, lambda: self._pass_on(optimizer)) for group in groups]
        optimizer._known_groups = list(groups)

    def _pass_on(self, optimizer: Any) -> None:
        # If the list of groups has changed meanwhile, taking that in ends the graphs.
        groups = optimizer._groups()
        if not self._clock.captured:
            return
        settings, (_, latest) = self._reader.read(groups), self._captured[-1]
        same_clip = (settings.max_grad_norm is None) == (latest.max_grad_norm is None)
        if settings.shape != latest.shape or not same_clip or self._reader.has_mutable_values:
            raise RuntimeError(
                "This change needs other kernels than the ones that a CUDA graph has captured."
            )
        self._clock.rewrite(groups, settings.max_grad_norm)
        for plan, earlier in self._captured:
            if earlier.shape == settings.shape:
                plan.rewrite(settings.table)
