"""The passes over a tensor: a rule's functions, wrapped in what all rules share.

Each takes the loaded elements by column name, and returns what to store and what to sum.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from longstride.backends import precision
from longstride.backends.rule import (
    HANDED,
    Coefficients,
    Options,
    Rule,
    State,
    Value,
    at_least,
    at_most,
    where,
)
from longstride.backends.trace import Program, Symbol, record

SKIP, FACTOR, RATES = 0, 1, 2
"""Places in a step's control vector: whether to skip, a factor on all gradients, and each group's rate."""

Outcome = tuple[dict[str, Value], Sequence[Value]]
Dtypes = Mapping[str, torch.dtype]
Pass = Callable[[Rule, Dtypes, State, Any, Sequence[Value]], Outcome]


def gradient_coefficients(options: Options) -> Coefficients:
    """The coefficients that every pass needs, whatever the rule."""
    limit = options.get("clip_grad_value")
    multiplier = options.get("grad_multiplier", 1.0)
    return {
        "grad_multiplier": -multiplier if options.get("maximize") else multiplier,
        "clamps_grad": limit is not None,
        "grad_limit": limit or 0.0,
    }


def grad_squares(rule: Rule, dtypes: Dtypes, loaded: State, c: Any, sums: Sequence[Value]) -> Outcome:
    grad = c.grad_multiplier * loaded["grad"]
    return {}, (grad * grad,)


def measure(rule: Rule, dtypes: Dtypes, loaded: State, c: Any, sums: Sequence[Value]) -> Outcome:
    assert rule.measure is not None
    weight = precision.full_weight(loaded, dtypes["weight"])
    grad = _gradient(loaded, c, clamp=not rule.measures_unclamped)
    terms, state = rule.measure(weight, grad, loaded, c)
    return _stored_state(state, dtypes), terms


def update(rule: Rule, dtypes: Dtypes, loaded: State, c: Any, sums: Sequence[Value]) -> Outcome:
    trusted = rule.trust(*sums, c) if rule.trust else ()
    weight = precision.full_weight(loaded, dtypes["weight"])
    grad = _gradient(loaded, c, clamp=True) if "grad" in loaded else None
    weight, state = rule.update(weight, grad, loaded, c, *trusted)
    return precision.stored_weight(weight, dtypes) | _stored_state(state, dtypes), ()


def _gradient(loaded: State, c: Any, *, clamp: bool) -> Value:
    grad = (c.grad_multiplier * c.grad_factor) * loaded["grad"]
    if not clamp or c.clamps_grad is False:
        return grad
    return where(c.clamps_grad, at_most(at_least(grad, -c.grad_limit), c.grad_limit), grad)


def _stored_state(state: State, dtypes: Dtypes) -> dict[str, Value]:
    return {
        name: precision.rounded(value, dtypes[name])
        for name, value in state.items()
        if name != HANDED or name in dtypes
    }


class Variant(NamedTuple):
    """All that a compiled kernel depends on.

    Attributes:
        rule: The arithmetic.
        columns: The name and dtype of each tensor that goes with a weight. The first sets the precision.
        counted: Whether each weight also has a step counter.
        coefficients: In table order, each one's name and either its type or, for a switch on which all the
            groups agree, its value.
    """

    rule: Rule
    columns: tuple[tuple[str, torch.dtype], ...]
    counted: bool
    coefficients: tuple[tuple[str, type | bool], ...]

    @property
    def compute_dtype(self) -> torch.dtype:
        return precision.compute_dtype(self.columns[0][1])


@cache
def trace(variant: Variant, run_pass: Pass) -> Program:
    """Run a pass on symbols."""
    c = SimpleNamespace(
        lr=Symbol("rate"), grad_factor=Symbol("factor"), step=Symbol("step") if variant.counted else 1.0
    )
    for index, (name, known) in enumerate(variant.coefficients):
        number = Symbol("coefficient", detail=index)
        setattr(c, name, number if known is float else number != 0 if known is bool else known)
    loaded = {
        name: Symbol("load", detail=name, kind="float" if dtype.is_floating_point else "int", uniform=False)
        for name, dtype in variant.columns
    }
    sums = (Symbol("sum", detail=0), Symbol("sum", detail=1))
    return record(*run_pass(variant.rule, dict(variant.columns), loaded, c, sums))
