"""What all the optimizers share: groups, the one `step`, and saving and loading."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from longstride import _torch
from longstride.backends.control import NORM, Signals
from longstride.backends.selection import BackendSelector
from longstride.integrations import deepspeed
from longstride.optim import new_group, options, partial_views, stats
from longstride.optim.loading import migrations, reading, saved_form
from longstride.optim.zero import ZeroSteps
from longstride.rule.contract import Group, Rule
from longstride.rule.options import STATE_DTYPE, switch
from longstride.step import lr_scale
from longstride.step import state as states
from longstride.step.gather import keys_of
from longstride.step.groups import Groups, counts_in
from longstride.step.learning_rates import Schedule
from longstride.step.lr_scale import LR_SCALE, NEUTRAL, Neutral
from longstride.step.plan import Deferred
from longstride.step.quantised_state import ORDER
from longstride.step.settings import Setup
from longstride.step.stepper import Stepper

LearningRate = float | Tensor | Schedule


class FusedOptimizer(torch.optim.Optimizer):
    """The base of the classes that `ls.optimizer` makes. Their constructors fill in `lr` and the options."""

    function: ClassVar[Callable[..., Any]]
    _rule: ClassVar[Rule]
    _hints: ClassVar[Sequence[str]]
    # Whether the last check of pipelines was for a step that clips.
    _checked_with_clip: bool | None = None

    def __init__(self, params: ParamsT, lr: Any = None, *_: Any, **given: Any) -> None:
        rule, dialect = self._rule, given.pop("dialect", None)
        replicas, norm_group = (_process_group(name, given) for name in ("process_group", "norm_group"))
        replays = switch("cuda_graph", given.pop("cuda_graph", True))
        setup = Setup(BackendSelector(given.pop("backend")), replicas, replays, norm_group)
        self._start(Groups(), setup, switch("fused_grad_scaler", given.pop("fused_grad_scaler")))
        hints = {name: given.pop(name) for name in self._hints}
        defaults = options.resolve(rule, dialect, given)
        if defaults[STATE_DTYPE] == "float32":
            del defaults[STATE_DTYPE]
        partial_views.check_zero_redundancy(defaults["max_grad_norm"])
        schedule = new_group.as_schedule(lr)
        lr = options.stored(rule, "lr", lr) if schedule is None else new_group.FirstRate(schedule)
        super().__init__(params, {"lr": lr, **defaults, **hints, "dialect": dialect})

    @property
    def dialect(self) -> str | None:
        """The name of the set of defaults. None in a class of your own."""
        return (self._owner().members or [self.defaults])[0]["dialect"]

    @property
    def backend(self) -> str:
        """The back end that was asked for."""
        return self._stepper.setup.selector.requested

    @property
    def backends_used(self) -> tuple[str, ...]:
        """The back ends that ran the last step."""
        steppers = [each.stepper for each in self._zero.steppers] or [self._stepper]
        plans = [each.last[0].plan for each in steppers if each.last]
        return tuple(sorted({bucket.backend for plan in plans for bucket in plan.buckets}))

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of all the gradients that the last step's `max_grad_norm` saw, before it clipped them.

        It is a new float32 tensor on the device, and getting it does not wait. It is None if the last step had
        no `max_grad_norm`; with `float("inf")` a step measures the norm and never clips.
        """
        vector = self._stepper.clipped_by
        return None if vector is None else vector[NORM].to(torch.float32, copy=True)

    @property
    def applied_updates(self) -> int:
        """How many steps have been applied, which is the position of a schedule given as `lr`."""
        return self._owner().counts()[0]

    @property
    def skipped_updates(self) -> int:
        """How many steps an overflow has skipped. GradScaler tells this only under `fused_grad_scaler=True`."""
        return self._owner().counts()[1]

    def stats(self) -> dict[str | int, stats.Stats]:
        """What the last step measured, by parameter name where the groups have names, else by position.

        Each value is a named tuple `(weight_norm, update_norm, trust_ratio)`, with None for what was not
        measured. The update's norm is the one that the trust ratio divides by, and for Muon that of the
        direction before it is orthogonalised. This waits for the device.
        """
        if self._zero.steppers:
            return stats.of_partitions(self._zero.steppers)
        return stats.collect(keys_of(self.param_groups), self._stepper.last, self.state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which may set any option but `dialect`, `backend` and `max_grad_norm`.

        Its `lr` may be a schedule of its own, and its `lr_scale` multiplies any learning rate, once. With a
        `"rule"`, such as "adamw" or a class from `optimizer`, it takes that rule's steps and options.
        """
        owner, groups = self._owner(), self.param_groups
        applied, skipped = owner.counts()
        group = self._resolved(param_group, groups)
        schedule = new_group.schedule_of(group, new_group.as_schedule(self.defaults["lr"]))
        new_group.check_schedule(group, applied, owner.schedules)
        group["lr"] = new_group.first_lr(schedule or group["lr"], applied, group, groups)
        # torch checks the parameters, and appends the group if they pass.
        super().add_param_group(group)
        groups.pop()
        self._stepper.leave_device(because="A parameter group has been added")
        # As in torch, the caller's own dict becomes the group.
        param_group.clear()
        param_group.update(group)
        groups.append(param_group)
        owner.replace([param_group], [schedule], (applied, skipped), first=len(groups) - 1)
        self._owner()
        self._stepper.setup.selector.announce(group["params"])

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
                for traceable in self._step_outside_graph(defer=True):
                    traceable()
            else:
                self._step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, as tensors and plain values. Of a schedule it holds only the position."""
        self._owner()

        def make_plain(_: Any, saved: dict[str, Any]) -> None:
            # A user's hook may have changed the groups.
            for group, counts in zip(saved["param_groups"], self._owner().plain_values(), strict=True):
                group.update(counts | lr_scale.visible(group))
                if any(ORDER in saved["state"].get(index, ()) for index in group["params"]):
                    group.setdefault(STATE_DTYPE, "float32")  # The key has been removed since the last step.
                group.update(
                    saved_form.marks(self._rule, group) | saved_form.plain_options(self._rule, group)
                )
                if group.get("rule") not in (None, "adamw"):
                    group["rule"] = self._rule.of(group).label
                group.pop("backend", None)
                for index in saved["state"].keys() & group["params"]:
                    saved["state"][index] = states.for_saving(saved["state"][index])

        with self.register_state_dict_post_hook(make_plain, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a state saved by this optimizer, or by its counterpart in torch, timm or apex.

        The saved options replace the live ones; schedules, the back end and `state_dtype` stay. Tensors are
        copied, and converted to that dtype. A state that does not fit is refused, with nothing changed.
        """
        state: dict[Any, Any] = {}
        live_lrs: list[Any] = []

        # torch would cast the state to the parameters' dtype, so torch gets only the groups. These two hooks run
        # after the user's hooks have seen the dict, and before the user's hooks see the result.
        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = reading.read(saved, self._rule, self.param_groups, self._owner().schedules)
            state.update(loaded)
            self._stepper.leave_device(because="A state has been loaded")
            live_lrs.extend(group["lr"] for group in self.param_groups)
            return {"state": {}, "param_groups": groups}

        def install(_: Any) -> None:
            self.state.update(state)
            for group, live_lr in zip(self.param_groups, live_lrs, strict=True):
                if isinstance(live_lr, Tensor):  # The user or a compiled step may hold this tensor.
                    group["lr"] = live_lr.fill_(float(group["lr"]))
            first = self.param_groups[0]
            self.defaults |= {name: first[name] for name in new_group.OPTIMIZER_WIDE}
            self._stepper.groups.replace(self.param_groups, self._stepper.groups.schedules, counts_in(first))

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        if self._stepper.setup.norm_group is not None:
            raise TypeError(
                "An optimizer with a norm_group cannot be pickled or copied. Save its state_dict()."
            )
        plain = self._owner().plain_values()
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
                "schedules": self._stepper.groups.schedules,
                "cuda_graph": self._stepper.setup.replays,
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "longstride"})
        # torch's load_state_dict comes through here as well, with only the state and the groups.
        if ours := state.get("longstride"):
            setup = Setup(BackendSelector(ours["backend"]), replays=ours.get("cuda_graph", True))
            self._start(Groups(self.param_groups, ours["schedules"]), setup, ours["fused_grad_scaler"])
            if ours["default_schedule"] is not None:
                self.defaults["lr"] = new_group.FirstRate(ours["default_schedule"])
            migrations.migrate_unpickled(self._rule, self.defaults, self.param_groups, ours)
        self._stepper.forget()
        self._zero.steppers.clear()

    def _step(self, *, defer: bool = False) -> Deferred:
        self._owner()
        call = deepspeed.current_call(self.param_groups)
        if call.is_dummy or not call.groups:
            return []
        settings = self._stepper.reader.read(call.groups)
        # GradScaler sets these two during its call. Without gradients, `found_inf` is the integer 0.
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        signals = Signals(found_inf if isinstance(found_inf, Tensor) else None, grad_scale)
        if call.zero is not None:
            self._zero.step(call, self.state, settings, signals)
            return []
        if self._checked_with_clip is not (clips := settings.max_grad_norm not in (None, math.inf)):
            partial_views.check_pipeline(call.groups, clips, self._stepper.setup.norm_group)
            self._checked_with_clip = clips
        return self._stepper.step(call.groups, self.state, settings, signals, defer=defer)

    _step_outside_graph = _torch.opaque(_step)

    def _owner(self) -> Groups:
        """The owner of the groups, after it has taken in what was changed directly in `param_groups`."""
        owner = self._stepper.groups
        if not owner.are(groups := self.param_groups):
            # While ZeRO steps one group, `param_groups` lacks the other groups.
            groups = deepspeed.current_call(groups).groups
        if not owner.are(groups):
            default_schedule = new_group.as_schedule(self.defaults["lr"])
            new_group.adopt(groups, self._stepper, self._resolved, default_schedule, self._earlier_schedules)
        for group, schedule in zip(owner.members, owner.schedules, strict=True):
            if schedule is None and type(scale := group.get(LR_SCALE, NEUTRAL)) is not Neutral:
                options.stored(self._rule, LR_SCALE, scale)
                lr_scale.hold(group, keeps_key=migrations.keeps_scale_key(self._rule, group))
        return owner

    def _resolved(self, given: Any, others: Sequence[Group]) -> Group:
        """A checked and completed copy of a new group. A subclass may add its own checks."""
        return new_group.resolved(given, self._rule, self.defaults, others, self.backend)

    def _schedule_of(self, group_index: int) -> Schedule | None:
        return self._owner().schedules[group_index]

    def _start(self, groups: Groups, setup: Setup, fused_grad_scaler: bool) -> None:
        self._stepper = Stepper(self._rule, setup, groups)
        self._zero = ZeroSteps(self._stepper)
        self._earlier_schedules, self._fused_grad_scaler = WeakIdKeyDictionary(), fused_grad_scaler
        _torch.use_fused_scaler_protocol(self, fused_grad_scaler)


def _process_group(name: str, given: dict[str, Any]) -> Any:
    if not isinstance(group := given.pop(name, None), dist.ProcessGroup | None):
        raise TypeError(f"{name} must be a group that this rank is in, not {group!r}.")
    return group
