"""The CUDA back end: a fixed number of launches over a table of addresses, whatever the number of tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longstride.backends import passes, upload
from longstride.backends.batch import COUNTER, Entry, Inputs, TableBatch
from longstride.backends.passes import Pass, Variant
from longstride.backends.triton import kernels, source


def obstacle(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    """Why this back end cannot serve such tensors, or None."""
    if kernels.INTERPRETED:
        return (
            None if device.type == "cpu" else "under TRITON_INTERPRET=1, kernels cannot reach a GPU's memory"
        )
    return None if device.type == "cuda" else f"it is on {device}, and Triton's kernels need a CUDA device"


class FusedBatch(TableBatch):
    backend = "triton"
    block_size = source.CHUNK

    def __init__(self, variant: Variant, entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        super().__init__(variant, entries, tensors)
        owners = np.repeat(np.arange(len(entries), dtype=np.int32), self.blocks)
        self._owners = upload.to_device(owners, self.device)
        self._upload = upload.Upload(self.device)
        self._table_on_device: Tensor | None = None
        # One row for each term. The gradients' have their own, as they are added up after the rule's are made.
        self._partials, self._grad_partials = (self.sums.new_zeros(2, max(1, len(owners))) for _ in range(2))

    def buffers(self) -> list[Tensor]:
        return [self.sums, self._owners, self._partials, self._grad_partials, *self._upload.buffers()]

    def release(self) -> None:
        self._table_on_device = None

    def grad_squares(self, coefficients: Tensor, *, per_entry: bool) -> Tensor:
        self._launch(passes.grad_squares, coefficients, coefficients, self._grad_partials)
        return (
            self._add_up(self._grad_partials, torch.empty_like(self.sums))[:, 0]
            if per_entry
            else self._grad_partials[0]
        )

    def measure(self, inputs: Inputs) -> None:
        if self.variant.counted:
            rows, width = self.table.shape
            programs = -(-rows // kernels.LANES.value)
            kernels.launch(kernels.count_step, programs, self._table(), inputs.control, rows, width, COUNTER)
        if self.variant.rule.measure is not None:
            self._launch(passes.measure, inputs.coefficients, inputs.control, self._partials)
            self._add_up(self._partials, self.sums)

    def update(self, inputs: Inputs) -> None:
        self._launch(passes.update, inputs.coefficients, inputs.control, self._partials)

    def _table(self) -> Tensor:
        if self._table_on_device is None:
            self._table_on_device = self._upload.send(self.table)
        return self._table_on_device

    def _launch(self, run_pass: Pass, coefficients: Tensor, control: Tensor, partials: Tensor) -> None:
        if chunks := len(self._owners):
            kernel = source.kernel(self.variant, run_pass)
            kernels.launch(
                kernel, chunks, self._table(), self._owners, coefficients, control, self.sums, partials
            )

    def _add_up(self, partials: Tensor, sums: Tensor) -> Tensor:
        rows, width = self.table.shape
        kernels.launch(
            kernels.add_up, rows, self._table(), partials, sums, partials.shape[1], width, source.CHUNK
        )
        return sums
