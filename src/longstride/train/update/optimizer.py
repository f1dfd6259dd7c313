"""Building the optimizer of a recipe: one of our optimizers, or any class by `module:name`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import longstride as ls
from longstride._messages import unknown
from longstride._structure.groups import with_layer_decay, with_lr_scales
from longstride.train.recipe.keys import OptimizerTable, Recipe
from longstride.train.recipe.options import arguments_for, unknown_option
from longstride.train.recipe.schedule import ScheduleFunction
from longstride.train.support import plugins
from longstride.train.support.errors import TrainingError

BUILT_IN = {
    name.lower(): value
    for name, value in vars(ls).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
}
_FUSED = ls.SGD.__mro__[1]
# The keys of Muon's table that are arguments of `ls.muon_groups`, and select parameters.
MUON_PATTERN_KEYS = ("no_muon", "row_blocks")


def class_of(table: OptimizerTable) -> Any:
    if ":" in table.name:
        return plugins.find("optimizer", table.name, {})
    if table.name not in BUILT_IN:
        raise TrainingError(
            unknown("optimizer", table.name, BUILT_IN) + " Or name a class, such as torch.optim:RAdam."
        )
    return BUILT_IN[table.name]


def fused_base(table: OptimizerTable) -> Any:
    """The class, ours or made by `ls.optimizer`, that the recipe's class is or inherits from. Otherwise None."""
    ancestors = getattr(class_of(table), "__mro__", ())
    return next((each for each in ancestors if issubclass(each, _FUSED) and "function" in vars(each)), None)


def clip_left_to_trainer(table: OptimizerTable) -> float | None:
    """The recipe's `max_grad_norm`, if the optimizer has no such argument."""
    limit = table.options.get("max_grad_norm")
    if limit is None or _takes(table, "max_grad_norm"):
        return None
    if type(limit) not in (int, float) or not limit > 0:
        raise TrainingError(f"optimizer.max_grad_norm is {limit!r}, but must be a number above 0.")
    return float(limit)


def build_optimizer(
    table: OptimizerTable,
    model: nn.Module,
    schedule: ScheduleFunction,
    loss_parameters: Mapping[str, nn.Parameter] | None = None,
    may_skip_steps: bool = False,
    replicas: Any = None,
    stand_in: Callable[[Tensor], Tensor] = lambda param: param,
    reference_model: nn.Module | None = None,
) -> Any:
    """Our optimizers get `schedule` as their learning rate. `Updater` applies it to an outside optimizer.

    `may_skip_steps` is for loss scaling and `max_skipped_updates`. Muon shares its work among the `replicas`. An
    outside optimizer gets each parameter's `stand_in`.
    """
    options, loss_groups = table.options, _loss_groups(loss_parameters or {})
    if clip_left_to_trainer(table) is not None:
        del options["max_grad_norm"]
    if (base := fused_base(table)) is None:
        if reference_model is not None:
            raise TrainingError(
                f"reference_model needs the optimizer's rule for width, which is unknown for {table.name}. Use one of "
                "our optimizers, or a class from ls.optimizer."
            )
        return _build_outside(table, options, model, loss_groups, stand_in)

    for key in (options.keys() & Recipe.model_fields.keys()) - inspect.signature(base).parameters.keys():
        raise TrainingError(unknown_option("optimizer", key, []))
    # A user's own class gets its text exactly as it was written.
    options = _as_arguments(options, folds_text=class_of(table) in BUILT_IN.values())
    if may_skip_steps and _takes(table, "fused_grad_scaler"):
        # Without this, the host waits for the device to learn whether it must skip the step.
        options.setdefault("fused_grad_scaler", True)
    try:
        if base is ls.Muon:
            patterns = {
                key: table.options[key] for key in MUON_PATTERN_KEYS if options.pop(key, None) is not None
            }
            adamw = _adamw_options(options.pop("adamw", {}), table.lr)
            groups = ls.muon_groups(
                model, adamw=adamw, no_decay=table.no_decay, reference_model=reference_model, **patterns
            )
            loss_groups = [{"rule": "adamw"} | adamw | group for group in loss_groups]
            if _takes(table, "process_group"):
                options["process_group"] = replicas
        else:
            groups = ls.param_groups(
                model, no_decay=table.no_decay, no_adapt=table.no_adapt, reference_model=reference_model
            )
        return class_of(table)(_with_scales(groups, table, model) + loss_groups, lr=schedule, **options)
    except (TypeError, ValueError) as error:
        raise TrainingError(f"[optimizer]: {error}") from None


def check_optimizer(table: OptimizerTable, schedule: ScheduleFunction) -> torch.optim.Optimizer:
    """Raise for any mistake in the table that does not depend on the model. Return the optimizer of a small layer."""
    dropped = MUON_PATTERN_KEYS if fused_base(table) is ls.Muon else ()
    kept = {key: value for key, value in table.options.items() if key not in dropped}
    without_patterns = OptimizerTable(name=table.name, lr=table.lr, no_decay=[], no_adapt=[], **kept)
    return build_optimizer(without_patterns, nn.Linear(2, 2, bias=False), schedule)


def _takes(table: OptimizerTable, name: str) -> bool:
    """Whether the optimizer has this argument. A subclass of ours may hand it on through `**options`."""
    parameters = inspect.signature(class_of(table)).parameters
    hands_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return name in parameters or (hands_on and fused_base(table) is not None)


def _loss_groups(params: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
    """Like a bias, a temperature or a vector gets no weight decay and no trust ratio."""
    matrices = [name for name, param in params.items() if param.ndim > 1]
    others = [name for name in params if name not in matrices]
    return [
        {"params": [params[name] for name in names], "param_names": names} | options
        for names, options in ((matrices, {}), (others, {"weight_decay": 0.0, "adapt": False}))
        if names
    ]


def _build_outside(
    table: OptimizerTable,
    options: dict[str, Any],
    model: nn.Module,
    loss_groups: list[dict[str, Any]],
    stand_in: Callable[[Tensor], Tensor],
) -> torch.optim.Optimizer:
    build = class_of(table)
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
    with plugins.building("optimizer", table.name):
        groups = _with_scales(ls.param_groups(model, no_decay=table.no_decay, no_adapt=()), table, model)
        # The first argument takes the groups, whatever its name is.
        supplied = dict.fromkeys([*list(inspect.signature(build).parameters)[:1], "lr"], ...)
        options = arguments_for(build, "optimizer", options, **supplied)
        options = {key: value for key, value in options.items() if key not in supplied}
        groups = [group | {"params": list(map(stand_in, group["params"]))} for group in groups + loss_groups]
        optimizer = build(groups, lr=table.lr or 1.0, **options)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TrainingError(
            f"{table.name} must give a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TrainingError(
            f"{table.name} needs a closure that computes the loss again. The trainer gives none."
        )
    return optimizer


def _with_scales(
    groups: list[dict[str, Any]], table: OptimizerTable, model: nn.Module
) -> list[dict[str, Any]]:
    groups = with_lr_scales(groups, model, table.lr_scales)
    return groups if table.layer_decay is None else with_layer_decay(groups, model, table.layer_decay)


def _adamw_options(adamw: Any, muon_lr: float | None) -> dict[str, Any]:
    """The table `optimizer.adamw`. Its `lr` becomes a multiple of Muon's, so that one schedule moves both."""
    if not isinstance(adamw, dict):
        raise TypeError(f"adamw must be a table of AdamW's options, not {adamw!r}.")
    rule = class_of(OptimizerTable(name=adamw.get("rule", "adamw")))
    adamw = adamw if rule is ls.AdamW else adamw | {"rule": rule}
    known = {"lr", "lr_scale", "rule", *inspect.signature(rule).parameters} - {"params"}
    for key in adamw.keys() - known:
        raise ValueError(unknown("option in adamw", key, sorted(known)))
    if "lr" not in adamw:
        return adamw
    if not muon_lr or "lr_scale" in adamw or type(adamw["lr"]) not in (int, float):
        raise ValueError(
            "adamw.lr must be a number, and needs an optimizer.lr above 0 and no adamw.lr_scale."
        )
    return {key: value for key, value in adamw.items() if key != "lr"} | {"lr_scale": adamw["lr"] / muon_lr}


def _as_arguments(value: Any, folds_text: bool) -> Any:
    if isinstance(value, dict):
        return {key: _as_arguments(item, folds_text) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(value)
    # A `module:Class` keeps its case.
    return value.strip().lower() if folds_text and isinstance(value, str) and ":" not in value else value
