"""Cuts a formula at its reductions into passes over the elements, and wraps each pass in the codecs.

A reduction's result is one of the tensor's *totals*, which later passes read as a number. State is stored in the
first pass that computes it, and later passes load it again. It waits for the last pass if a later pass needs its former
value, or needs its new value before quantisation.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from longstride.rule import codecs, quantisation
from longstride.rule.contract import MULTIPLIER
from longstride.rule.maths import where
from longstride.rule.matrices import DIRECTION
from longstride.rule.trace import (
    BARRIERS,
    LIBRARY,
    LIBRARY_OF_TWO,
    REDUCTIONS,
    Program,
    Symbol,
    constant,
    load,
    record,
)

SCRATCH = "_scratch"
"""If a spec has this tensor, it carries a costly value into the last pass, which then need not compute it again."""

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
        between: By position in the formula, what stands for a value that comes from outside a pass, such as a total.
    """

    each: tuple[Program, ...] = ()
    finish: Program | None = None
    between: Mapping[int, Symbol] = {}
    total_count: int = 0


@cache
def passes_of(spec: KernelSpec) -> Passes:
    """A spec without a weight is only for the norm of its gradients."""
    return _Cutter(spec).passes() if "weight" in dict(spec.tensors) else Passes()


class _Cutter:
    """A value is a position in the formula's program.

    Attributes:
        barriers: For each pass, the barriers whose operands it computes. Its maxima come before its sums.
        stores, when: For each elementwise tensor that is written, its new value, and the pass that stores it.
    """

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.program, self.code = spec, spec.program, spec.program.instructions
        self.codecs: Any = codecs.for_tensors(dict(spec.tensors), spec.quantised)
        ready: list[int] = []
        for each in self.code:
            ready.append(max((ready[at] for at in each.operands), default=0) + (each.op in BARRIERS))
        self.last, found = max(ready), sorted(self.program.find(*BARRIERS), key=lambda at: self.code[at].op)
        self.barriers = [[at for at in found if ready[at] == index + 1] for index in range(self.last + 1)]
        self.totals = [at for some in self.barriers for at in some if self.code[at].op in REDUCTIONS]
        self.stores = {name: at for name, at in self.program.stores if not self.code[at].uniform}

    def passes(self) -> Passes:
        needed = self.schedule()
        shared = needed[-2] & needed[-1] if self.last and SCRATCH in self.codecs else ()
        if costly := list(filter(self.is_costly, shared)):
            self.stores[SCRATCH] = max(costly)
            self.schedule()
        between = {at: Symbol("total", (), column) for column, at in enumerate(self.totals)}
        largest = constant(torch.finfo(self.spec.compute_dtype).max)
        between |= dict.fromkeys(self.program.find("largest"), largest)
        values = self.program.symbols(between)
        scalars = {name: values[at] for name, at in self.program.stores if name in self.spec.scalars}
        each = tuple(self.one_pass(index, between) for index in range(self.last + 1))
        return Passes(each, record("finish", scalars) if scalars else None, between, len(self.totals))

    def schedule(self) -> list[set[int]]:
        """Decide `when`, and return the values that each pass then needs."""
        terms = [[self.code[at].operands[0] for at in some] for some in self.barriers]
        loads = {at: each.detail for at, each in self.program.find("load").items()}
        self.when = when = dict.fromkeys(self.stores, self.last)
        for index in reversed(range(self.last)):
            computed = self.program.sources(terms[index]) - loads.keys()
            when |= {name: index for name, at in self.stores.items() if at in computed and name != "weight"}
        while True:
            needed, too_early = [], []
            for index, goals in enumerate(terms):
                stored = [at for name, at in self.stores.items() if when[name] == index]
                needed.append(self.program.sources(goals + stored, self.reloaded(index)))
                too_early += [loads[at] for at in needed[-1] if when.get(loads.get(at, ""), index) < index]
            if not too_early:
                return needed
            when |= dict.fromkeys(too_early, self.last)

    def reloaded(self, index: int) -> dict[int, str]:
        """The values that a pass can load, because an earlier pass has stored them exactly."""
        exact = [name for name in self.stores if name not in self.spec.quantised]
        return {self.stores[name]: name for name in exact if self.when[name] < index}

    def is_costly(self, value: int) -> bool:
        """Whether the last pass would have to divide or to call a function, for each element of this float."""
        reloaded = self.reloaded(self.last)
        computed = [self.code[at] for at in self.program.sources([value], reloaded) - reloaded.keys()]
        return self.code[value].kind == "float" and any(
            each.op in _COSTLY and each.in_loop for each in computed
        )

    def one_pass(self, index: int, between: Mapping[int, Symbol]) -> Program:
        raw = {
            name: load(name, "float" if its.is_floating_point else "int") for name, its in self.spec.tensors
        }
        names = {at: each.detail for at, each in self.program.find("load").items()} | self.reloaded(index)
        names |= dict.fromkeys(self.program.find("matrices"), DIRECTION)
        values = self.program.symbols(
            {at: self.codecs[name].load(raw) for at, name in names.items()} | {**between}
        )
        changed = {name: values[at] for name, at in self.stores.items() if self.when[name] == index}
        operands = {at: values[self.code[at].operands[0]] for at in self.barriers[index]}
        for at in operands.keys() - self.totals:
            changed[DIRECTION] = operands[at]
        terms = [
            (self.code[at].op, self.totals.index(at), operands[at]) for at in operands if at in self.totals
        ]

        stores: dict[str, Symbol] = {}
        draws = quantisation.draws(Symbol("counter", kind="int", uniform=False), len(self.spec.quantised))
        for name, value in changed.items():
            # The padding must not set its block's scale.
            if isinstance(self.codecs[name], quantisation.Blocks):
                value = where(Symbol("inside", kind="bool", uniform=False), value, 0.0)
            draw = [draws[self.spec.quantised.index(name)]] if name in self.spec.quantised else []
            stores |= self.codecs[name].store(value, *draw)
        return record("after" if index == self.last else "before", stores, terms)
