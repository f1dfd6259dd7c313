"""Runs a program with torch's operations, one instruction at a time, and reads nothing to the host."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.backends import memory
from longstride.backends.control import FACTOR, LEARNING_RATES
from longstride.backends.protocol import STEP, Bucket
from longstride.rule import maths
from longstride.rule.trace import LIBRARY, LIBRARY_OF_TWO, Program

_IN_TORCH = (*LIBRARY, *LIBRARY_OF_TWO, "floor", "ceil", "trunc", "sqrt", "where")
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor},
    **{"<<": operator.lshift, ">>": operator.rshift, "rint": torch.round, "fabs": torch.abs},
    **{"<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge, "==": torch.eq, "!=": torch.ne},
    **{name: getattr(torch, name) for name in _IN_TORCH},
    **{name: getattr(maths, name) for name in ("bits", "from_bits", "block_max")},
}
_DTYPES = {"int": torch.int32, "bool": torch.bool}


class PerTensor:
    """Computes a program's uniform values for all of a bucket's entries at once, as vectors."""

    def __init__(self, bucket: Bucket) -> None:
        self._buffers, self._totals = bucket.buffers, bucket.totals
        columns = np.array([(entry.group, entry.numel) for entry in bucket.entries]).T
        self._groups = memory.to_device(columns[0], bucket.device)
        self._numels = memory.to_device(columns[1].astype(float), bucket.device)

    def values(self, program: Program, states: Sequence[Mapping[str, Any]]) -> list[Any]:
        """By position, with None for the other values. `states` has each entry's step counter and scalars, if any."""
        # Without the slice, XLA compiles one graph for the steps that upload, and another for the other steps.
        coefficients, control = self._buffers.coefficients[0:][self._groups], self._buffers.control
        ones = torch.ones_like(self._numels)
        values: list[Any] = []
        for op, operands, detail, kind, uniform in program.instructions:
            if not uniform:
                value = None
            elif operands:
                value = OPERATIONS[op](*[values[each] for each in operands])
            elif op == "constant":
                value = torch.full_like(ones, detail, dtype=_DTYPES.get(kind, ones.dtype))
            elif op in ("coefficient", "multiplier", "total"):
                value = (self._totals if op == "total" else coefficients)[:, detail]
            elif op in ("step", "scalar"):
                name, absent = STEP if op == "step" else detail, ones[0]
                value = torch.stack([state.get(name, absent) for state in states]).to(ones.dtype)
            elif op == "rate":
                value = control[LEARNING_RATES:][self._groups]
            else:
                value = self._numels if op == "numel" else control[FACTOR] * ones
            values.append(value)
        return values


@cache
def steps_of(program: Program) -> list[tuple[Any, ...]]:
    """Each instruction in the loop as (position, op, operands, detail, the values that are not needed afterwards)."""
    in_loop = [(at, each) for at, each in enumerate(program.instructions) if each.in_loop]
    last_use = {operand: at for at, each in in_loop for operand in each.operands}
    results = {each[-1] for each in (*program.stores, *program.terms)}
    return [
        (at, *each[:3], {x for x in each.operands if last_use[x] == at} - results) for at, each in in_loop
    ]


def run_steps(
    steps: list[tuple[Any, ...]], spread: Mapping[int, Tensor], given: Callable[..., Tensor]
) -> Any:
    """The results by position. `given(op, detail)` supplies the values that have no operands, such as loads."""
    values = dict(spread)
    for position, op, operands, detail, finished in steps:
        inputs = [values[each] for each in operands]
        if op == "round_to":
            values[position] = inputs[0].to(detail).to(inputs[0].dtype)
        else:
            values[position] = OPERATIONS[op](*inputs) if inputs else given(op, detail)
        for each in finished:
            del values[each]
    return values
