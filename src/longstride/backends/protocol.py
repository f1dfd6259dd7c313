"""What a back end provides: a `Bucket`, which runs a formula's passes over tensors that can share a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.backends import rows
from longstride.backends.control import Buffers, Control
from longstride.rule import quantisation
from longstride.rule.maths import scalar_dtype
from longstride.rule.passes import KernelSpec, passes_of

STEP = "step"
"""The name of a weight's step counter, in its state and among its entry's slots."""

SIZE, NUMEL, GROUP, FIRST_BLOCK, ROW_LENGTH, SEED_OFFSET, COUNTER, COLUMNS = range(8)
"""A row of a table: six numbers, the address of the step counter, then the addresses of `KernelSpec.columns`."""

NO_GRAD = -1
"""Stands for every address of a weight that has no gradient in this step. Kernels skip such a row."""


def plain_product(
    left: Tensor, right: Tensor, added: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    if added is None:
        return torch.bmm(left, right)
    return torch.baddbmm(added, left, right, alpha=alpha, beta=beta)


def plain_cast(source: Tensor, out: Tensor, divisors: Tensor | None = None) -> None:
    if divisors is None:
        out.copy_(source)
    else:
        torch.div(source, divisors, out=out)


class MatrixKernels(NamedTuple):
    """What a stage for matrices may run on. The defaults are plain torch.

    Attributes:
        product: `(left, right, added=None, alpha=1, beta=0)` gives `alpha·left·right + beta·added` for each matrix of
            a stack. The result is known to be symmetric: either `right` is `left.mT`, or both are contiguous and
            symmetric.
        cast: `(source, out, divisors=None)` copies a stack of contiguous matrices, and divides each by its divisor.
        norms: From a stack of contiguous float32 or bfloat16 matrices to their norms, in float64 and with the
            shape (count, 1, 1). None if the back end has no such kernel.
    """

    product: Callable[..., Tensor] = plain_product
    cast: Callable[..., None] = plain_cast
    norms: Callable[[Tensor], Tensor] | None = None


class Entry(NamedTuple):
    """One weight, with its gradient and its state.

    Attributes:
        label: What to call it in a message.
        position: Its place among all the weights, whether or not they have gradients.
        group: Its row in the table of coefficients, and its place among the learning rates.
        slots: By name, where its tensors and its step counter are in the step's flat list of tensors.
        numel: The number of real numbers in the weight, on all ranks together.
        scalars, vector: The names of its state that is one number, and of the state of its stage for matrices.
        quantised: The names of its quantised state.
        row_length, seed_offset: For that state, the length of a row, and where its random bits start.
    """

    label: str
    position: int
    group: int
    slots: dict[str, int]
    numel: int = 0
    scalars: tuple[str, ...] = ()
    vector: str | None = None
    quantised: tuple[str, ...] = ()
    row_length: int = 1
    seed_offset: int = 0

    @property
    def leading(self) -> int:
        """The slot of its first tensor, whose device and layout the others must have."""
        return next(iter(self.slots.values()))

    def named_tensors(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Its tensors that have an element for each element of the weight, or for each block."""
        others = (STEP, self.vector, *self.scalars)
        return {name: tensors[slot] for name, slot in self.slots.items() if name not in others}

    def lacks_grad(self, tensors: Sequence[Any]) -> bool:
        return "grad" in self.slots and tensors[self.slots["grad"]] is None


class Bucket(ABC):
    """Entries with the same kernel, device and sharding.

    Attributes:
        backend: The back end's name.
        matrix_kernels: For float16, if the back end has quicker kernels than torch's.
        control: What makes the control vector on a device that has such a bucket.
        sizes: Each entry's number of elements, including any padding of each row's last block.
        totals: For each entry, the results of the last step's reductions.
        table: One row for each entry, without the addresses. Empty if the bucket takes tensors in `bind`.
        slots: For each row, the slots whose addresses complete it.
        counter_slots: The step counters that the bucket leaves to `control` to advance.
    """

    backend: ClassVar[str]
    control: ClassVar[type[Control]] = Control
    matrix_kernels: ClassVar[MatrixKernels | None] = None

    @staticmethod
    def obstacle(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
        """Why this back end cannot serve such tensors, or None."""
        return None

    @classmethod
    def fault(cls, spec: KernelSpec, coefficients: Sequence[float], device: torch.device) -> str | None:
        """Why this back end's kernels for `spec` should not be trusted on this machine, or None."""
        return None

    @classmethod
    def matrix_fault(cls, device: torch.device) -> str | None:
        """Why this back end's `matrix_kernels` should not be trusted on this machine, or None."""
        return None

    def __init__(
        self, spec: KernelSpec, entries: Sequence[Entry], sizes: Sequence[int], device: torch.device
    ) -> None:
        self.spec, self.passes, self.entries, self.device = spec, passes_of(spec), entries, device
        self.sizes = np.array(sizes, dtype=np.int64)
        self._row_lengths = np.array([entry.row_length for entry in entries], dtype=np.int64)
        if spec.has_blocks:
            self.sizes = (
                self.sizes // self._row_lengths * rows.blocks_in(self._row_lengths) * quantisation.BLOCK
            )
        self.totals = torch.zeros(
            len(entries), self.passes.total_count, dtype=scalar_dtype(device), device=device
        )
        self.table = np.zeros((0, COLUMNS + len(spec.columns)), dtype=np.int64)
        self.slots = self.table[:, COUNTER:]
        self.counter_slots: list[int] = []

    def attach(self, buffers: Buffers, table: Tensor) -> None:
        """Take the device memory in which every step will leave its numbers and the completed table."""
        self.buffers, self._table = buffers, table

    def bind(self, tensors: Sequence[Any]) -> None:  # noqa: B027
        """Take a step's tensors. After the step this is called with an empty list, so that gradients can be freed."""

    @abstractmethod
    def grad_squares(self, *, per_entry: bool) -> Tensor:
        """Each entry's sum of squared gradients or, if that is cheaper, any vector with the same total."""

    @abstractmethod
    def run(self, index: int | None = None, *, may_skip: bool) -> None:
        """Run the pass at `index`, or else all the passes. `may_skip` is False if the step is surely not skipped.

        The first pass advances the step counters, a pass fills its columns of `totals`, and the last pass stores
        the scalars.
        """

    def reduced_in(self, index: int, op: str) -> Tensor:
        """A view of the columns of `totals` that a pass fills by one operation. It may have no columns."""
        terms = self.passes.each[index].terms if index < len(self.passes.each) else ()
        columns = [column for its_op, column, _ in terms if its_op == op]
        return self.totals[:, columns[0] : columns[-1] + 1] if columns else self.totals[:, :0]

    def _fill_table(self, block_size: int) -> np.ndarray:
        """Make the table for kernels that find tensors by address. Return each entry's number of blocks."""
        blocks = -(-self.sizes // block_size)
        self.table = np.zeros((len(self.entries), self.table.shape[1]), dtype=np.int64)
        self.table[:, SIZE], self.table[:, FIRST_BLOCK] = self.sizes, blocks.cumsum() - blocks
        self.table[:, GROUP] = [entry.group for entry in self.entries]
        self.table[:, NUMEL] = [entry.numel for entry in self.entries]
        self.table[:, ROW_LENGTH] = self._row_lengths
        self.table[:, SEED_OFFSET] = [entry.seed_offset for entry in self.entries]
        # A row without a step counter has its first tensor's address there, which also shows a missing gradient.
        names = [STEP, *self.spec.columns]
        self.slots = np.array([[e.slots.get(name, e.leading) for name in names] for e in self.entries])
        return blocks
