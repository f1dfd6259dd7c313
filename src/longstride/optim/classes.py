"""Makes the class of a rule. Its signature shows each option of the function, and what every optimizer takes."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from longstride.optim.base import FusedOptimizer, LearningRate
from longstride.optim.options import HINTS, explain
from longstride.rule.contract import BUILT_IN, Rule
from longstride.rule.options import SHARED, GradientOptions, declared_in


class _Arguments(NamedTuple):
    """What a constructor may take beside its rule's options."""

    params: ParamsT
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    process_group: "dist.ProcessGroup | None" = None
    cuda_graph: bool = True
    norm_group: "dist.ProcessGroup | None" = None
    dialect: str = ""
    backend: str = "auto"
    state_dtype: str | torch.dtype = "float32"
    fused_grad_scaler: bool = False


_POSITIONAL, _KEYWORD = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
_FIRST_ARGS = """    params: Tensors, (name, tensor) pairs, or groups.
    lr: A number, a tensor or a schedule.
"""
_LAST_ARGS = """    maximize: Negate the gradient.
    grad_multiplier: Multiplies every gradient first.
    max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
    clip_grad_value: Then clamp each element of the gradient to plus or minus this.
    backend: "auto", "portable", "numba" or "triton".
    state_dtype: "float32", or to save memory "bfloat16" or "int8".
    fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
    norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
"""


class _Unset:
    """The default of an option on which dialects differ. With another base class, it also equals torch's default."""

    def __repr__(self) -> str:
        return "<dialect's>"


class _UnsetNumber(float, _Unset): ...


class _UnsetTuple(tuple[Any, ...], _Unset): ...


class _UnsetFlag(int, _Unset):
    def __repr__(self) -> str:
        return repr(bool(self))


_SHOWN: Any = {float: _UnsetNumber, tuple: _UnsetTuple, bool: _UnsetFlag, type(None): lambda _: None}


def built_in(
    like: Any = None, arguments: str = "", optional: Any = (), base: type = FusedOptimizer, **fields: Any
) -> Callable[[Any], Any]:
    """`ls.optimizer` for our own optimizers, whose annotations carry the checks of their options.

    Args:
        like: A class whose rule is to be varied. The decorated class then gives only a name and a docstring.
        arguments: Further names in the signature, in torch's order. Names after a "*" are keyword-only.
        fields: Of the `Rule`, as is `optional`. A dialect may also set the default `lr`.
    """

    def make(source: Any) -> Any:
        if like is not None:
            rule = replace(like._rule, name=source.__name__, **fields)
        else:
            options = {name: each for name, each in declared_in(source).items() if name != "lr"}
            rare = {name: options.pop(name) for name in optional}
            rule = Rule(source.__name__, source, SHARED | options, optional=rare, **fields)
        BUILT_IN[rule.name.lower()] = rule
        made = class_of(rule, source, arguments, base)
        dialects, last = " or ".join(f'"{name}"' for name in rule.dialects), ""
        if hints := ", ".join(name for name in made._hints if name != "differentiable"):
            last = f"    {hints}: Accepted as hints, and ignored.\n    differentiable: Must be False.\n"
        last += f"    dialect: {dialects}. An option left unset takes the dialect's value.\n{_LAST_ARGS}"
        own_args, docstring = r"(?m)(?<=^Args:\n)(    .*\n)*", inspect.getdoc(source) or ""
        made.__doc__ = re.sub(own_args, lambda found: _FIRST_ARGS + found[0] + last, docstring)
        return made

    return make


def class_of(
    rule: Rule, source: Any, arguments: str = "", base: Any = FusedOptimizer
) -> type[FusedOptimizer]:
    """A subclass of `base` that has the name, the module and the docstring of `source`."""
    signature, varying = _signature(rule, arguments)
    shown = signature.parameters

    def __init__(self: FusedOptimizer, *args: Any, **kwargs: Any) -> None:
        for name in sorted(kwargs.keys() - shown.keys()):
            # These two come back with `type(optimizer)(params, **optimizer.defaults)`.
            if kwargs.pop(name) is not {"differentiable": False, "dialect": None}.get(name, ...):
                raise TypeError(explain(rule, name, list(shown)[2:]))
        (bound := signature.bind(self, *args, **kwargs)).apply_defaults()
        given = bound.arguments
        for name in varying:
            if isinstance(given[name], _Unset) or given[name] is shown[name].default:
                del given[name]
        if "lr" not in given:
            given["lr"] = rule.dialects.get(str(given["dialect"]), {}).get("lr", shown["lr"].default)
        if type(given["lr"]) is _Unset and str(given["dialect"]) in rule.dialects:
            raise TypeError(
                f"{rule.name} needs the argument 'lr': the dialect {given['dialect']!r} has no default."
            )
        base.__init__(**given)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {name: getattr(source, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__init__": __init__, "function": staticmethod(rule.function), "_rule": rule}
    return type(base)(rule.name, (base,), members | {"_hints": [name for name in HINTS if name in arguments]})


def _signature(rule: Rule, arguments: str) -> tuple[inspect.Signature, set[str]]:
    """The constructor's signature, and the options on which the dialects differ."""
    declared: dict[str, Parameter] = {}
    for source in (rule.function, GradientOptions, _Arguments):
        declared |= inspect.signature(source).parameters
    declared["lr"] = declared["lr"].replace(annotation=LearningRate)
    declared["dialect"] = declared["dialect"].replace(default=next(iter(rule.dialects)))
    own = [name for name in rule.arguments if name in rule.options]
    more, _, keywords = arguments.partition("*")
    positional = ["params", "lr", *(name for name in own if declared[name].kind != _KEYWORD), *more.split()]
    names = [*positional, *keywords.split(), *own, *SHARED, *([] if None in rule.dialects else ["dialect"])]
    parameters, varying = [Parameter("self", _POSITIONAL)], set()
    for name in dict.fromkeys([*names, "backend", "state_dtype", "fused_grad_scaler", "norm_group"]):
        default, *others = (dialect.get(name, declared[name].default) for dialect in rule.dialects.values())
        if any(other != default for other in others):
            varying.add(name)
            # A drop-in for a class of torch shows torch's defaults.
            default = _SHOWN[type(default)](default) if arguments and name in positional else _Unset()
        kind = _POSITIONAL if name in positional else _KEYWORD
        hint = declared[name].annotation
        hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint
        parameters.append(Parameter(name, kind, default=default, annotation=hint))
    return inspect.Signature(parameters), varying
