"""Building the optimizer of a recipe."""

import inspect
from typing import Any

from torch import nn

import longstride as ls
from longstride._messages import unknown
from longstride.train.errors import TrainingError
from longstride.train.plugins import unknown_option
from longstride.train.recipe.keys import OptimizerTable, Recipe
from longstride.train.recipe.schedule import Rates

_NAMES = {name.lower(): name for name in ("SGD", "Adam", "AdamW", "RMSprop", "LARS", "LARC", "LAMB", "Muon")}
# The keys of Muon's table that are for `ls.muon_groups`, and name parameters.
_ROUTING_KEYS = ("no_muon", "row_blocks")


def build_optimizer(
    table: OptimizerTable, model: nn.Module, schedule: Rates, scales_loss: bool = False, replicas: Any = None
) -> Any:
    """`replicas` is the process group under DDP."""
    if table.name not in _NAMES:
        raise TrainingError(unknown("optimizer", table.name, _NAMES))
    for key in table.options.keys() & Recipe.model_fields.keys():
        raise TrainingError(unknown_option("optimizer", key, []))
    options = {key: _as_argument(value) for key, value in table.options.items()}
    if scales_loss:  # Otherwise GradScaler waits for the device, to learn whether to skip the step.
        options.setdefault("fused_grad_scaler", True)
    try:
        if table.name == "muon":
            routing = {key: table.options[key] for key in _ROUTING_KEYS if options.pop(key, None) is not None}
            adamw = _following_schedule(options.pop("adamw", {}), table.lr)
            groups = ls.muon_groups(model, adamw=adamw, no_decay=table.no_decay, **routing)
            return ls.Muon(groups, lr=schedule, process_group=replicas, **options)
        groups = ls.param_groups(model, no_decay=table.no_decay, no_adapt=table.no_adapt)
        return getattr(ls, _NAMES[table.name])(groups, lr=schedule, **options)
    except (TypeError, ValueError) as error:
        raise TrainingError(f"[optimizer]: {error}") from None


def check_optimizer(table: OptimizerTable, schedule: Rates) -> None:
    """Raise for what is wrong with the table whatever the model."""
    kept = {
        key: value for key, value in table.options.items() if key not in _ROUTING_KEYS or table.name != "muon"
    }
    unfiltered = OptimizerTable(name=table.name, lr=table.lr, no_decay=[], no_adapt=[], **kept)
    build_optimizer(unfiltered, nn.Linear(1, 1), schedule)


def _following_schedule(adamw: Any, lr: float | None) -> dict[str, Any]:
    """The table `optimizer.adamw`, with its `lr` as a share of Muon's, so that one schedule moves both."""
    if not isinstance(adamw, dict):
        raise TypeError(f"adamw must be a table of AdamW's options, not {adamw!r}.")
    known = {"lr", "lr_scale", *inspect.signature(ls.AdamW).parameters} - {"params", "unknown"}
    for key in adamw.keys() - known:
        raise ValueError(unknown("option in adamw", key, sorted(known)))
    if "lr" not in adamw:
        return adamw
    if not lr or "lr_scale" in adamw or type(adamw["lr"]) not in (int, float):
        raise ValueError(
            "adamw.lr must be a number, and needs an optimizer.lr above 0 and no adamw.lr_scale."
        )
    return {key: value for key, value in adamw.items() if key != "lr"} | {"lr_scale": adamw["lr"] / lr}


def _as_argument(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_argument(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(value)
    return value.strip().lower() if isinstance(value, str) else value
