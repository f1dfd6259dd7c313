"""The CPU back end: vector loops over a table of addresses, on torch's own threads."""

import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

from longstride.backends import passes
from longstride.backends.batch import Entry, Inputs, TableBatch
from longstride.backends.numba import loops, threads, work
from longstride.backends.numba.compiler import compiled_pass
from longstride.backends.passes import SKIP, Variant
from longstride.backends.rule import HANDED

# In elements. Past this, the scratch would push the weights out of the cache.
_LARGEST_SCRATCH = 1 << 22
_CONFIG: Any = numba.config


def obstacle(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    """Why this back end cannot serve such tensors, or None."""
    if device.type != "cpu":
        return f"it is on {device}, and Numba's kernels run on the CPU"
    if _CONFIG.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if torch.float16 in dtypes and platform.machine() in ("x86_64", "AMD64") and not _can_convert_float16():
        return "this processor, or the one that Numba is set to compile for, has no float16 instructions"
    return None


@cache
def _can_convert_float16() -> bool:
    """Without x86's instructions for it, LLVM calls a function that is not there, and ends the process."""
    features = get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES
    return "+f16c" in features.split(",") and "-avx" not in features.split(",")


class FusedBatch(TableBatch):
    backend = "numba"
    block_size = loops.BLOCK

    def __init__(self, variant: Variant, entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        super().__init__(variant, entries, tensors)
        self._partials = np.zeros((self.blocks.sum(), 2))
        self._grad_sums = torch.zeros_like(self.sums)
        self._thread_count = 0
        self._jobs: dict[tuple[int, int], list[tuple[work.Job, work.Phase]]] = {}
        writes = "weight" in dict(variant.columns)
        self._measure = compiled_pass(variant, passes.measure) if variant.rule.measure else 0
        self._update = compiled_pass(variant, passes.update) if writes else 0
        self._scratch, self._handing_kernels = self.sums.new_empty(0), []
        if self._measure and self.sizes.max() > 2 * loops.BLOCK:
            handing = variant._replace(columns=(*variant.columns, (HANDED, variant.compute_dtype)))
            if HANDED in passes.trace(handing, passes.measure).columns:
                self._handing_kernels = [
                    compiled_pass(handing, each) for each in (passes.measure, passes.update)
                ]
        self._first_actions = work.COUNT * variant.counted + (work.MEASURE + work.SUM) * bool(self._measure)

    def grad_squares(self, coefficients: Tensor, *, per_entry: bool) -> Tensor:
        kernel = compiled_pass(self.variant, passes.grad_squares)
        self._run(work.MEASURE + work.SUM, kernel, coefficients, coefficients, self._grad_sums)
        return self._grad_sums[:, 0].clone()

    def measure(self, inputs: Inputs) -> None:
        self._run_rule(self._first_actions, inputs)

    def update(self, inputs: Inputs) -> None:
        self._run_rule(work.UPDATE, inputs)

    def step(self, inputs: Inputs) -> None:
        # Both passes over one tensor before the next, so that the second finds it in cache.
        self._run_rule(self._first_actions + work.UPDATE, inputs)

    def _run_rule(self, actions: int, inputs: Inputs) -> None:
        if not (inputs.may_skip and inputs.control[SKIP]):
            self._run(actions, self._measure, inputs.coefficients, inputs.control, self.sums)

    def _run(self, actions: int, measure: int, coefficients: Tensor, control: Tensor, sums: Tensor) -> None:
        count = torch.get_num_threads()
        if count != self._thread_count:
            self._thread_count, self._jobs = count, {}
        if (jobs := self._jobs.get((actions, measure))) is None:
            jobs = self._jobs[actions, measure] = self._new_jobs(actions, measure, count)
        numbers = (coefficients.data_ptr(), 8 * coefficients.stride(0), control.data_ptr(), sums.data_ptr())
        for job, _ in jobs:
            threads.run(work.worker(), job.with_numbers(*numbers), min(count, job.task_count))

    def _new_jobs(self, actions: int, measure: int, count: int) -> list[tuple[work.Job, work.Phase]]:
        """Each phase's job, and the arrays whose addresses it has."""
        table = (self.table.ctypes.data, self.table.strides[0])
        shared = (*table, self._partials.ctypes.data, measure, self._update, *self._handing(count))
        return [
            (work.Job(phase.tasks.ctypes.data, len(phase.tasks) - 1, phase.items.ctypes.data, *shared), phase)
            for phase in work.divide(self.sizes, actions, count)
        ]

    def _handing(self, count: int) -> tuple[int, ...]:
        """The part of a job that concerns the scratch. All of it together is smaller than the largest tensor."""
        if not self._handing_kernels:
            return ()
        if self._scratch.size(0) != count:
            size = min(_LARGEST_SCRATCH, int(self.sizes.max()) // (count + 1)) // loops.BLOCK * loops.BLOCK
            self._scratch = torch.empty(count, size, dtype=self.variant.compute_dtype, device="cpu")
        size = self._scratch.size(1)
        return (*self._handing_kernels, self._scratch.data_ptr(), size * self._scratch.itemsize, size)
