"""Cuts a formula at its reductions into passes over the elements, and wraps each pass in the codecs.

A reduction's result is one of the tensor's *totals*, which later passes read as a number. State is stored in the
first pass that computes it, and later passes load it again. That is not done if the state is rounded as it is stored,
or if a later pass needs its former value.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from longstride.rule import codecs, quantisation
from longstride.rule.contract import MULTIPLIER
from longstride.rule.maths import where
from longstride.rule.matrices import DIRECTION
from longstride.rule.trace import LIBRARY, LIBRARY_OF_TWO, REDUCTIONS, Program, Symbol, constant, load, record

SCRATCH = "_scratch"
"""If a spec has this tensor, it carries a costly value into the last pass, which then need not compute it again."""

_BARRIERS = (*REDUCTIONS, "matrices")
_COSTLY = {"/", "sqrt", *LIBRARY, *LIBRARY_OF_TWO}
_SCALED = MULTIPLIER * load("grad")
GRAD_SQUARES = record("grad_squares", {}, [("sum", 0, _SCALED * _SCALED)])


class KernelSpec(NamedTuple):
    """All that a bucket's kernels depend on.

    Attributes:
        program: The formula's.
        tensors: The name and dtype of each elementwise tensor of a weight. The first sets the precision.
        counted: Whether each weight also has a step counter.
        quantised, scalars: The names of the quantised state, and of the state that is one number for each tensor.
    """

    program: Program
    tensors: tuple[tuple[str, torch.dtype], ...]
    counted: bool
    quantised: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The tensors whose addresses end a weight's row in a table."""
        return [*(name for name, _ in self.tensors if name != SCRATCH), *self.scalars]

    @property
    def has_blocks(self) -> bool:
        """Whether a kernel goes through each row in blocks, of which the last may be padded."""
        return any(name.endswith(quantisation.CODES) for name, _ in self.tensors)

    @property
    def compute_dtype(self) -> torch.dtype:
        return codecs.compute_dtype(self.tensors[0][1])


class Passes(NamedTuple):
    """A spec's programs.

    Attributes:
        each: The passes. The last pass stores the weight, and has no terms.
        finish: It runs once for each tensor after the last pass, and stores the scalars. None without scalars.
        stats: It computes what `stats()` shows, from the totals and from the scalars after the step.
        total_count: How many totals a tensor has.
    """

    each: tuple[Program, ...]
    finish: Program | None
    stats: Program
    total_count: int


@cache
def passes_of(spec: KernelSpec) -> Passes:
    return (
        _Cutter(spec).passes() if "weight" in dict(spec.tensors) else Passes((), None, record("stats", {}), 0)
    )


class _Cutter:
    """Values are positions in the formula's program."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.code, self.stores = spec, spec.program.instructions, dict(spec.program.stores)
        self.codecs = codecs.for_tensors(dict(spec.tensors), spec.quantised)
        known_from: list[int] = []
        for each in self.code:
            known_from.append(
                max((known_from[at] for at in each.operands), default=0) + (each.op in _BARRIERS)
            )
        self.last = max(known_from)
        barriers = sorted(
            (known_from[at] - 1, each.op, at) for at, each in enumerate(self.code) if each.op in _BARRIERS
        )
        self.barriers = [[at for index, _, at in barriers if index == each] for each in range(self.last + 1)]
        self.totals = [at for _, op, at in barriers if op in REDUCTIONS]
        self.elementwise = {name: at for name, at in self.stores.items() if not self.code[at].uniform}

    def passes(self) -> Passes:
        when, cones = self.schedule()
        if SCRATCH in self.codecs and self.last:
            shared = [
                at for at in cones[-2] & cones[-1] if self.code[at].kind == "float" and self.code[at].in_loop
            ]
            if costly := [at for at in shared if self.is_costly(at, self.reloaded(when, self.last))]:
                self.elementwise[SCRATCH] = max(costly)
                when, _ = self.schedule()
        values = self.symbols({})
        scalars = {name: values[self.stores[name]] for name in self.spec.scalars if name in self.stores}
        each = tuple(self.one_pass(index, when) for index in range(self.last + 1))
        return Passes(each, record("finish", scalars) if scalars else None, self.stats(), len(self.totals))

    def cone(self, goals: Iterable[int], given: Collection[int] = ()) -> set[int]:
        """The values from which `goals` are computed, back to the `given` values and to what earlier passes have left."""
        found = set(goals)
        for at in reversed(range(len(self.code))):
            if at in found and at not in given and self.code[at].op not in _BARRIERS:
                found.update(self.code[at].operands)
        return found

    def is_costly(self, value: int, given: Collection[int]) -> bool:
        computed = [self.code[at] for at in self.cone([value], given) if at not in given]
        return any(each.op in _COSTLY and each.in_loop for each in computed)

    def reloaded(self, when: Mapping[str, int], index: int) -> dict[int, str]:
        """The values that a pass can load, because an earlier pass has stored them exactly."""
        early = [name for name in when if when[name] < index and isinstance(self.codecs[name], codecs.Codec)]
        return {self.elementwise[name]: name for name in early}

    def schedule(self) -> tuple[dict[str, int], list[set[int]]]:
        """The pass in which each tensor is stored, and the values that each pass needs."""
        terms = [[self.code[at].operands[0] for at in barriers] for barriers in self.barriers]
        when = dict.fromkeys(self.elementwise, self.last)
        for name, at in self.elementwise.items():
            if name != "weight" and self.code[at].op != "load":
                when[name] = next(
                    (index for index, its in enumerate(terms) if at in self.cone(its)), self.last
                )
        while True:
            goals = [
                its + [self.elementwise[name] for name in when if when[name] == index]
                for index, its in enumerate(terms)
            ]
            cones = [self.cone(its, self.reloaded(when, index)) for index, its in enumerate(goals)]
            loads = [
                (self.code[at].detail, index)
                for index, cone in enumerate(cones)
                for at in cone
                if self.code[at].op == "load"
            ]
            if not (too_early := [name for name, index in loads if when.get(name, index) < index]):
                return when, cones
            when |= dict.fromkeys(too_early, self.last)

    def symbols(self, given: Mapping[int, Any]) -> list[Any]:
        """Every value as a pass sees it. A `given` value is a symbol, or the name of the tensor that holds it."""
        stored = {
            name: load(name, "float" if dtype.is_floating_point else "int")
            for name, dtype in self.spec.tensors
        }
        loaded = {name: codec.load(stored) for name, codec in self.codecs.items()}
        values: list[Any] = []
        for at, (op, operands, detail, kind, uniform) in enumerate(self.code):
            if at in given or op in ("load", "matrices"):
                source = given.get(at, detail if op == "load" else DIRECTION)
                values.append(loaded[source] if isinstance(source, str) else source)
            elif op in REDUCTIONS:
                values.append(Symbol("total", (), self.totals.index(at)))
            elif op == "largest":
                values.append(constant(torch.finfo(self.spec.compute_dtype).max))
            else:
                values.append(Symbol(op, tuple(values[each] for each in operands), detail, kind, uniform))
        return values

    def one_pass(self, index: int, when: Mapping[str, int]) -> Program:
        values, stores, terms = self.symbols(self.reloaded(when, index)), {}, []
        changed = {name: values[at] for name, at in self.elementwise.items() if when[name] == index}
        for at in self.barriers[index]:
            if at in self.totals:
                terms.append((self.code[at].op, self.totals.index(at), values[self.code[at].operands[0]]))
            else:
                changed[DIRECTION] = values[self.code[at].operands[0]]
        counter = Symbol("counter", kind="int", uniform=False)
        draws = dict(
            zip(self.spec.quantised, quantisation.draws(counter, len(self.spec.quantised)), strict=True)
        )
        for name, value in changed.items():
            codec: Any = self.codecs[name]
            if isinstance(codec, quantisation.Blocks):  # The padding must not set its block's scale.
                value = where(Symbol("inside", kind="bool", uniform=False), value, 0.0)
            stores |= codec.store(value, draws[name]) if name in draws else codec.store(value)
        return record("after" if index == self.last else "before", stores, terms)

    def stats(self) -> Program:
        """What the function has assigned, or else what its norms show. Former values of scalars are gone by then."""
        found = {name[1:]: at for name, at in self.stores.items() if name.startswith("_")}
        scalars = {
            at: Symbol("scalar", (), name) for name, at in self.stores.items() if name in self.spec.scalars
        }
        values = self.symbols(scalars)
        stats = {name: values[at] for name, at in found.items()}
        if not found:
            found, stats = self.inferred(scalars)
        former = {
            at for at, each in enumerate(self.code) if each.op == "scalar" and each.detail in self.stores
        }
        return record(
            "stats", {name: stats[name] for name in stats if not former & self.cone([found[name]], scalars)}
        )

    def inferred(self, given: Mapping[int, Any]) -> tuple[dict[str, int], dict[str, Any]]:
        """The weight's norm, the only other norm, and the only factor on elements that depends on both, without lr."""
        code, norms = self.code, {"weight_norm": [], "update_norm": []}  # type: ignore[var-annotated]
        for at, each in enumerate(code):
            term = (
                code[code[each.operands[0]].operands[0]]
                if each.op == "sqrt" and code[each.operands[0]].op == "sum"
                else each
            )
            if term is not each and term.op == "*" and term.operands[0] == term.operands[1]:
                norms["weight_norm" if code[term.operands[0]].detail == "weight" else "update_norm"].append(
                    at
                )
        found = {name: its[0] for name, its in norms.items() if len(its) == 1}
        lr = where(Symbol("rate") == 0, 1.0, Symbol("rate"))
        rates = {at: lr for at, each in enumerate(code) if each.op == "rate"}
        values = self.symbols({**given, **rates})
        stats = {name: values[at] for name, at in found.items()}
        factors = [each.operands[0] for each in code if each.op == "spread" and each.kind == "float"]
        if (
            len(found) == 2
            and len(factors := [at for at in factors if self.cone([at]) >= {*found.values()}]) == 1
        ):
            found["trust_ratio"], factor = factors[0], values[factors[0]]
            stats["trust_ratio"] = Symbol(
                "fabs", (factor / lr if self.cone(factors) & rates.keys() else factor,)
            )
        return found, stats
