"""The keys of a recipe's `optimizer` table that a setting changes: what was searched, and what the rules scale."""

import inspect
from collections.abc import Iterator
from typing import Any

import longstride as ls
from longstride._search import rules
from longstride._search.ladder import Setting, rounded
from longstride.train.recipe.keys import OptimizerTable, Recipe
from longstride.train.recipe.schedule import base_lr
from longstride.train.update.optimizer import check_optimizer, class_of, fused_base
from longstride.tune.advice.default_settings import table_for

# These always decouple their weight decay. Other optimizers say so with an option.
_DECOUPLED = (ls.Muon, ls.Lion, ls.AdEMAMix)


def optimizer_changes(recipe: Recipe, setting: Setting, growth: float, longer: float) -> dict[str, Any]:
    """`growth` is the factor by which the setting has fewer updates than the recipe. Its run is then made `longer`."""
    table = _table_of(recipe, setting.optimizer)
    changes: dict[str, Any] = {}
    if table is not recipe.optimizer:
        # The default settings suit few updates as they are.
        changes["optimizer"], growth = table_for(table.name, recipe.optimizer), 1
    elif _has_decoupled_decay(table) and recipe.schedule.options.get("weight_decay") is None:
        for prefix, own in (("optimizer", _options_of(table)), ("optimizer.adamw", _adamw_of(table))):
            if decay := own.get("weight_decay"):
                scaled = rules.weight_decay(decay, base_lr(recipe) or 0, setting.lr, growth / longer)
                changes[f"{prefix}.weight_decay"] = scaled
    changes["optimizer.lr"] = setting.lr
    if "lr" in (adamw := _adamw_of(table)):  # Muon's two learning rates move together.
        changes["optimizer.adamw.lr"] = rounded(adamw["lr"] * setting.lr / table.lr)
    return changes | dict(_changed_averages(table, setting.momentum, growth))


def has_momentum_to_tune(recipe: Recipe, name: str) -> bool:
    has_option = not {"momentum", "betas"}.isdisjoint(_options_of(_table_of(recipe, name)))
    return has_option and recipe.schedule.options.get("momentum") is None


def _changed_averages(
    table: OptimizerTable, momentum: float | None, growth: float
) -> Iterator[tuple[str, Any]]:
    options, adamw = _options_of(table), _adamw_of(table)
    if momentum is not None and "momentum" in options:
        yield "optimizer.momentum", momentum
    if "betas" in options:
        first, *others = options["betas"]
        first = first if momentum is None or "momentum" in options else momentum
        yield "optimizer.betas", [first, *(rules.beta2(beta, growth) for beta in others)]
    if "alpha" in options and "centered" in options:  # This is RMSprop's β₂.
        yield "optimizer.alpha", rules.beta2(options["alpha"], growth)
    if fused_base(table) is ls.Muon:
        rule = OptimizerTable(name=adamw.get("rule", "adamw"), lr=1)
        if betas := adamw.get("betas", _options_of(rule).get("betas")):
            first = betas[0] if momentum is None else min(betas[0], momentum)
            yield "optimizer.adamw.betas", [first, *(rules.beta2(beta, growth) for beta in betas[1:])]


def _has_decoupled_decay(table: OptimizerTable) -> bool:
    """A decay that is added to the gradient is a part of the loss, and stays as it is at any batch size."""
    return fused_base(table) in _DECOUPLED or bool(_defaults_of(table).get("decoupled_weight_decay"))


def _table_of(recipe: Recipe, name: str) -> OptimizerTable:
    own = recipe.optimizer
    return own if name == own.name else OptimizerTable.model_validate(table_for(name, own))


def _adamw_of(table: OptimizerTable) -> dict[str, Any]:
    return table.options.get("adamw", {}) if fused_base(table) is ls.Muon else {}


def _options_of(table: OptimizerTable) -> dict[str, Any]:
    """The values of the options that the table can set, also where it leaves them to the optimizer's defaults."""
    parameters = inspect.signature(class_of(table)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in _defaults_of(table).items() if takes_any or name in parameters}


def _defaults_of(table: OptimizerTable) -> dict[str, Any]:
    return check_optimizer(table, lambda _: 1e-3).defaults
