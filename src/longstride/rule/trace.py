"""Records arithmetic on symbols as a straight-line program, for a back end to translate."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

ValueType = Literal["float", "int", "bool"]
Value = Any
"""A number, a tensor or a symbol."""

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# The functions that each back end takes from its maths library, by their names in C.
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
LIBRARY = ("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "atan", "tanh", "erf")
LIBRARY_OF_TWO = ("pow", "fmod", "atan2", "hypot", "copysign")

REDUCTIONS = {"sum": 0.0, "max": float("-inf")}
"""The operations over a whole tensor, each with its result for no elements."""
BARRIERS = (*REDUCTIONS, "matrices")
"""The operations whose results only a later pass can use."""

_RESULT_KINDS: dict[str, Any] = dict.fromkeys(COMPARISONS, "bool") | {"bits": "int", "from_bits": "float"}


def _operator(op: str, *, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


@dataclass(eq=False, slots=True)
class Symbol:
    """A value in a kernel. It differs from element to element, unless it is `uniform` over the whole tensor."""

    op: str
    operands: tuple["Symbol", ...] = ()
    detail: Any = None
    kind: ValueType = "float"
    uniform: bool = True

    __add__, __sub__, __mul__, __truediv__, __and__, __or__ = map(_operator, "+-*/&|")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, reflected=True) for op in "+-*/")
    __xor__, __lshift__, __rshift__ = map(_operator, ("^", "<<", ">>"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, COMPARISONS)  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return self * -1.0


def apply(op: str, *operands: Any, detail: Any = None) -> Any:
    """Record one operation on elements. Python numbers among the operands are compiled into the kernel."""
    values = operands[1:] if op == "where" else operands
    kind = next((value.kind for value in values if type(value) is Symbol), "float")
    symbols = [operand if type(operand) is Symbol else constant(operand, kind) for operand in operands]
    uniform = all(symbol.uniform for symbol in symbols)
    return Symbol(
        op, tuple(symbols if uniform else map(spread, symbols)), detail, _RESULT_KINDS.get(op, kind), uniform
    )


def constant(value: float, kind: Any = "float") -> Symbol:
    return Symbol("constant", (), float(value) if kind == "float" else int(value), kind)


def load(name: str, kind: ValueType = "float") -> Symbol:
    return Symbol("load", (), name, kind, uniform=False)


def spread(symbol: Symbol) -> Symbol:
    """Round a uniform value to the elements' precision and give it to each element."""
    return Symbol("spread", (symbol,), None, symbol.kind, uniform=False) if symbol.uniform else symbol


class Instruction(NamedTuple):
    """One operation. Its operands are the positions of earlier instructions."""

    op: str
    operands: tuple[int, ...]
    detail: Any
    kind: ValueType
    uniform: bool

    @property
    def in_loop(self) -> bool:
        """Whether this must be computed again for every element."""
        return not self.uniform and self.op != "spread"


class Program(NamedTuple):
    """What a function or one of its passes computes, and under which names it stores the results.

    Attributes:
        terms: For each of a pass's reductions, its operation, its column among a tensor's totals, and its operand.
    """

    name: str
    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[str, int], ...]
    terms: tuple[tuple[str, int, int], ...]

    @property
    def tensor_names(self) -> list[str]:
        """The names of the elementwise tensors that the program reads or writes."""
        loads = [instruction.detail for instruction in self.instructions if instruction.op == "load"]
        stores = [name for name, position in self.stores if not self.instructions[position].uniform]
        return list(dict.fromkeys([*loads, *stores]))

    def find(self, *ops: str) -> dict[int, Instruction]:
        """By position, the instructions that do one of these operations."""
        return {at: each for at, each in enumerate(self.instructions) if each.op in ops}

    def sources(self, goals: Iterable[int], given: Collection[int] = ()) -> set[int]:
        """The positions from which `goals` are computed, back to the `given` positions and to the `BARRIERS`."""
        found = set(goals)
        for at, each in reversed(list(enumerate(self.instructions))):
            if at in found and at not in given and each.op not in BARRIERS:
                found.update(each.operands)
        return found

    def symbols(self, given: Mapping[int, Symbol]) -> list[Any]:
        """Each instruction as a symbol again, with the `given` symbols in their positions."""
        values: list[Symbol] = []
        for at, each in enumerate(self.instructions):
            operands = tuple(values[operand] for operand in each.operands)
            values.append(given[at] if at in given else Symbol(each.op, operands, *each[2:]))
        return values


def record(name: str, stores: Mapping[str, Symbol], terms: Sequence[Any] = (), given: Any = None) -> Program:
    """The instructions that `stores` and `terms` depend on, without repetitions.

    `given` has a list for each operation whose details are to stay out of the program. The details are appended to
    that list, and the program keeps only their indices.
    """
    positions: dict[Instruction, int] = {}
    visited: dict[int, int] = {}

    def visit(symbol: Symbol) -> int:
        if id(symbol) not in visited:
            operands, detail = tuple(map(visit, symbol.operands)), symbol.detail
            if given and symbol.op in given:
                given[symbol.op].append(detail)
                detail = len(given[symbol.op]) - 1
            instruction = Instruction(symbol.op, operands, detail, symbol.kind, symbol.uniform)
            visited[id(symbol)] = positions.setdefault(instruction, len(positions))
        return visited[id(symbol)]

    stored = tuple((key, visit(symbol)) for key, symbol in stores.items())
    reduced = tuple((op, column, visit(symbol)) for op, column, symbol in terms)
    return Program(name, tuple(positions), stored, reduced)
