"""Fills in the options that a constructor was not given, and explains names that are not options."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from longstride._messages import unknown
from longstride.rule.contract import Group, Rule
from longstride.rule.options import NOT_NEGATIVE, STATE_DTYPE, Option, state_dtype

GROUP_OPTIONS = {
    "lr": Option(None, replace(NOT_NEGATIVE, wording="a finite number, at least 0, or a schedule")),
    "lr_scale": Option(1.0, NOT_NEGATIVE),
    STATE_DTYPE: Option("float32", state_dtype),
}
"""What a group holds beside its rule's options."""

HINTS = ("foreach", "fused", "capturable", "differentiable")
"""Arguments of torch's optimizers that choose among its implementations."""

# By the dialect that has a library's defaults: that library's names for options, and our names.
_FOREIGN_NAMES: dict[str | None, dict[str, str]] = {
    "timm": {"trust_coeff": "trust_coefficient", "decoupled_decay": "decoupled_weight_decay"},
    "apex": {"use_nvlamb": "always_adapt", "adam_w_mode": "decay_in_grad", "clip": "trust_clip"},
    "mlperf": {"eeta": "trust_coefficient", "use_nesterov": "nesterov", "weight_decay_rate": "weight_decay"},
    "mxnet": {
        "eta": "trust_coefficient",
        "rescale_grad": "grad_multiplier",
        "clip_gradient": "clip_grad_value",
        "lower_bound": "min_weight_norm",
        "upper_bound": "max_weight_norm",
        "wd": "weight_decay",
        "beta1": "betas",
        "beta2": "betas",
    },
    "keras": {"rho": "alpha", "global_clipnorm": "max_grad_norm", "clipvalue": "clip_grad_value"}
    | {"beta_1": "betas", "beta_2": "betas"},
    "tensorflow": {"decay": "alpha"},
    "optax": {"initial_scale": "initial_accumulator", "b1": "betas", "b2": "betas"},
    None: {"epsilon": "eps", "learning_rate": "lr"},
}
_FOREIGN = {theirs: (ours, key) for key, names in _FOREIGN_NAMES.items() for theirs, ours in names.items()}


def stored(rule: Rule, name: str, value: Any) -> Any:
    """What a group holds for an option, such as `lr`. Raises if the value is not valid."""
    return (GROUP_OPTIONS.get(name) or rule.options[name]).stored(name, value)


def names_in(rule: Rule, group: Group) -> set[str]:
    """The group's keys that are options, and not the user's own keys."""
    return group.keys() & {*rule.options, *GROUP_OPTIONS}


def resolve(rule: Rule, dialect: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option's value: the given value, or else the dialect's."""
    if not isinstance(dialect, str | None) or dialect not in rule.dialects:
        raise ValueError(unknown(f"{rule.name} dialect", dialect, filter(None, rule.dialects)))
    return rule.defaults(dialect) | {name: stored(rule, name, value) for name, value in given.items()}


def refuse_misnamed(rule: Rule, group: Group, dialect: str) -> None:
    """A group may have keys of the user's own. Refuse a key that looks like an option which the group lacks."""
    own = rule.of(group)
    if group.get("weight_decay") and "weight_decay" not in own.options:
        raise ValueError(f"A group has a weight_decay, but {own.name}'s function has no such argument.")
    known = [*own.options, *own.optional, *GROUP_OPTIONS, "rule"]
    allowed = {*known, *rule.options}
    if dialect != "keras":
        allowed.add("rho")  # Sharpness-aware wrappers keep their radius under Keras's name for `alpha`.
    for key in group:
        if not isinstance(key, str) or key in allowed:
            continue
        meant = [_FOREIGN[key][0]] if key in _FOREIGN else get_close_matches(key.lower(), known, 1, 0.87)
        if any(option in known and option not in group for option in meant):
            advice = explain(own, key, known)
            raise ValueError(
                f"A parameter group has the key {key!r}, which would have no effect. {advice} If the key is your "
                f"own, rename it, or also set {meant[0]!r} in the group."
            )


def explain(rule: Rule, name: str, known: Iterable[str]) -> str:
    ours, dialect = _FOREIGN.get(name, (None, None))
    if ours not in (*rule.options, "lr"):
        return unknown(f"{rule.name} option", name, known)
    message = f"{rule.name} has no option {name!r}: here it is {ours!r}"
    message += ", with the opposite meaning." if name == "adam_w_mode" else "."
    if dialect in rule.dialects:
        message += f" Pass dialect={dialect!r} for that library's defaults."
    return message
