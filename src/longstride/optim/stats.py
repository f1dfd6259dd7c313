"""Works out `optimizer.stats()` from the totals that the last step left behind. Stored pickles name this module."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from longstride.backends.interpreter import PerTensor
from longstride.rule.maths import where
from longstride.rule.passes import KernelSpec, passes_of
from longstride.rule.trace import Program, Symbol, apply, record
from longstride.step.partitions import PartitionStepper


class Stats(NamedTuple):
    """What one step measured of one tensor; None for what it did not measure."""

    weight_norm: float | None = None
    update_norm: float | None = None
    trust_ratio: float | None = None


def collect(keys: Sequence[str | int], last: Any, state: Mapping[Any, Any]) -> dict[str | int, Stats]:
    """`last` is the stepper's."""
    result = dict.fromkeys(keys, Stats())
    if last is None:
        return result
    tensors, had_gradient = last
    for bucket in tensors.plan.buckets:
        if (program := _program(bucket.spec)).stores:
            states = [state.get(tensors.params[entry.position], {}) for entry in bucket.entries]
            values = PerTensor(bucket).values(program, states)
            columns = {name: values[at].tolist() for name, at in program.stores}
            for row, position in enumerate(entry.position for entry in bucket.entries):
                if had_gradient[position]:
                    result[tensors.keys[position]] = Stats(**{name: columns[name][row] for name in columns})
    return result


def of_partitions(steppers: Sequence[PartitionStepper]) -> dict[str | int, Stats]:
    """By the names of the tensors that the flat partitions have pieces of."""
    result: dict[str | int, Stats] = {}
    for each in steppers:
        names = [piece.name for piece in each.partition.pieces]
        result |= collect(names, each.stepper.last if each.piece_states else None, each.piece_states)
    return result


@cache
def _program(spec: KernelSpec) -> Program:
    """What the function has assigned, or else what its norms show. The scalars' former values are gone by now."""
    formula, stores = spec.program, dict(spec.program.stores)
    given: Any = {stores[name]: Symbol("scalar", (), name) for name in spec.scalars if name in stores}
    given |= passes_of(spec).between
    assigned = {name[1:]: at for name, at in stores.items() if name.startswith("_")}
    found, rates = assigned or _shown_by_norms(formula), formula.find("rate")
    lr = where(Symbol("rate") == 0, 1.0, Symbol("rate"))  # At 0, the factor would not show the ratio.
    values = formula.symbols(given if assigned else given | dict.fromkeys(rates, lr))
    former, stats = {at for at, each in formula.find("scalar").items() if each.detail in stores}, {}
    for name, at in found.items():
        if not former & (sources := formula.sources([at], given)):
            stats[name] = (
                values[at]
                if assigned
                else apply("fabs", values[at] / lr if sources & rates.keys() else values[at])
            )
    return record("stats", stats)


def _shown_by_norms(formula: Program) -> dict[str, int]:
    """The weight's norm, the only other norm, and the only factor on the elements that comes from both."""
    code, norms = formula.instructions, defaultdict(list)
    sums = {at: code[each.operands[0]] for at, each in formula.find("sum").items()}
    for at, root in formula.find("sqrt").items():
        if (term := sums.get(root.operands[0])) and term.op == "*" and len(set(term.operands)) == 1:
            norms["weight_norm" if code[term.operands[0]].detail == "weight" else "update_norm"].append(at)
    both = {*norms["weight_norm"], *norms["update_norm"]}
    if len(norms["weight_norm"]) == len(norms["update_norm"]) == 1:
        factors = [each.operands[0] for each in formula.find("spread").values() if each.kind == "float"]
        norms["trust_ratio"] = [at for at in factors if formula.sources([at]) >= both]
    return {name: positions[0] for name, positions in norms.items() if len(positions) == 1}
