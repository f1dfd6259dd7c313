"""The back end for every device and layout: the passes, called on tensors. It reads nothing to the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.backends import passes
from longstride.backends.batch import Batch, Entry, Inputs
from longstride.backends.passes import FACTOR, RATES, SKIP, Pass, Variant

# Working in pieces bounds the temporaries. On the CPU it also keeps them in cache, and keeps each sum below
# the size at which torch would share it among threads, which would make its rounding depend on their number.
_PIECE_SIZES = {"cpu": 1 << 15, "cuda": 1 << 24, "mps": 1 << 24}


class _Numbers:
    """A rule's `c`. `torch.compile` cannot trace the making of a SimpleNamespace."""

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)


class PortableBatch(Batch):
    backend = "portable"

    def __init__(self, variant: Variant, entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        super().__init__(variant, entries, tensors)
        self._dtypes = dict(variant.columns)
        self._compute_dtype = variant.compute_dtype
        self.release()

    def bind(self, tensors: Sequence[Tensor], addresses: np.ndarray) -> None:
        self._columns = [
            {name: tensors[slot] for name, slot in entry.slots.items()} for entry in self.entries
        ]
        self._counters = [None if entry.counter is None else tensors[entry.counter] for entry in self.entries]

    def release(self) -> None:
        self._columns, self._counters = [], []

    def grad_squares(self, coefficients: Tensor, *, per_entry: bool) -> Tensor:
        groups = self._groups(coefficients)
        return torch.cat(
            [
                self._run(passes.grad_squares, {"grad": columns["grad"]}, _Numbers(**groups[entry.group]))
                for entry, columns in zip(self.entries, self._columns, strict=True)
            ]
        )

    def measure(self, inputs: Inputs) -> None:
        skip = inputs.control[SKIP] != 0 if inputs.may_skip else None
        for counter in self._counters:
            if counter is not None:
                counter.add_(1 if skip is None else ~skip)
        if self.variant.rule.measure is not None:
            sums = [self._run(passes.measure, columns, c, skip=skip) for columns, c in self._each(inputs)]
            self.sums.copy_(torch.stack(sums))

    def update(self, inputs: Inputs) -> None:
        skip = inputs.control[SKIP] != 0 if inputs.may_skip else None
        for (columns, c), sums in zip(self._each(inputs), self.sums.unbind(), strict=True):
            self._run(passes.update, columns, c, sums=sums.unbind(), skip=skip)

    def _numbers(self, vector: Tensor) -> Sequence[Any]:
        """Python numbers are quicker, but a compiler would bake them into its graph."""
        on_host = self.device.type == "cpu" and not torch.compiler.is_compiling()
        return vector.tolist() if on_host else vector.unbind()

    def _groups(self, coefficients: Tensor) -> dict[int, dict[str, Any]]:
        groups = {}
        for group in sorted({entry.group for entry in self.entries}):
            row = zip(self.variant.coefficients, self._numbers(coefficients[group]), strict=True)
            groups[group] = {
                name: number if known is float else number != 0 if known is bool else known
                for (name, known), number in row
            }
        return groups

    def _each(self, inputs: Inputs) -> Iterator[tuple[dict[str, Tensor], _Numbers]]:
        """Each entry's tensors and its `c`."""
        groups, control = self._groups(inputs.coefficients), self._numbers(inputs.control)
        for entry, columns, counter in zip(self.entries, self._columns, self._counters, strict=True):
            step = 1.0 if counter is None else self._numbers(counter.to(self.sums.dtype)[None])[0]
            lr, factor = control[RATES + entry.group], control[FACTOR]
            yield columns, _Numbers(**groups[entry.group], lr=lr, grad_factor=factor, step=step)

    def _run(
        self,
        run_pass: Pass,
        columns: dict[str, Tensor],
        c: _Numbers,
        *,
        sums: Sequence[Tensor] = (),
        skip: Tensor | None = None,
    ) -> Any:
        """Run one pass over one entry, and return the sums of its terms, if it has any."""
        limit = None if torch.compiler.is_compiling() else _PIECE_SIZES.get(self.device.type)
        total = None
        for piece in _pieces(columns, limit):
            loaded = {name: self._widened(tensor) for name, tensor in piece.items()}
            stores, terms = run_pass(self.variant.rule, self._dtypes, loaded, c, sums)
            if terms:
                partial = torch.stack([term.sum() for term in terms]).to(self.sums.dtype)
                total = partial if total is None else total + partial
            for name, value in stores.items():
                piece[name].copy_(value if skip is None else torch.where(skip, loaded[name], value))
        return total

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._compute_dtype if tensor.is_floating_point() else torch.int32)


def _pieces(columns: dict[str, Tensor], limit: int | None) -> Iterator[dict[str, Tensor]]:
    """Matching views of all the columns, of at most `limit` elements each."""
    # A tensor of no dimensions would be promoted to the float64 of the per-tensor numbers.
    columns = {name: tensor if tensor.ndim else tensor[None] for name, tensor in columns.items()}
    first = next(iter(columns.values()))
    if limit is None or first.numel() <= limit or type(first) not in (Tensor, torch.nn.Parameter):
        yield columns
        return
    outermost = max((dim for dim, size in enumerate(first.shape) if size > 1), key=first.stride().__getitem__)
    rows = max(1, limit * first.size(outermost) // first.numel())
    for views in zip(*(tensor.split(rows, outermost) for tensor in columns.values()), strict=True):
        yield from _pieces(dict(zip(columns, views, strict=True)), limit)
