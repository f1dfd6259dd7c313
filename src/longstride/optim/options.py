"""Fills in the options that a constructor was not given, and explains names that are not options."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from longstride._messages import unknown
from longstride.rule.contract import GROUP_RULES, Group, Rule
from longstride.rule.options import NOT_NEGATIVE, STATE_DTYPE, Option, state_dtype


class _Unset:
    def __repr__(self) -> str:
        return "<dialect's>"


class TorchDefault(float):
    """Unset, for an argument whose default in the signature has to be torch's."""


class TorchTuple(tuple[float, ...]):
    """The same, for a tuple."""


class TorchFlag(int):
    """The same, for True or False, of which there can be no subclass."""

    def __repr__(self) -> str:
        return repr(bool(self))


UNSET: Any = _Unset()

GROUP_OPTIONS = {
    "lr": Option(None, replace(NOT_NEGATIVE, wording="a finite number, at least 0, or a schedule")),
    "lr_scale": Option(1.0, NOT_NEGATIVE),
    STATE_DTYPE: Option("float32", state_dtype),
}
"""What a group holds beside its rule's options."""

HINTS = ("foreach", "fused", "capturable", "differentiable")
"""Arguments of torch's optimizers that choose among its implementations."""

# Another library's name for an option: ours, and the dialect that has that library's defaults.
_FOREIGN = {
    "trust_coeff": ("trust_coefficient", "timm"),
    "decoupled_decay": ("decoupled_weight_decay", "timm"),
    "use_nvlamb": ("always_adapt", "apex"),
    "adam_w_mode": ("decay_in_grad", "apex"),
    "clip": ("trust_clip", "apex"),
    "eeta": ("trust_coefficient", "mlperf"),
    "use_nesterov": ("nesterov", "mlperf"),
    "weight_decay_rate": ("weight_decay", "mlperf"),
    "eta": ("trust_coefficient", "mxnet"),
    "rescale_grad": ("grad_multiplier", "mxnet"),
    "clip_gradient": ("clip_grad_value", "mxnet"),
    "lower_bound": ("min_weight_norm", "mxnet"),
    "upper_bound": ("max_weight_norm", "mxnet"),
    "wd": ("weight_decay", "mxnet"),
    "beta1": ("betas", "mxnet"),
    "beta2": ("betas", "mxnet"),
    "rho": ("alpha", "keras"),
    "global_clipnorm": ("max_grad_norm", "keras"),
    "clipvalue": ("clip_grad_value", "keras"),
    "beta_1": ("betas", "keras"),
    "beta_2": ("betas", "keras"),
    "decay": ("alpha", "tensorflow"),
    "initial_scale": ("initial_accumulator", "optax"),
    "b1": ("betas", "optax"),
    "b2": ("betas", "optax"),
    "epsilon": ("eps", None),
    "learning_rate": ("lr", None),
}


def stored(rule: Rule, name: str, value: Any) -> Any:
    """What a group holds for an option or its rate. Raises if the value is not valid."""
    return (GROUP_OPTIONS.get(name) or rule.options[name]).stored(name, value)


def names_in(rule: Rule, group: Group) -> set[str]:
    """Those of a group's keys that are options, of its rule or of any."""
    return group.keys() & {*rule.options, *GROUP_OPTIONS}


def resolve(rule: Rule, dialect: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option's value: the given one, or else the dialect's."""
    if not isinstance(dialect, str) or dialect not in rule.dialects:
        raise ValueError(unknown(f"{rule.name} dialect", dialect, rule.dialects))
    options = rule.defaults(dialect)
    for name, value in given.items():
        if name == "differentiable" and value is False:
            continue  # torch adds it to the defaults of every optimizer that is loaded or copied.
        if name not in options:
            raise TypeError(_explain(rule, name))
        if not isinstance(value, _Unset | TorchDefault | TorchTuple | TorchFlag):
            options[name] = stored(rule, name, value)
    return options


def completed(rule: Rule, group: Group) -> Group:
    """A stored group, in which an option that did not exist when it was stored takes its dialect's value."""
    return resolve(rule, group["dialect"], {}) | rule.of(group).defaults(group["dialect"]) | group


def refuse_misnamed(rule: Rule, group: Group, dialect: str) -> None:
    """A group may carry any key of the user's own, but for one that looks meant as an option that it leaves unset."""
    own, name = rule.of(group), group.get("rule")
    if name is not None and own is rule and not (isinstance(name, str) and name.lower() == rule.name.lower()):
        raise ValueError(
            f"{unknown('rule', name, GROUP_RULES)} Without the key 'rule', a group takes {rule.name}'s steps."
        )
    known = [*own.options, *own.optional, *GROUP_OPTIONS, "rule"]
    for key in group:
        # Sharpness-aware wrappers keep their radius as `rho`, which is also Keras's name for `alpha`.
        if (
            not isinstance(key, str)
            or key in (*known, *rule.options)
            or (key == "rho" and dialect != "keras")
        ):
            continue
        meant = (
            [_FOREIGN[key][0]] if key in _FOREIGN else get_close_matches(key.lower(), known, n=1, cutoff=0.87)
        )
        if any(option in known and option not in group for option in meant):
            advice = _explain(own, key, [*own.optional, *GROUP_OPTIONS, "rule"])
            raise ValueError(
                f"A parameter group has the key {key!r}, which would have no effect. {advice} If the key is your "
                f"own, rename it, or also set {meant[0]!r} in the group."
            )


def _explain(rule: Rule, name: str, in_group: Iterable[str] = ("lr", STATE_DTYPE)) -> str:
    ours, dialect = _FOREIGN.get(name, (None, None))
    if ours not in (*rule.options, "lr"):
        return unknown(f"{rule.name} option", name, [*in_group, *rule.options, "dialect", "backend"])
    message = f"{rule.name} has no option {name!r}: here it is {ours!r}"
    message += ", with the opposite meaning." if name == "adam_w_mode" else "."
    if dialect in rule.dialects:
        message += f" Pass dialect={dialect!r} for that library's defaults."
    return message
