"""The CUDA back end: a fixed number of launches over a table of addresses, whatever the number of tensors."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
import triton
from torch import Tensor

from longstride.backends import memory
from longstride.backends.control import Buffers, Control, Counts, LrSource, Signals
from longstride.backends.protocol import STEP, Bucket, Entry, MatrixKernels
from longstride.backends.triton import kernels, matrices, self_check, source
from longstride.backends.triton.kernels import Launch
from longstride.rule.passes import GRAD_SQUARES, KernelSpec
from longstride.rule.trace import Program


class TritonControl(Control):
    """Makes the control vector, and advances the step counters of all the device's buckets, in one launch."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        _, sources, counters, control = buffers
        groups = len(sources) - 1
        lanes = triton.next_power_of_2(groups)
        self._tick = Launch(kernels.tick, 1, control, sources, groups, counters, len(counters), lanes)
        self._count_steps = Launch(kernels.count_steps, 1, counters, len(counters), control)
        # These stand in for absent signals, so that one compiled kernel serves every step.
        self._zero, self._one = (control.new_full((), value, dtype=torch.float32) for value in (0, 1))

    def tick(self, counts: Counts, lrs: Sequence[LrSource], signals: Signals) -> None:
        found_inf = self._zero if signals.found_inf is None else signals.found_inf.to(self._zero)
        grad_scale = self._one if signals.grad_scale is None else signals.grad_scale.to(self._one)
        squares = signals.grad_squares
        vector = (self._buffers.control, 0) if squares is None else (squares, squares.numel())
        self._tick(*counts, found_inf, grad_scale, *vector)

    def follow(self, vector: Tensor) -> None:
        super().follow(vector)
        self._count_steps()


class TritonBucket(Bucket):
    backend = "triton"
    control = TritonControl
    matrix_kernels: ClassVar[MatrixKernels] = MatrixKernels(matrices.product, matrices.cast, matrices.norms)

    @staticmethod
    def obstacle(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
        if kernels.INTERPRETED and device.type != "cpu":
            return "under TRITON_INTERPRET=1, kernels cannot reach a GPU's memory"
        if not kernels.INTERPRETED and device.type != "cuda":
            return f"it is on {device}, and Triton's kernels need a CUDA device"
        return None

    @classmethod
    def fault(cls, spec: KernelSpec, coefficients: Sequence[float], device: torch.device) -> str | None:
        return self_check.fault(cls, spec, coefficients, device)

    @classmethod
    def matrix_fault(cls, device: torch.device) -> str | None:
        return self_check.matrix_fault(cls.matrix_kernels, device)

    def __init__(
        self, spec: KernelSpec, entries: Sequence[Entry], sizes: Sequence[int], device: torch.device
    ) -> None:
        super().__init__(spec, entries, sizes, device)
        owners = np.repeat(np.arange(len(entries), dtype=np.int32), self._fill_table(source.CHUNK))
        self._owners = memory.to_device(owners, device)
        self.counter_slots = [entry.slots[STEP] for entry in entries if spec.counted]
        # One partial result for each chunk and total. The gradients' sums have their own buffer, since a skipped
        # step must keep the totals.
        self._partials = self.totals.new_zeros(max(1, self.passes.total_count) * max(1, len(owners)))
        self._grad_partials = self.totals.new_zeros(max(1, len(owners)))
        self._grad_sums = self.totals.new_zeros(len(entries))

    def grad_squares(self, *, per_entry: bool) -> Tensor:
        sum_chunks, add_up = self._grad_launches
        sum_chunks()
        if not per_entry:
            return self._grad_partials
        add_up()
        return self._grad_sums

    def run(self, index: int | None = None, *, may_skip: bool) -> None:
        for launches in self._by_pass if index is None else [self._by_pass[index]]:
            for launch in launches:
                launch()

    @cached_property
    def _grad_launches(self) -> list[Launch]:
        return self._launches(GRAD_SQUARES, self._grad_partials, self._grad_sums)

    @cached_property
    def _by_pass(self) -> list[list[Launch]]:
        by_pass = [self._launches(program, self._partials, self.totals) for program in self.passes.each]
        if self.passes.finish is not None:
            by_pass[-1] += self._launches(self.passes.finish, self._partials, self.totals)
        return by_pass

    def _launches(self, program: Program, partials: Tensor, totals: Tensor) -> list[Launch]:
        """A program's kernel and, if it reduces each chunk, the kernel that combines each tensor's chunks."""
        (rows, width), (coefficients, _, _, control) = self.table.shape, self.buffers
        count = rows if program is self.passes.finish else len(self._owners)
        arguments = (self._table, self._owners, coefficients, coefficients.size(1), control, totals, partials)
        launches = [Launch(source.kernel(self.spec, program), count, *arguments)]
        if ops := [op for op, _, _ in program.terms]:
            first = program.terms[0][1]
            columns = (totals[0].numel(), first, first + ops.count("max"), first + len(ops))
            shape = (len(self._owners), width, source.CHUNK, *columns)
            launches.append(Launch(kernels.add_up, rows, self._table, partials, totals, *shape))
        return launches
