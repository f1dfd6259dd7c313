"""What all the optimizers share: groups, the one `step`, and saving and loading."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from longstride import _torch
from longstride.backends.choice import Chooser
from longstride.backends.rule import Options, Rule
from longstride.optim import assigned_groups, checkpoint, new_group, options, stats
from longstride.optim.clock import APPLIED, SKIPPED, Clock, Schedule
from longstride.optim.options import Catalog
from longstride.optim.roster import keys_of
from longstride.optim.settings import Group, SettingsReader
from longstride.optim.stepper import Stepper

LearningRate = float | Tensor | Schedule


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule and its options, and hands its constructor's `locals()` to this one."""

    _rule: ClassVar[Rule]
    _catalog: ClassVar[Catalog]
    _known_groups: list[Group]
    """The groups that have been checked, and that the clock's schedules belong to."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        given = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        given |= given.pop("unknown", {})
        params: ParamsT = given.pop("params")
        lr, dialect = given.pop("lr"), given.pop("dialect")
        self._start(
            given.pop("backend"), options.checked("fused_grad_scaler", given.pop("fused_grad_scaler")), []
        )
        hints = {name: given.pop(name) for name in options.HINTS if name in given and name in arguments}
        defaults = self._catalog.resolve(dialect, given)
        schedule = new_group.as_schedule(lr)
        lr = options.stored("lr", lr) if schedule is None else new_group.FirstRate(schedule)
        defaults = {"lr": lr, **defaults, **hints, "dialect": dialect}
        if defaults["max_grad_norm"] is not None and _torch.built_by_zero_redundancy():
            raise ValueError(
                "Under ZeroRedundancyOptimizer each rank steps only its share of the tensors, so max_grad_norm "
                f"(here {defaults['max_grad_norm']}) would clip by a part of the norm. Pass max_grad_norm=None, "
                "and call ls.ops.clip_grad_norm_ on the model's parameters before the step."
            )
        super().__init__(params, defaults)

    @property
    def dialect(self) -> str:
        """The name of the set of defaults."""
        return (self._groups() or [self.defaults])[0]["dialect"]

    @property
    def backend(self) -> str:
        """The back end that was asked for."""
        return self._stepper.chooser.requested

    @property
    def backends_used(self) -> tuple[str, ...]:
        """The back ends that ran the last step."""
        batches = self._stepper.last.roster.plan.batches if self._stepper.last else ()
        return tuple(sorted({batch.backend for batch in batches}))

    @property
    def applied_updates(self) -> int:
        """How many steps have been applied, which is the position of a schedule given as `lr`."""
        return self._counts()[0]

    @property
    def skipped_updates(self) -> int:
        """How many steps an overflow has skipped. GradScaler tells this only under `fused_grad_scaler=True`."""
        return self._counts()[1]

    def stats(self) -> dict[str | int, stats.Stats]:
        """What the last step measured, by parameter name where the groups have names, else by position.

        Each value is a named tuple `(weight_norm, update_norm, trust_ratio)`, with None for what was not
        measured. The update's norm is the one that the trust ratio divides by. This waits for the device.
        """
        return stats.collect(self._rule, keys_of(self.param_groups), self._stepper.last)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which may set any option but `dialect`, `backend` and `max_grad_norm`.

        Its `lr` may be a schedule of its own, and its `lr_scale` multiplies a schedule.
        """
        groups = self._groups()
        applied, skipped = self._clock.counts(groups)
        group = self._resolved(param_group, groups)
        schedule = new_group.schedule_of(group, new_group.as_schedule(self.defaults["lr"]))
        group["lr"] = new_group.first_rate(schedule or group["lr"], applied, group, groups)
        # torch's checks of the parameters, which append the group if it passes.
        super().add_param_group(group)
        groups.pop()
        self._clock.host_leads(groups, because="A parameter group has been added")
        # As in torch, the caller's own dict becomes the group.
        param_group.clear()
        param_group.update(group)
        groups.append(param_group)
        self._known_groups.append(param_group)
        self._clock.schedules.append(schedule)
        self._clock.publish(groups, applied, skipped, first=len(groups) - 1)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns.

        Gradients are never written. If anything is refused, weights and state stay as they were.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if torch.compiler.is_compiling():
                for traceable in self._stepper.step_outside_graph(self, defer=True):
                    traceable()
            else:
                self._stepper.step(self)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, as tensors and plain values. Of a schedule it holds only the position."""
        self._groups()
        if message := self._clock.dropped_message():
            warnings.warn(message, stacklevel=2)

        def make_plain(_: Any, saved: dict[str, Any]) -> None:
            for group, plain in zip(
                saved["param_groups"], self._clock.plain_values(self.param_groups), strict=True
            ):
                group.update(plain)
                group.update(checkpoint.identity(self._catalog, group))
                group.update(checkpoint.plain_options(self._catalog, group))
                group.pop("backend", None)

        with self.register_state_dict_post_hook(make_plain, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a state saved by this optimizer, or by its counterpart in torch, timm or apex.

        The saved options replace the live ones; schedules and the back end stay. Tensors are copied. A state
        that does not fit is refused, with nothing changed.
        """
        state: dict[Any, Any] = {}
        rates: list[Any] = []

        # torch would cast the state to the parameters' dtype, so the state goes round it, after the user's
        # hooks have seen the dict and before they see the result.
        def translate(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = checkpoint.read(saved, self._catalog, self._rule, self._groups(), self._clock)
            self._new_reader().read(groups)
            state.update(loaded)
            self._clock.host_leads(self.param_groups, because="A state has been loaded")
            rates.extend(group["lr"] for group in self.param_groups)
            return {"state": {}, "param_groups": groups}

        def install(_: Any) -> None:
            self.state.update(state)
            self._known_groups = list(self.param_groups)
            for group, rate in zip(self.param_groups, rates, strict=True):
                if isinstance(rate, Tensor):
                    # Whoever holds the tensor, such as a compiled step, goes on seeing the rate.
                    group["lr"] = rate.fill_(float(group["lr"]))
            first = self.param_groups[0]
            self.defaults |= {name: first[name] for name in new_group.WHOLE}
            self._clock.publish(self.param_groups, first[APPLIED], first[SKIPPED])

        with (
            self.register_load_state_dict_pre_hook(translate),
            self.register_load_state_dict_post_hook(install, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        plain = self._clock.plain_values(self._groups())
        groups = [
            group | values if values else group
            for group, values in zip(self.param_groups, plain, strict=True)
        ]
        default_schedule = getattr(self.defaults["lr"], "schedule", None)
        return super().__getstate__() | {
            "defaults": self.defaults | ({"lr": float(self.defaults["lr"])} if default_schedule else {}),
            "param_groups": groups if any(plain) else self.param_groups,
            "longstride": {
                "backend": self.backend,
                "fused_grad_scaler": self._fused_grad_scaler,
                "default_schedule": default_schedule,
                "schedules": self._clock.schedules,
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "longstride"})
        # torch's load_state_dict comes through here as well, with only the state and the groups.
        if ours := state.get("longstride"):
            self._start(ours["backend"], ours["fused_grad_scaler"], ours["schedules"])
            self._known_groups = list(self.param_groups)
            if ours["default_schedule"] is not None:
                self.defaults["lr"] = new_group.FirstRate(ours["default_schedule"])
            # An option that did not exist when the pickle was made takes its dialect's value.
            for group in (self.defaults, *self.param_groups):
                for name, value in self._catalog.resolve(group["dialect"], {}).items():
                    group.setdefault(name, value)
        self._stepper.forget()

    @staticmethod
    def _check_together(group: Options) -> None:
        """Raise if options that are each valid do not go together."""

    def _check_new_group(self, group: Options) -> None:
        """Raise for what is a mistake in a new group, though a scheduler may bring it about later."""

    def _groups(self) -> list[Group]:
        """`param_groups`, after taking in any groups that were assigned, added or removed directly."""
        groups, known = self.param_groups, self._known_groups
        if len(groups) != len(known) or not all(map(is_, groups, known)):
            default_schedule = new_group.as_schedule(self.defaults["lr"])
            assigned_groups.adopt(
                groups, known, self._clock, self._resolved, default_schedule, self._earlier_schedules
            )
            self._known_groups = list(groups)
        return groups

    def _resolved(self, given: Any, others: Sequence[Group]) -> Group:
        group = new_group.resolved(given, self._catalog, self.defaults, others, self.backend)
        self._check_together(group)
        self._check_new_group(group)
        return group

    def _schedule_of(self, group_index: int) -> Schedule | None:
        self._groups()
        return self._clock.schedules[group_index]

    def _counts(self) -> tuple[int, int]:
        if message := self._clock.dropped_message():
            raise RuntimeError(message)
        return self._clock.counts(self._groups())

    def _start(self, backend: str, fused_grad_scaler: bool, schedules: Sequence[Schedule | None]) -> None:
        self._clock, self._fused_grad_scaler = Clock(schedules), fused_grad_scaler
        self._known_groups, self._earlier_schedules = [], WeakIdKeyDictionary()
        self._stepper = Stepper(self._rule, self._new_reader(), Chooser(backend), self._clock)
        _torch.use_fused_scaler_protocol(self, fused_grad_scaler)

    def _new_reader(self) -> SettingsReader:
        return SettingsReader(self._rule, self._catalog.off, self._check_together)
