"""The back end for every device and layout: it interprets the passes with torch, and reads nothing to the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from longstride.backends import interpreter, rows
from longstride.backends.control import SKIP, Buffers
from longstride.backends.protocol import STEP, Bucket
from longstride.rule import quantisation
from longstride.rule.passes import GRAD_SQUARES
from longstride.rule.trace import REDUCTIONS, Program

# Working in slices bounds the temporaries. On the CPU it also keeps them in cache, and keeps each sum below
# the size at which torch would share it among threads, which would make its rounding depend on their number.
_SLICE_SIZES = {"cpu": 1 << 15, "cuda": 1 << 24, "mps": 1 << 24}


class PortableBucket(Bucket):
    backend = "portable"

    def attach(self, buffers: Buffers, table: Tensor) -> None:
        super().attach(buffers, table)
        # These are made here, because `torch.compile` traces all that `run` does.
        self.per_tensor, self._compute_dtype = interpreter.PerTensor(self), self.spec.compute_dtype
        self._steps = [interpreter.steps_of(program) for program in self.passes.each]

    def bind(self, tensors: Sequence[Any]) -> None:
        # By row: the elementwise tensors and all the tensors of each entry that has a gradient.
        self._present = {}
        for row, entry in enumerate(self.entries if tensors else ()):
            if not entry.lacks_grad(tensors):
                named = {name: tensors[slot] for name, slot in entry.slots.items()}
                self._present[row] = entry.named_tensors(tensors), named

    def grad_squares(self, *, per_entry: bool) -> Tensor:
        return self._run_pass(GRAD_SQUARES, interpreter.steps_of(GRAD_SQUARES), None)[:, 0]

    def run(self, index: int | None = None, *, may_skip: bool) -> None:
        skip = self.buffers.control[SKIP] != 0 if may_skip else None
        indices = range(len(self.passes.each)) if index is None else [index]
        if indices[0] == 0 and self.spec.counted:
            for _, named in self._present.values():
                named[STEP].add_(1 if skip is None else ~skip)
        for each in indices:
            program = self.passes.each[each]
            totals = self._run_pass(program, self._steps[each], skip)
            if program.terms:
                self.totals[:, program.terms[0][1] : program.terms[-1][1] + 1] = totals
        if indices[-1] == len(self.passes.each) - 1 and self.passes.finish is not None:
            values = self.per_tensor.values(self.passes.finish, self._states())
            for name, position in self.passes.finish.stores:
                for row, (_, named) in self._present.items():
                    new = values[position][row]
                    named[name].copy_(new if skip is None else torch.where(skip, named[name], new))

    def _states(self) -> list[dict[str, Tensor]]:
        return [self._present[row][1] if row in self._present else {} for row in range(len(self.entries))]

    def _run_pass(self, program: Program, steps: list[Any], skip: Tensor | None) -> Any:
        """Return the entries' totals, if the program has terms."""
        uniform, spread = self.per_tensor.values(program, self._states()), {}
        for position, (op, operands, _, kind, _) in enumerate(program.instructions):
            if op == "spread":
                vector = uniform[operands[0]]
                spread[position] = (vector.to(self._compute_dtype) if kind == "float" else vector).unbind()
        neutral = [self.totals.new_full((), REDUCTIONS[op]) for op, _, _ in program.terms]
        totals = [list(neutral) for _ in self.entries]
        copied = [at for _, at in program.stores if program.instructions[at].op == "load"]
        for row in self._present:
            numbers, its_totals = {at: each[row] for at, each in spread.items()}, totals[row]
            for part in self._parts(row, program):
                values = interpreter.run_steps(steps, numbers, part.given)
                for place, (op, _, position) in enumerate(program.terms):
                    found = part.reduced(op, values[position]).to(self.totals.dtype)
                    its_totals[place] = (torch.add if op == "sum" else torch.maximum)(
                        its_totals[place], found
                    )
                # A loaded value is a view of its tensor, which an earlier store may overwrite.
                for at in copied:
                    values[at] = values[at].clone()
                for name, at in program.stores:
                    new = values[at]
                    part.write(
                        name, new if skip is None else torch.where(skip, part.given("load", name), new)
                    )
        return torch.stack([torch.stack(each) for each in totals]) if program.terms else None

    def _parts(self, row: int, program: Program) -> Iterator["_Part"]:
        columns, named = self._present[row]
        limit = None if torch.compiler.is_compiling() else _SLICE_SIZES.get(self.device.type)
        if program is GRAD_SQUARES or not self.spec.quantised:
            for views in _slices({"grad": columns["grad"]} if program is GRAD_SQUARES else columns, limit):
                yield _Part(views, self._compute_dtype)
            return
        first_counter = named[STEP].int() * quantisation.STEP_STRIDE + self.entries[row].seed_offset
        for blocks in rows.slices(columns, rows.order_of(columns["weight"]), limit):
            yield _PartInBlocks(blocks, self._compute_dtype, first_counter)


class _Part:
    """Matching views of a weight's tensors."""

    def __init__(self, views: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._views, self._dtype = views, dtype

    def given(self, op: str, name: str) -> Tensor:
        return self._widened(self._views[name])

    def reduced(self, op: str, terms: Tensor) -> Tensor:
        terms = terms.expand_as(next(iter(self._views.values())))
        if not terms.numel():
            return terms.new_full((), REDUCTIONS[op])
        return terms.sum() if op == "sum" else terms.amax()

    def write(self, name: str, value: Tensor) -> None:
        self._views[name].copy_(value)

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype if tensor.is_floating_point() else torch.int32)


class _PartInBlocks(_Part):
    """Quantised state needs each element's block and index."""

    def __init__(self, blocks: rows.BlockSlice, dtype: torch.dtype, first_counter: Tensor) -> None:
        super().__init__(blocks.views, dtype)
        self._blocks, self._first_counter, self._inside = blocks, first_counter, blocks.inside()

    def given(self, op: str, name: str) -> Tensor:
        if op == "load":
            return self._widened(self._blocks.blocks(name))
        return self._inside if op == "inside" else self._blocks.indices() + self._first_counter

    def reduced(self, op: str, terms: Tensor) -> Tensor:
        terms = torch.where(self._inside, terms, REDUCTIONS[op])
        return terms.sum() if op == "sum" else terms.amax()

    def write(self, name: str, value: Tensor) -> None:
        self._blocks.write(name, value if value.ndim else value.expand_as(self._inside))


def _slices(columns: dict[str, Tensor], limit: int | None) -> Iterator[dict[str, Tensor]]:
    """Matching views of all the tensors, of at most `limit` elements each."""
    first = next(iter(columns.values()))
    if limit is None or first.numel() <= limit or type(first) not in (Tensor, torch.nn.Parameter):
        yield columns
        return
    outermost = max((dim for dim, size in enumerate(first.shape) if size > 1), key=first.stride().__getitem__)
    rows = max(1, limit * first.size(outermost) // first.numel())
    for views in zip(*(tensor.split(rows, outermost) for tensor in columns.values()), strict=True):
        yield from _slices(dict(zip(columns, views, strict=True)), limit)
