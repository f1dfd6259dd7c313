"""`ls.optimizer`, which makes an optimizer's class from its function. It checks what a user has declared."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from longstride._messages import unknown
from longstride.backends.protocol import STEP
from longstride.optim.base import FusedOptimizer
from longstride.optim.classes import class_of
from longstride.optim.options import GROUP_OPTIONS
from longstride.rule.codecs import PRECISION_TENSORS
from longstride.rule.contract import Rule, trace
from longstride.rule.options import SHARED, Option, like
from longstride.rule.quantisation import CODES, SCALES
from longstride.step.groups import APPLIED, SKIPPED
from longstride.step.lr_scale import VERSION
from longstride.step.quantised_state import ORDER
from longstride.step.state import PER_TENSOR

_TAKEN_OPTIONS = {
    *SHARED,
    *GROUP_OPTIONS,
    APPLIED,
    SKIPPED,
    VERSION,
    "params",
    "param_names",
    "rule",
    "weight",
}
_TAKEN_OPTIONS |= {
    "optimizer",
    "dialect",
    "backend",
    "fused_grad_scaler",
    "process_group",
    "cuda_graph",
    "norm_group",
}
_TAKEN_STATE = {"weight", "grad", STEP, ORDER, PER_TENSOR, *PRECISION_TENSORS}


def optimizer(
    *,
    state: Mapping[str, float | str] | None = None,
    squares: Iterable[str] = (),
    exact: Iterable[str] = (),
    scalars: Iterable[str] = (),
) -> Callable[[Callable[..., Any]], type[FusedOptimizer]]:
    """A decorator that makes a fused optimizer's class from a function in plain torch.

    The function takes `(weight, grad, state, *, lr)`, assigns to the attributes of `state`, and returns the new
    weight. If it asks for `step`, that counts from 1. Its other arguments need defaults, and are the class's options.
    The class keeps the function as its attribute `function`. See "Writing an optimizer" in the manual.

    Args:
        state: Each state tensor's name and initial value: a number, an option's name, or "weight" for a copy.
        squares: The state that is never negative. In 8 bits it gets a wider range, and never rounds to zero.
        exact: The state that `state_dtype` does not store in fewer bits. A copy of the weight is always exact.
        scalars: The state that is one number for each tensor.

    Raises:
        TypeError: If the function cannot be fused. The message has the line, and what to write in its place.

    Example:
        >>> import torch, longstride as ls
        >>> @ls.optimizer(state={"average": 0.0})
        ... def Normalised(weight, grad, state, *, lr, momentum=0.9):
        ...     state.average = momentum * state.average + grad
        ...     return weight - lr * state.average / state.average.norm()
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> Normalised([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([-0.0600, -0.0800])
    """

    def make(function: Callable[..., Any]) -> type[FusedOptimizer]:
        arguments = list(inspect.signature(function).parameters.values())[3:]
        options = {each.name: _option(each) for each in arguments if each.name not in ("lr", STEP)}
        declared = _checked_state(state or {}, options, squares, exact, scalars)
        rule = Rule(function.__name__, function, SHARED | options, *declared)
        if "lr" not in rule.arguments:
            raise TypeError(f"{rule.name} must take (weight, grad, state, *, lr), and then its options.")
        defaults = rule.checked(rule.defaults())
        if repr(trace(rule, defaults)) != repr(trace(rule, defaults)):
            raise TypeError(f"{rule.name} must depend only on its arguments, but two calls have differed.")
        for name in (name for name in options if isinstance(defaults[name], bool)):
            with suppress(ValueError):  # The function may refuse a combination of options.
                trace(rule, defaults | {name: not defaults[name]})
        return class_of(rule, function)

    return make


def _option(parameter: inspect.Parameter) -> Option:
    name, default = parameter.name, parameter.default
    if name in (*_TAKEN_OPTIONS, "unclamped_grad"):
        raise TypeError(f"Every optimizer has {name!r} outside its function. Remove or rename the argument.")
    if default is parameter.empty:
        raise TypeError(f"The option {name!r} needs a default, which also tells what kind of value it takes.")
    default = like(default if isinstance(default, bool | float) else None, name, default)
    return Option(default, partial(like, default))


def _checked_state(state: Any, options: Mapping[str, Option], *kinds: Iterable[str]) -> tuple[Any, ...]:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of names and initial values, not {state!r}.")
    squares, exact, scalars = ((names,) if isinstance(names, str) else tuple(names) for names in kinds)
    for name in {*squares, *exact, *scalars} - state.keys():
        raise ValueError(unknown("state", name, state))
    for name, initial in state.items():
        is_public = str(name).isidentifier() and not name.startswith("_")
        if not is_public or name in _TAKEN_STATE or name.endswith((CODES, SCALES)):
            raise ValueError(f"State cannot have the name {name!r}, which is reserved or is no identifier.")
        value = options[initial].default if isinstance(initial, str) and initial in options else initial
        if not isinstance(value, int | float) and (value != "weight" or name in scalars):
            raise ValueError(
                f'{name!r} must start as a number, an option or, if it is no scalar, "weight": not {initial!r}.'
            )
    return dict(state), squares, (*exact, *(name for name in state if state[name] == "weight")), scalars
