"""Building the optimizer of a recipe."""

from typing import Any

from torch import nn

import longstride as ls
from longstride._messages import unknown
from longstride.train.errors import TrainingError
from longstride.train.plugins import unknown_option
from longstride.train.recipe.keys import OptimizerTable, Recipe
from longstride.train.recipe.schedule import Rates

_NAMES = {name.lower(): name for name in ("SGD", "Adam", "AdamW", "RMSprop", "LARS", "LARC", "LAMB")}


def build_optimizer(
    table: OptimizerTable, model: nn.Module, schedule: Rates, scales_loss: bool = False
) -> Any:
    if table.name not in _NAMES:
        raise TrainingError(unknown("optimizer", table.name, _NAMES))
    for key in table.options.keys() & Recipe.model_fields.keys():
        raise TrainingError(unknown_option("optimizer", key, []))
    options = {key: _as_argument(value) for key, value in table.options.items()}
    if scales_loss:  # Otherwise GradScaler waits for the device, to learn whether to skip the step.
        options.setdefault("fused_grad_scaler", True)
    try:
        groups = ls.param_groups(model, no_decay=table.no_decay, no_adapt=table.no_adapt)
        return getattr(ls, _NAMES[table.name])(groups, lr=schedule, **options)
    except (TypeError, ValueError) as error:
        raise TrainingError(f"[optimizer]: {error}") from None


def _as_argument(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    return value.strip().lower() if isinstance(value, str) else value
