"""torch's functions that an optimizer may call, on symbols. Each has torch's results for NaN and infinity.

Every argument arrives as a symbol of a float. A Python number is a coefficient, with the number as its `detail`.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from longstride.rule.maths import sqrt, where
from longstride.rule.trace import LIBRARY, LIBRARY_OF_TWO, Symbol, apply, constant, spread

_abs = partial(apply, "fabs")
_POWERS: dict[float, Any] = {1: lambda x: x, 2: lambda x: x * x, 3: lambda x: x * x * x, 0.5: sqrt}
_LARGEST = Symbol("largest")


def as_float(x: Symbol) -> Any:
    return apply("where", x, 1.0, 0.0, detail="mask") if x.kind == "bool" else x


def _mask(x: Any) -> Any:
    return x.operands[0] if x.op == "where" and x.detail == "mask" else x != 0


def _like(x: Any, value: Any) -> Any:
    return value if x.uniform else spread(value)


def _reduced(op: str, x: Any) -> Any:
    return x if x.uniform else Symbol(op, (x,))


def _numel(x: Any) -> Any:
    return constant(1) if x.uniform else Symbol("numel")


def _maximum(x: Any, other: Any) -> Any:
    return where((x < other) | (other != other), other, x)


def _minimum(x: Any, other: Any) -> Any:
    return where((x > other) | (other != other), other, x)


def _extreme(of_two: Callable[..., Any], of_all: Callable[..., Any], x: Any, other: Any = None) -> Any:
    if other is not None and other.op == "coefficient" and type(other.detail) is int:
        raise TypeError("It takes no dimension.")
    return of_all(x) if other is None else of_two(x, other)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _pow(x: Any, exponent: Any) -> Any:
    if exponent.op == "coefficient" and (power := _POWERS.get(abs(exponent.detail))):
        return power(x) if exponent.detail > 0 else 1 / power(x)
    return apply("pow", x, exponent)


def _remainder(x: Any, other: Any) -> Any:
    rest = apply("fmod", x, other)
    return where((rest != 0) & ((rest < 0) ^ (other < 0)), rest + other, rest)


def _floor_divide(x: Any, other: Any) -> Any:
    rest = apply("fmod", x, other)
    quotient = (x - rest) / other - as_float((rest != 0) & ((rest < 0) ^ (other < 0)))
    return where(other == 0, x / other, apply("rint", quotient))


def _lerp(x: Any, end: Any, weight: Any) -> Any:
    is_small = _abs(weight) < 0.5
    return where(is_small, x, end) + where(is_small, weight, weight - 1) * (end - x)


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = _LARGEST, neginf: Any = -_LARGEST) -> Any:
    return where(x != x, nan, where(x == math.inf, posinf, where(x == -math.inf, neginf, x)))


def _norm(x: Any, p: Any = "fro") -> Any:
    order = {"fro": 2}.get(p) if isinstance(p, str) else p.detail if p.op == "coefficient" else None
    if order is None:
        raise TypeError("Its order must be a number or an option.")
    if order in (0, math.inf, -math.inf):
        return _sum(as_float(x != 0)) if order == 0 else _max(_abs(x)) if order > 0 else _min(_abs(x))
    return sqrt(_sum(x * x)) if order == 2 else apply("pow", _sum(_pow(_abs(x), p)), 1 / p)


def _var(x: Any, *, correction: Any = 1.0, unbiased: Any = None) -> Any:
    deviation, freedom = x - _mean(x), _numel(x) - (correction if unbiased is None else unbiased)
    return _sum(deviation * deviation) / where(freedom < 0, 0.0, freedom)


def _times(factor: Any, x: Any) -> Any:
    return x if factor is None else factor * x


_sum, _max = partial(_reduced, "sum"), partial(_reduced, "max")
_min, _mean = lambda x: -_max(-x), lambda x: _sum(x) / _numel(x)

# A key lists the names that torch has for one function.
_BY_NAMES: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in (*LIBRARY, *LIBRARY_OF_TWO, "floor", "ceil", "trunc", "sqrt")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "mul")},
    "add": lambda x, other, *, alpha=None: x + _times(alpha, other),
    "sub": lambda x, other, *, alpha=None: x - _times(alpha, other),
    "div true_divide truediv": operator.truediv,
    "addcmul": lambda x, tensor1, tensor2, *, value=None: x + _times(value, tensor1) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=None: x + _times(value, tensor1) / tensor2,
    "floor_divide floordiv": _floor_divide,
    "remainder mod": _remainder,
    "pow": _pow,
    "lerp": _lerp,
    "abs": _abs,
    "round": lambda x: apply("rint", x),
    "square": _POWERS[2],
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "sign sgn": lambda x: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "relu": lambda x: where(x < 0, 0.0, x),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, max: _minimum(x, max),
    "where": lambda condition, input, other: where(_mask(condition), input, other),
    "masked_fill": lambda x, mask, value: where(_mask(mask), value, x),
    "nan_to_num": _nan_to_num,
    "isnan": lambda x: x != x,
    "isinf": lambda x: _abs(x) == math.inf,
    "isfinite": lambda x: _abs(x) < math.inf,
    "logical_and and": lambda x, other: _mask(x) & _mask(other),
    "logical_or or": lambda x, other: _mask(x) | _mask(other),
    "logical_xor xor": lambda x, other: _mask(x) ^ _mask(other),
    "logical_not invert": lambda x: _mask(x) ^ True,
    "bool": _mask,
    "clone pos": _POWERS[1],
    "zeros_like zero": lambda x: _like(x, constant(0)),
    "ones_like": lambda x: _like(x, constant(1)),
    "full_like fill copy": lambda x, fill_value: _like(x, fill_value),
    "numel nelement": _numel,
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": lambda x, **options: sqrt(_var(x, **options)),
    "norm": _norm,
    "linalg_norm": lambda x: _norm(x),
    "linalg_vector_norm": lambda x, ord="fro": _norm(x, ord),
    "max amax": partial(_extreme, _maximum, _max),
    "min amin": partial(_extreme, _minimum, _min),
    "count_nonzero": lambda x: _sum(as_float(_mask(x))),
    "any": lambda x: _sum(as_float(_mask(x))) > 0,
    "all": lambda x: _sum(as_float(_mask(x) ^ True)) == 0,
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
