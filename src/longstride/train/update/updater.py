"""Stepping, saving and loading an optimizer, with one class for our optimizers and one for outside optimizers."""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor

from longstride import _torch
from longstride.train.objective.task import Task
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import ScheduleFunction
from longstride.train.recipe.timeline import Timeline
from longstride.train.update.gradient_norm import all_reduce_norm
from longstride.train.update.optimizer import build_optimizer, clip_left_to_trainer
from longstride.train.update.option_schedules import option_schedulers
from longstride.train.update.stand_ins import StandIns, is_sharded

Group = dict[str, Any]

# What torch.compile and torch's activation checkpointing add to a parameter's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


class Updater(ABC):
    """A recipe's optimizer with its schedules, its loss scaling and its clip.

    Attributes:
        schedule: The learning rate of each update.
        parameters: The optimizer's parameters, under the names that its saved state uses.
        skipped_outside: How many steps of an outside optimizer have been skipped.
    """

    def __init__(
        self,
        recipe: Recipe,
        timeline: Timeline,
        schedule: ScheduleFunction,
        task: Task,
        scaler: GradScaler,
        replicas: Any,
        reference_model: nn.Module | None,
    ) -> None:
        table, self.schedule, self.scaler = recipe.optimizer, schedule, scaler
        may_skip_steps = scaler.is_enabled() or recipe.max_skipped_updates > 0
        self._stand_ins = StandIns(list(task.parameters()) if isinstance(self, OutsideUpdater) else [])
        self.optimizer = optimizer = build_optimizer(
            table,
            task.model,
            schedule,
            task.loss_parameters(),
            may_skip_steps,
            replicas,
            self._stand_ins.of,
            reference_model,
        )
        self._schedulers = option_schedulers(optimizer, recipe, timeline)
        self._clip = clip_left_to_trainer(table)
        self.skipped_outside, self._loss_prefix = 0, f"{task.loss_name}."
        names = {
            self._stand_ins.of(param): _WRAPPERS.sub("", name)
            for name, param in task.trained().named_parameters()
        }
        self.parameters: dict[str, Tensor] = {
            names[param]: param for group in optimizer.param_groups for param in group["params"]
        }
        self._is_partly_sharded = len(set(map(is_sharded, self.parameters.values()))) > 1
        # A schedule-free optimizer trains one set of weights, and swaps in another set for evaluation.
        self._has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """Return the optimizer's name, and the back end that was asked for."""

    @abstractmethod
    def backends_used(self) -> str:
        """Name the back ends that ran the last step."""

    @abstractmethod
    def applied_updates(self, steps: int) -> int:
        """Count how many of the run's first `steps` updates were not skipped. This may wait for the device."""

    @abstractmethod
    def _step_unless(self, skips: Tensor) -> None:
        """Take a step without loss scaling, unless `skips` is 1."""

    @abstractmethod
    def _load(self, state: dict[str, Any], keeps_own_options: bool) -> None:
        """Load a state that has an entry in its groups for each of `parameters`."""

    def prepare_update(self, step: int) -> None:
        """Write the scheduled options of update `step` into the groups. No CUDA graph can do this."""
        for scheduler in self._schedulers:
            scheduler.step(step)
        self.use_training_weights()

    def step(self, skips: Tensor | None = None) -> None:
        """`skips` is a scalar on the device. If it is 1, the weights, the state and the schedule stay as they are."""
        self._stand_ins.take_gradients()
        if skips is not None and not self.scaler.is_enabled():
            self._step_unless(skips)
            return
        if skips is not None:  # The loss scaling skips a step on all ranks if any gradient is not finite.
            smallest = sorted(filter(Tensor.numel, self._gradients()), key=Tensor.numel)[:1]
            _torch.scale_all(_torch.local_shards(smallest), torch.where(skips != 0, math.nan, 1.0))
        self._step()

    def _step(self) -> None:
        scaler = self.scaler
        optimizer = self._for_scaler() if scaler.is_enabled() and self._is_partly_sharded else self.optimizer
        if self._clip is not None:
            scaler.unscale_(optimizer)
            factor = (self._clip / (all_reduce_norm(self._gradients()) + 1e-6)).clamp(max=1)
            _torch.scale_all(_torch.local_shards(self._gradients()), factor)
        scaler.step(optimizer)
        scaler.update()

    def all_reduce_grad_norm(self) -> Tensor:
        """Return the norm of all the gradients, before any clip and with any loss scaling."""
        self._stand_ins.take_gradients()
        return all_reduce_norm(self._gradients())

    def gather_trust_ratios(self) -> dict[str, float]:
        """Return the last step's trust ratio for each parameter that is adapted."""
        return {}

    def use_training_weights(self) -> None:
        if self._has_modes:
            self.optimizer.train()

    def use_evaluation_weights(self) -> None:
        if self._has_modes:
            self.optimizer.eval()

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, with the parameters' names in place of their indices."""
        state = self.optimizer.state_dict()
        indices = [index for group in state["param_groups"] for index in group["params"]]
        names = dict(zip(indices, self.parameters, strict=True))
        return state | {
            "state": {names.get(index, index): entry for index, entry in state["state"].items()},
            "param_groups": [
                group | {"params": [names[index] for index in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def load_state_dict(
        self, state: Mapping[str, Any], *, keeps_own_options: bool = False, restarts_loss: bool = False
    ) -> None:
        """Go on from a `state_dict`, whose groups may divide the parameters in another way.

        Args:
            state: A tensor with its parameter's shape must be sharded as the parameter is. Other tensors are whole.
            keeps_own_options: Whether the live options stay. Otherwise the saved options replace them.
            restarts_loss: Whether the loss's parameters start afresh.
        """
        groups, entries = state["param_groups"], state["state"]
        own_loss_groups = list(filter(self._is_of_loss, self.state_dict()["param_groups"]))
        saved_loss_names = [set(group["params"]) for group in groups if self._is_of_loss(group)]
        if restarts_loss or saved_loss_names != [set(group["params"]) for group in own_loss_groups]:
            groups = [group for group in groups if not self._is_of_loss(group)] + own_loss_groups
            entries = {
                name: entry for name, entry in entries.items() if not str(name).startswith(self._loss_prefix)
            }
        self._load({**state, "state": entries, "param_groups": groups}, keeps_own_options)

    def _is_of_loss(self, group: Group) -> bool:
        return any(name.startswith(self._loss_prefix) for name in group["params"][:1])

    def _gradients(self) -> list[Tensor]:
        return [param.grad for param in self.parameters.values() if param.grad is not None]

    def _for_scaler(self) -> Any:
        """GradScaler cannot take whole gradients among sharded gradients, so it is shown them as replicated DTensors.

        It learns from the first gradient that the ranks must agree on an overflow, so the sharded gradients come first.
        """
        mesh = next(param.device_mesh for param in self.parameters.values() if isinstance(param, DTensor))
        holders = []
        for gradient in sorted(self._gradients(), key=lambda each: not is_sharded(each)):
            shown = gradient if isinstance(gradient, DTensor) else DTensor.from_local(gradient, mesh)
            holders.append(holder := shown.detach())
            holder.grad = shown
        return SimpleNamespace(param_groups=[{"params": holders}], step=self.optimizer.step)


class FusedUpdater(Updater):
    """Fused optimizers and their subclasses follow the learning rate's schedule, and count their own updates."""

    def describe(self) -> tuple[str, str]:
        name, dialect = type(self.optimizer).__name__, self.optimizer.dialect
        return f"{name} ({dialect})" if dialect else name, self.optimizer.backend

    def backends_used(self) -> str:
        return "+".join(self.optimizer.backends_used)

    def applied_updates(self, steps: int) -> int:
        return self.optimizer.applied_updates

    def gather_trust_ratios(self) -> dict[str, float]:
        stats = self.optimizer.stats().items()
        return {name: float(each.trust_ratio) for name, each in stats if each.trust_ratio is not None}

    def _step_unless(self, skips: Tensor) -> None:
        if _torch.takes_overflow_flag(self.optimizer):
            with patch.object(self.optimizer, "found_inf", skips, create=True):
                self._step()
        elif not skips:  # A subclass may lack that option, and then the host has to wait for the device.
            self._step()

    def _load(self, state: dict[str, Any], keeps_own_options: bool) -> None:
        """The optimizer itself moves each parameter's state into that parameter's present group."""
        if not keeps_own_options:
            self.optimizer.load_state_dict(state)
            return
        own_groups = [dict(group) for group in self.optimizer.param_groups]
        # The new schedule is meant to be read from the saved update on, which this learning rate confirms.
        lr = self.schedule(state["param_groups"][0]["applied_updates"])
        groups = [group | {"lr": lr * group.get("lr_scale", 1.0)} for group in state["param_groups"]]
        self.optimizer.load_state_dict(state | {"param_groups": groups})
        for group, own in zip(self.optimizer.param_groups, own_groups, strict=True):
            counts = {key: group[key] for key in ("applied_updates", "skipped_updates")}
            group.clear()
            group.update(own | counts | {"lr": lr * own.get("lr_scale", 1.0)})


class OutsideUpdater(Updater):
    """For any other optimizer, the trainer writes the learning rate and counts the skipped updates."""

    def describe(self) -> tuple[str, str]:
        return type(self.optimizer).__name__, self.backends_used()

    def backends_used(self) -> str:
        return type(self.optimizer).__module__.partition(".")[0]

    def applied_updates(self, steps: int) -> int:
        return steps - self.skipped_outside

    def prepare_update(self, step: int) -> None:
        lr = self.schedule(self.applied_updates(step))
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        super().prepare_update(step)

    def _step_unless(self, skips: Tensor) -> None:
        if skips:
            self.skipped_outside += 1
        else:
            self._step()

    def _step(self) -> None:
        scale = self.scaler.get_scale()
        super()._step()
        self.skipped_outside += self.scaler.get_scale() < scale

    def _load(self, state: dict[str, Any], keeps_own_options: bool) -> None:
        saved_group_of = {name: group for group in state["param_groups"] for name in group["params"]}
        if different := saved_group_of.keys() ^ self.parameters.keys():
            raise ValueError(f"Only one of the two runs trains {min(different)}.")
        # Whatever else an optimizer keeps in its groups, such as its counts, always comes from the saved groups.
        options = {*inspect.signature(type(self.optimizer)).parameters, "lr", "weight_decay", "lr_scale"}
        groups = []
        for own in self.state_dict()["param_groups"]:
            saved = saved_group_of[own["params"][0]]
            if keeps_own_options or set(saved["params"]) != set(own["params"]):
                saved = {key: value for key, value in saved.items() if key not in options}
            groups.append(own | saved | {key: own[key] for key in ("params", "param_names") if key in own})
        self.optimizer.load_state_dict(state | {"param_groups": groups})

        for name, param in self.parameters.items():
            for key, value in state["state"].get(name, {}).items():
                if isinstance(value, Tensor) and isinstance(
                    loaded := self.optimizer.state[param].get(key), Tensor
                ):
                    # A count of steps stays a plain tensor, although it has the shape of a scalar parameter.
                    self.optimizer.state[param][key] = (
                        loaded if key == "step" else _as_saved(loaded, value, param)
                    )


def _as_saved(loaded: Tensor, saved: Tensor, param: Tensor) -> Tensor:
    """Correct a state tensor that torch's `load_state_dict` has made from `saved`."""
    # torch has rounded the float32 state of a 16-bit weight to the weight's dtype.
    if loaded.dtype != saved.dtype:
        loaded = saved.to(loaded.device)
    if isinstance(param, DTensor) and not isinstance(loaded, DTensor) and loaded.ndim == param.ndim:
        return DTensor.from_local(loaded, param.device_mesh)  # For example, one statistic for each row.
    return loaded
