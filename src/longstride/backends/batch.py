"""What every back end provides: a batch of tensors that share a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.backends.passes import Variant
from longstride.backends.rule import scalar_dtype

SIZE, GROUP, FIRST_BLOCK, COUNTER, COLUMNS = range(5)
"""A row of the address table: these four numbers, then one address for each of the variant's columns."""


class Entry(NamedTuple):
    """One weight and what goes with it.

    Attributes:
        label: What to call it in a message.
        group: Its row in the coefficient table, and its place among the rates.
        slots: By column name, where its tensors are in the step's flat list of tensors.
        counter: Where its step counter is in that list, if it has one.
    """

    label: str
    group: int
    slots: dict[str, int]
    counter: int | None = None

    @property
    def leading(self) -> int:
        """The slot of its first column, whose shape, device and layout the others must have."""
        return next(iter(self.slots.values()))


class Inputs(NamedTuple):
    """The numbers of one step, on a batch's device.

    Attributes:
        coefficients: One row for each group.
        control: The vector described by `passes.SKIP`, `FACTOR` and `RATES`.
        may_skip: False if the host knows that `control[SKIP]` is zero.
    """

    coefficients: Tensor
    control: Tensor
    may_skip: bool


class Batch(ABC):
    """Entries with the same variant, device and sharding.

    Attributes:
        sums: For each entry, the two sums that the last `measure` found.
    """

    backend: str

    def __init__(self, variant: Variant, entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        self.variant = variant
        self.entries = entries
        leading = [tensors[entry.leading] for entry in entries]
        self.device = leading[0].device
        self.sizes = np.array([tensor.numel() for tensor in leading], dtype=np.int64)
        self.sums = torch.zeros(len(entries), 2, dtype=scalar_dtype(self.device), device=self.device)

    @abstractmethod
    def bind(self, tensors: Sequence[Tensor], addresses: np.ndarray) -> None:
        """Take this step's tensors, which have the layouts that the batch was built for."""

    def buffers(self) -> list[Tensor]:
        """The device memory that this batch keeps from step to step."""
        return [self.sums]

    def release(self) -> None:  # noqa: B027
        """Let go of the tensors, so that gradients can be freed."""

    @abstractmethod
    def grad_squares(self, coefficients: Tensor, *, per_entry: bool) -> Tensor:
        """Each entry's sum of squared gradients or, if that is cheaper, any vector with the same total."""

    @abstractmethod
    def measure(self, inputs: Inputs) -> None:
        """Count the step and, if the rule measures, fill `sums`."""

    @abstractmethod
    def update(self, inputs: Inputs) -> None:
        """Change the weights, given `sums`."""

    def step(self, inputs: Inputs) -> None:
        """Both passes, for tensors whose sums need nothing from other ranks."""
        self.measure(inputs)
        self.update(inputs)


class TableBatch(Batch):
    """A batch whose kernels reach the tensors through a table of addresses.

    Attributes:
        table: One row for each entry.
        blocks: For each entry, how many partial sums it has.
    """

    block_size: int

    def __init__(self, variant: Variant, entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        super().__init__(variant, entries, tensors)
        self.blocks = -(-self.sizes // self.block_size)
        self.table = np.zeros((len(entries), COLUMNS + len(variant.columns)), dtype=np.int64)
        self.table[:, SIZE] = self.sizes
        self.table[:, GROUP] = [entry.group for entry in entries]
        self.table[:, FIRST_BLOCK] = self.blocks.cumsum() - self.blocks
        slots = [[entry.counter, *(entry.slots[name] for name, _ in variant.columns)] for entry in entries]
        self._slots = np.array([row if variant.counted else row[1:] for row in slots])
        self._bound: np.ndarray | None = None

    def bind(self, tensors: Sequence[Tensor], addresses: np.ndarray) -> None:
        if addresses is not self._bound:
            self.table[:, COUNTER if self.variant.counted else COLUMNS :] = addresses[self._slots]
            self._bound = addresses
