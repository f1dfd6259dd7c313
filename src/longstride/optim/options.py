"""Option names and ranges, and how a dialect fills in the options that were left unset."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import Tensor

from longstride._messages import unknown
from longstride._values import as_flag, as_number


class _Unset:
    def __repr__(self) -> str:
        return "<dialect's>"


class TorchDefault(float):
    """Unset, for an argument whose default in the signature has to be torch's."""


UNSET: Any = _Unset()

SHARED: dict[str, Any] = {
    "weight_decay": 0.0,
    "maximize": False,
    "grad_multiplier": 1.0,
    "max_grad_norm": None,
    "clip_grad_value": None,
}
"""The options of every optimizer, with the values that turn them off."""

HINTS = ("foreach", "fused", "capturable", "differentiable")
"""Arguments of torch's optimizers that choose among its implementations."""


class _Range(NamedTuple):
    wording: str
    holds: Callable[[float], bool]
    may_be_none: bool = False


_NOT_NEGATIVE = _Range("a finite number, at least 0", lambda value: 0 <= value < math.inf)
_FRACTION = _Range("a number from 0 to 1", lambda value: 0 <= value <= 1)
_BETA = _Range("a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1)
_LIMIT = _Range("a positive number, or None for no limit", lambda value: value > 0, may_be_none=True)
_RANGES = {
    "lr": _NOT_NEGATIVE._replace(wording="a finite number, at least 0, or a schedule"),
    "lr_scale": _NOT_NEGATIVE,
    "weight_decay": _NOT_NEGATIVE,
    "eps": _NOT_NEGATIVE,
    "momentum": _NOT_NEGATIVE,
    "initial_accumulator": _NOT_NEGATIVE,
    "dampening": _FRACTION,
    "alpha": _FRACTION,
    "trust_coefficient": _Range("a finite, positive number", lambda value: 0 < value < math.inf),
    "grad_multiplier": _Range("a finite number", math.isfinite),
    "max_norm": _Range("a number, at least 0", lambda value: value >= 0),
    "max_grad_norm": _LIMIT,
    "clip_grad_value": _LIMIT,
    "max_weight_norm": _LIMIT,
    "min_weight_norm": _NOT_NEGATIVE._replace(may_be_none=True),
}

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


def checked(name: str, value: Any) -> Any:
    """`value` as a plain Python value, if it is one that the option `name` can have."""
    if name == "betas":
        return tuple(_number(f"betas[{index}]", beta, _BETA) for index, beta in enumerate(_betas(value)))
    if name in _RANGES:
        return _number(name, value, _RANGES[name])
    if (flag := as_flag(value)) is None:
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return flag


def _betas(value: Any) -> tuple[Any, Any]:
    """As in torch, anything that can be indexed will do."""
    with suppress(TypeError, LookupError):
        if len(value) == 2 and not isinstance(value, str | bytes):
            return value[0], value[1]
    raise TypeError(f"betas must be a pair of numbers, not {value!r}.")


def _number(name: str, value: Any, allowed: _Range) -> float | None:
    if value is None and allowed.may_be_none:
        return None
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must have one element if it is a tensor, not shape {tuple(value.shape)}.")
    if (number := as_number(value)) is None:
        raise TypeError(f"{name} must be {allowed.wording}, not {value!r}.")
    if not allowed.holds(number):
        raise ValueError(f"{name} must be {allowed.wording}, not {value!r}.")
    return number


def stored(name: str, value: Any) -> Any:
    """What a group holds for an option: the checked value, but a tensor stays one, as torch has it."""
    plain = checked(name, value)
    if name == "betas":
        pairs = zip(_betas(value), plain, strict=True)
        return tuple(beta if isinstance(beta, Tensor) else number for beta, number in pairs)
    return value if isinstance(value, Tensor) else plain


class Catalog(NamedTuple):
    """An optimizer's options.

    Attributes:
        name: The optimizer's name.
        off: Every option, with the value that it has where a dialect does not say.
        dialects: Each dialect's values.
    """

    name: str
    off: Mapping[str, Any]
    dialects: Mapping[str, Mapping[str, Any]]

    def resolve(self, dialect: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value: the given one, or else the dialect's."""
        if not isinstance(dialect, str) or dialect not in self.dialects:
            raise ValueError(unknown(f"{self.name} dialect", dialect, self.dialects))
        options = {**self.off, **self.dialects[dialect]}
        for name, value in given.items():
            if name == "differentiable" and value is False:
                continue  # torch adds it to the defaults of every optimizer that is loaded or copied.
            if name not in options:
                raise TypeError(self._explain(name))
            if not isinstance(value, _Unset | TorchDefault):
                options[name] = stored(name, value)
        return options

    def warn_of_misnamed(self, group: Mapping[str, Any], dialect: str) -> None:
        """A group may carry any key of the user's own, but one that looks meant as an option is pointed out."""
        known = [*self.off, "lr", "lr_scale"]
        for key in group:
            # Sharpness-aware wrappers keep their radius as `rho`, which is also Keras's name for `alpha`.
            if not isinstance(key, str) or key in known or (key == "rho" and dialect != "keras"):
                continue
            is_foreign = key in _FOREIGN and _FOREIGN[key][0] in known
            if is_foreign or get_close_matches(key, known, n=1, cutoff=0.87):
                message = f"A parameter group's key {key!r} is kept, but has no effect. {self._explain(key)}"
                warnings.warn(message, stacklevel=2)

    def _explain(self, name: str) -> str:
        ours, dialect = _FOREIGN.get(name, (None, None))
        if ours not in (*self.off, "lr"):
            return unknown(f"{self.name} option", name, ["lr", *self.off, "dialect", "backend"])
        message = f"{self.name} has no option {name!r}: here it is {ours!r}"
        message += ", with the opposite meaning." if name == "adam_w_mode" else "."
        if dialect in self.dialects:
            message += f" Pass dialect={dialect!r} for that library's defaults."
        return message
