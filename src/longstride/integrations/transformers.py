"""Builds an optimizer, with longstride's parameter groups, inside transformers' Trainer."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
from torch import nn

from longstride.optim.groups import param_groups
from longstride.optim.muon import Muon
from longstride.optim.routing import muon_groups

__all__ = ["optimizer_factory"]


def optimizer_factory(
    kind: type[torch.optim.Optimizer], /, **options: Any
) -> Callable[[], Callable[..., torch.optim.Optimizer]]:
    """What Trainer takes in place of an optimizer's class: `optimizer_cls_and_kwargs=(optimizer_factory(ls.Muon), {})`.

    Trainer then has the groups made from its model, by `muon_groups` for Muon and otherwise by `param_groups`. Frozen
    parameters are left out. Unless they are given, `lr` and `weight_decay` come from the `TrainingArguments`.

    Args:
        kind: The optimizer's class.
        options: Options of the optimizer, or of the function that makes the groups. The dict in
            `optimizer_cls_and_kwargs` may hold both kinds too, and takes precedence.

    Example:
        >>> import torch, longstride as ls
        >>> from longstride.integrations.transformers import optimizer_factory
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> optimizer = optimizer_factory(ls.Muon, adamw={"eps": 1e-10})()(model, lr=0.02)
        >>> [(group.get("rule"), group["eps"]) for group in optimizer.param_groups]
        [(None, 1e-07), ('adamw', 1e-10), ('adamw', 1e-10)]
    """
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise TypeError(f"optimizer_factory takes an optimizer's class, such as ls.Muon, not {kind!r}.")
    # Trainer never calls the factory in this case, so the config has to be refused here.
    deepspeed = sys.modules.get("transformers.integrations.deepspeed")
    if deepspeed is not None and "optimizer" in (deepspeed.deepspeed_config() or ()):
        raise ValueError(
            f'DeepSpeed\'s config has a section "optimizer", which Trainer would use in place of {kind.__name__}. '
            "Remove that section."
        )
    return partial(_Factory, kind, options)


class _Factory:
    def __init__(self, kind: type[torch.optim.Optimizer], options: dict[str, Any]) -> None:
        self._kind, self._options = kind, options

    def __call__(self, model: nn.Module, training_args: Any = None, **given: Any) -> torch.optim.Optimizer:
        """axolotl passes the training arguments. Trainer does not, so they are taken from the calling Trainer."""
        options, arguments = self._options | given, training_args or _arguments_of_calling_trainer()
        if callable(options.get("lr")):
            raise ValueError(
                "Trainer drives the learning rate with its own scheduler, so lr must be a number. Choose the schedule "
                "with lr_scheduler_type."
            )
        if arguments is not None:
            options.setdefault("lr", arguments.learning_rate)
            # An optimizer that has no such option refuses only a decay that the user has set.
            if arguments.weight_decay or "weight_decay" in inspect.signature(self._kind).parameters:
                options.setdefault("weight_decay", arguments.weight_decay)
        make_groups: Any = muon_groups if issubclass(self._kind, Muon) else param_groups  # type: ignore[arg-type]
        for_groups = options.keys() & inspect.signature(make_groups).parameters
        groups = make_groups(model, **{name: options.pop(name) for name in for_groups})
        return self._kind([group for group in map(_trainable, groups) if group["params"]], **options)


def _trainable(group: dict[str, Any]) -> dict[str, Any]:
    named = {
        name: p for name, p in zip(group["param_names"], group["params"], strict=True) if p.requires_grad
    }
    return group | {"params": list(named.values()), "param_names": list(named)}


def _arguments_of_calling_trainer() -> Any:
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    callers = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
    return next((caller.args for caller in callers if isinstance(caller, module.Trainer)), None)
