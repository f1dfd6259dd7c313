"""The CPU back end: vector loops over a table of addresses, on torch's own threads."""

import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.backends.control import SKIP
from longstride.backends.numba import compiler, loops, threads, work
from longstride.backends.numba.compiler import compiled
from longstride.backends.numba.work import Action
from longstride.backends.protocol import Bucket, Entry
from longstride.rule.passes import GRAD_SQUARES, SCRATCH, KernelSpec, passes_of
from longstride.rule.trace import Program

# In elements. Past this, the scratch would push the weights out of the cache.
_LARGEST_SCRATCH = 1 << 22
_IS_X86 = platform.machine() in ("x86_64", "AMD64")


class NumbaBucket(Bucket):
    backend = "numba"

    @staticmethod
    def obstacle(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
        if device.type != "cpu":
            return f"it is on {device}, and Numba's kernels run on the CPU"
        # Without x86's instructions for it, LLVM calls a function that is not there, and ends the process.
        features = compiler.processor_features()
        if torch.float16 in dtypes and _IS_X86 and ("+f16c" not in features or "-avx" in features):
            return "this processor, or the processor that Numba is set to compile for, has no float16 instructions"
        return compiler.obstacle()

    def __init__(
        self, spec: KernelSpec, entries: Sequence[Entry], sizes: Sequence[int], device: torch.device
    ) -> None:
        super().__init__(spec, entries, sizes, device)
        self._partials = np.zeros((self._fill_table(loops.BLOCK).sum(), max(1, self.passes.total_count)))
        self._grad_sums, self._scratch = self.totals.new_zeros(len(entries)), self.totals.new_empty(0)
        self._thread_count = 0
        self._jobs: dict[Any, list[tuple[work.WorkerJob, Any]]] = {}
        wider = spec._replace(tensors=(*spec.tensors, (SCRATCH, spec.compute_dtype)))
        # Quantised state is there to save memory, so it gets no scratch.
        is_large = self.sizes.max() > 2 * loops.BLOCK and self.passes.total_count > 0 and not spec.quantised
        self._has_scratch = is_large and SCRATCH in passes_of(wider).each[-1].tensor_names
        self._by_pass = []
        for index, program in enumerate(self.passes.each):
            with_scratch = compiled(wider, passes_of(wider).each[index]) if self._has_scratch else 0
            self._by_pass.append(self._actions(program, with_scratch))
        if spec.counted:
            self._by_pass[0].insert(0, Action(work.COUNT))
        if self.passes.finish is not None:
            self._by_pass[-1].append(Action(work.FINISH, *[compiled(spec, self.passes.finish)] * 2))

    def grad_squares(self, *, per_entry: bool) -> Tensor:
        self._run(GRAD_SQUARES.name)
        return self._grad_sums

    def run(self, index: int | None = None, *, may_skip: bool) -> None:
        if not (may_skip and self.buffers.control[SKIP]):
            self._run(index)

    def _actions(self, program: Program, with_scratch: int = 0) -> list[Action]:
        actions = [Action(work.PASS, compiled(self.spec, program), with_scratch)]
        if ops := [op for op, _, _ in program.terms]:
            actions.append(
                Action(work.COMBINE, column=program.terms[0][1], sums=ops.count("sum"), terms=len(ops))
            )
        return actions

    def _run(self, what: int | str | None) -> None:
        """`what` is the index of a pass, None for all the passes, or the name of `GRAD_SQUARES`."""
        count = torch.get_num_threads()
        if count != self._thread_count:
            self._thread_count, self._jobs = count, {}
        if (jobs := self._jobs.get(what)) is None:
            jobs = self._jobs[what] = self._new_jobs(what, count)
        for job, _ in jobs:
            threads.run(work.worker(), job, min(count, job.task_count))

    def _new_jobs(self, what: Any, count: int) -> list[tuple[work.WorkerJob, Any]]:
        """Each job is kept with the arrays whose addresses it has."""
        totals, scratch = self.totals, ()
        if what == GRAD_SQUARES.name:
            actions, totals = self._actions(GRAD_SQUARES), self._grad_sums
        elif what is None:
            # All passes go over one tensor before the next, so that the later passes find it in the cache.
            actions = [action for each in self._by_pass for action in each]
            scratch = self._scratch_fields(count)
        else:
            actions = self._by_pass[what]
        # On one thread, every other pass goes backwards, to start with the tensors that are still in the cache.
        backwards = count == 1 and isinstance(what, int) and what % 2 == 1
        table, (coefficients, _, _, control) = np.array(actions, dtype=np.int64), self.buffers
        shared = (
            *(table.ctypes.data, len(actions), self._table.data_ptr(), self.table.strides[0]),
            *(coefficients.data_ptr(), 8 * coefficients.size(1), control.data_ptr()),
            *(totals.data_ptr(), totals[0].numel(), self._partials.ctypes.data, *scratch),
        )
        return [
            (
                work.WorkerJob(tasks.ctypes.data, len(tasks) - 1, items.ctypes.data, *shared),
                (tasks, items, table),
            )
            for tasks, items in work.divide(self.sizes, actions, count, backwards=backwards)
        ]

    def _scratch_fields(self, count: int) -> Any:
        """A job's fields for the scratch. The scratch of all threads together is smaller than the largest tensor."""
        if not self._has_scratch:
            return ()
        size = min(_LARGEST_SCRATCH, int(self.sizes.max()) // (count + 1)) // loops.BLOCK * loops.BLOCK
        self._scratch = torch.empty(count, size, dtype=self.spec.compute_dtype, device="cpu")
        return self._scratch.data_ptr(), size * self._scratch.itemsize, size
