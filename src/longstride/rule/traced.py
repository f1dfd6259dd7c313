"""What an optimizer's function gets in place of tensors. It notes each operation, and refuses what cannot be fused."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn, Self

import torch

from longstride._messages import unknown
from longstride._values import as_number
from longstride.rule.functions import FUNCTIONS, as_float
from longstride.rule.trace import Symbol

STATS = ("weight_norm", "update_norm", "trust_ratio")
"""A function may assign these to its state, for `stats()`. They are not stored."""

_REFUSALS = {
    "bool": "An `if`, `and`, `or`, min() or max() may depend on options, but not on a tensor, lr or step. Choose "
    "between values with torch.where, combine conditions with & and |, and bound a value with clamp.",
    "float int index": "A tensor, lr or step cannot become a Python number, which the module math needs. Use "
    "torch's function, or ** 0.5 for a root.",
    "matmul rmatmul mm bmm addmm mv dot outer einsum T mT t": "A product of matrices is not elementwise. For a dot "
    "product, write (a * b).sum(). To orthogonalise, use ls.Muon. Otherwise write a torch.optim.Optimizer.",
    "getitem setitem len iter shape size ndim dim view reshape flatten": "The function cannot see a tensor's shape "
    "or index it. Select elements with torch.where. To treat vectors differently, give them a group of their own.",
}
_WAYS_OUT = {name: text for names, text in _REFUSALS.items() for name in names.split()}
_WHOLE = "Any other tensor belongs in the state, and a reduction goes over the whole tensor, with no dim."
_SAME_DTYPE = "the dtype of the weight's arithmetic"


def _refuse(name: str) -> NoReturn:
    general = f"{name!r} is not among the functions that can be fused. Build it from the manual's list of functions."
    raise TypeError(_WAYS_OUT.get(name, general))


class Traced:
    """Stands for a tensor. An operation in place replaces its `symbol`, so every reference sees the change.

    Attributes:
        is_number: Whether it comes only from lr, step and `numel`. Like a Python number, it never changes in place.
    """

    __array_ufunc__ = None  # NumPy's numbers then leave their operators to us.
    dtype, device = _SAME_DTYPE, torch.device("cpu")

    def __init__(self, symbol: Symbol, is_number: bool = False) -> None:
        self.symbol, self.is_number = symbol, is_number

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Traced":
        if function is torch.Tensor.where:  # Unlike `torch.where`, it has the condition second.
            return cls.where(*args, **kwargs or {})
        return _call(function.__name__.removeprefix("__").removesuffix("__"), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.removesuffix("_") not in FUNCTIONS:
            _refuse(name)
        return partial(self._in_place, name[:-1]) if name.endswith("_") else partial(_call, name, self)

    def _in_place(self, name: str, *args: Any, **kwargs: Any) -> "Traced":
        result = _call(name, self, *args, **kwargs)
        if not self.is_number:
            self.symbol, result = result.symbol, self
        return result

    def where(self, condition: Any, other: Any) -> "Traced":
        return _call("where", condition, self, other)

    def item(self) -> "Traced":
        return Traced(self.symbol, is_number=True) if self.symbol.uniform else _refuse("float")

    def detach(self) -> Self:
        return self

    def to(self, dtype: Any = _SAME_DTYPE) -> "Traced":
        if not isinstance(dtype, Traced) and dtype not in (_SAME_DTYPE, torch.float32):
            raise TypeError("The step chooses dtypes and devices. Convert a mask with .to(grad.dtype).")
        return self if self.symbol.kind == "float" else _call("clone", self)

    float, type_as, data = to, to, property(detach)


def symbol_of(value: Any) -> Any:
    """A Python number becomes a coefficient, so that a kernel serves every value of an option."""
    if isinstance(value, Traced):
        return as_float(value.symbol)
    if not isinstance(value, int | float) and (value := as_number(value)) is None:
        raise TypeError(f"Only numbers and the function's own tensors can be fused. {_WHOLE}")
    return Symbol("coefficient", (), value)


def _call(name: str, *args: Any, **kwargs: Any) -> Traced:
    function = FUNCTIONS.get(name) or _refuse(name)
    traced = [each for each in (*args, *kwargs.values()) if isinstance(each, Traced)]
    is_number = function is FUNCTIONS["numel"] or all(each.is_number for each in traced)
    if name == "add" and not is_number and [each.symbol.kind for each in traced] == ["bool", "bool"]:
        function = FUNCTIONS["or"]
    divides = function is FUNCTIONS["div"] and len(traced) == len(args) == 2
    if divides and args[1].is_number and not args[0].symbol.uniform:
        # As torch does on a GPU. It spares every element a division by a bias correction.
        function, args = FUNCTIONS["mul"], (args[0], 1 / args[1])
    if kwargs.get("keepdim") is False:  # `torch.norm` hands on all its defaults.
        del kwargs["keepdim"]
    named = {key: _operand(each) for key, each in kwargs.items() if each is not None}
    operands = list(map(_operand, args))
    try:
        return Traced(function(*operands, **named), is_number)
    except TypeError:
        raise TypeError(f"{name!r} cannot be fused with these arguments. {_WHOLE}") from None


def _operand(value: Any) -> Any:
    return value if isinstance(value, str | None) else symbol_of(value)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Traced, f"__{_name}__", lambda self, other, name=_name: _call(name, self, other))
    setattr(Traced, f"__r{_name}__", lambda self, other, name=_name: _call(name, other, self))
    setattr(Traced, f"__i{_name}__", lambda self, other, name=_name: self._in_place(name, other))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", lambda self, *other, name=_name: _call(name, self, *other))
for _name in ("bool", "float", "int", "index", "matmul", "rmatmul", "getitem", "setitem", "len", "iter"):
    setattr(Traced, f"__{_name}__", lambda self, *_, name=_name: _refuse(name))


class TracedState:
    """The argument `state`. Afterwards `vars(state)` has the values that the function has read or assigned."""

    __slots__ = ("__dict__", "_before")

    def __init__(self, before: Mapping[str, Symbol]) -> None:
        object.__setattr__(self, "_before", before)

    def __getattr__(self, name: str) -> Any:
        if name not in self._before:
            raise AttributeError(f"{unknown('state', name, self._before)} Declare it in the decorator.")
        return vars(self).setdefault(name, Traced(self._before[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        is_per_tensor = (name in STATS and name not in self._before) or getattr(self, name).symbol.uniform
        vars(self)[name] = value if isinstance(value, Traced) else Traced(symbol_of(value))
        if is_per_tensor and not vars(self)[name].symbol.uniform:
            raise TypeError(f"state.{name} is one number for each tensor. Reduce the value, as with mean().")
