"""Divides a batch into tasks, and the loop with which each thread takes and runs them.

Who runs a task changes nothing: tensors are cut only between blocks, and blocks are added up in order.
"""

from array import array
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from longstride.backends.batch import COUNTER, FIRST_BLOCK, GROUP, SIZE
from longstride.backends.numba.compiler import compile_function, digest
from longstride.backends.numba.intrinsics import call, doubles, floats, integers, prefetch, take_next
from longstride.backends.numba.loops import BLOCK

COUNT, MEASURE, SUM, UPDATE = 1, 2, 4, 8
"""What can be done to a stretch of a tensor, in this order. `COUNT` and `SUM` concern the whole tensor."""

_SMALLEST_TASK = 8 * BLOCK
_COST_OF_A_TENSOR = 128  # In elements.
_SHARES_PER_THREAD = 8


class Phase(NamedTuple):
    """Work that may be done in any order.

    Attributes:
        items: Rows of (tensor, start, stop, actions).
        tasks: Task `i` is the items from `tasks[i]` up to `tasks[i + 1]`.
    """

    tasks: np.ndarray
    items: np.ndarray


def divide(sizes: np.ndarray, actions: int, threads: int) -> list[Phase]:
    """The phases that do `actions` to every tensor.

    A tensor stays whole, so that one thread's cache serves both passes, unless that would leave others idle.
    """
    share = max(_SMALLEST_TASK, int(sizes.sum()) // (threads * _SHARES_PER_THREAD) // BLOCK * BLOCK)
    is_cut = (sizes > 2 * share) & (threads > 1)
    whole = [(tensor, 0, size, actions) for tensor, size in enumerate(sizes.tolist()) if not is_cut[tensor]]
    cut = [(tensor, int(sizes[tensor])) for tensor in np.flatnonzero(is_cut).tolist()]

    def once(action: int) -> list[tuple[int, ...]]:
        return [(tensor, 0, 0, action) for tensor, _ in cut if actions & action]

    def in_pieces(action: int) -> list[tuple[int, ...]]:
        starts = [(tensor, start, size) for tensor, size in cut for start in range(0, size, share)]
        return [(tensor, start, min(start + share, size), action) for tensor, start, size in starts]

    if actions & MEASURE:
        phases = [
            once(COUNT),
            in_pieces(MEASURE) + whole,
            once(SUM),
            in_pieces(UPDATE) * bool(actions & UPDATE),
        ]
    else:
        phases = [once(COUNT), in_pieces(UPDATE) * bool(actions & UPDATE) + whole]
    # A second pass on its own starts where the first ended, in cache, if no threads have to finish together.
    backwards = actions == UPDATE and threads == 1
    return [_phase(items, backwards) for items in phases if items]


def _phase(items: list[Any], backwards: bool) -> Phase:
    """Put the largest first, so that the threads finish together, and join the small ones into tasks."""
    items = sorted(items, key=lambda item: item[1] - item[2])
    ordered = np.array(items[::-1] if backwards else items, dtype=np.int64)
    cost = np.cumsum(ordered[:, 2] - ordered[:, 1] + _COST_OF_A_TENSOR)
    ends = np.flatnonzero(np.diff(cost // _SMALLEST_TASK, prepend=0)) + 1
    return Phase(np.unique([0, *ends[:-1], len(ordered)]).astype(np.int64), ordered)


class Job(NamedTuple):
    """What `worker` is given the address of, as 64-bit integers: addresses, but for the counts and sizes.

    A tensor of at most `scratch_size` elements takes the two kernels that hand a value on through the
    thread's scratch.
    """

    tasks: int
    task_count: int
    items: int
    table: int
    row_bytes: int
    partials: int
    measure: int
    update: int
    measure_handing: int = 0
    update_handed: int = 0
    scratch: int = 0
    scratch_bytes: int = 0
    scratch_size: int = -1

    def with_numbers(self, coefficients: int, group_bytes: int, control: int, sums: int) -> "array[int]":
        """The job of one run: these fields, the arguments, and the counts of tasks and threads begun."""
        return array("q", (*self, coefficients, group_bytes, control, sums, 0, 0))


(
    _TASKS,
    _TASK_COUNT,
    _ITEMS,
    _TABLE,
    _ROW_BYTES,
    _PARTIALS,
    _MEASURE,
    _UPDATE,
    _MEASURE_HANDING,
    _UPDATE_HANDED,
    _SCRATCH,
    _SCRATCH_BYTES,
    _SCRATCH_SIZE,
    _COEFFICIENTS,
    _GROUP_BYTES,
    _CONTROL,
    _SUMS,
    _NEXT_TASK,
    _NEXT_THREAD,
) = range(len(Job._fields) + 6)


def _work(address: int) -> None:
    job = integers(address)
    tasks = integers(job[_TASKS])
    scratch = job[_SCRATCH] + job[_SCRATCH_BYTES] * take_next(address + 8 * _NEXT_THREAD)
    while True:
        task = take_next(address + 8 * _NEXT_TASK)
        if task >= job[_TASK_COUNT]:
            return
        for index in range(tasks[task], tasks[task + 1]):
            item = integers(job[_ITEMS] + 32 * index)
            tensor, start, stop, actions = item[0], item[1], item[2], item[3]
            row_address = job[_TABLE] + tensor * job[_ROW_BYTES]
            row = integers(row_address)
            coefficients = job[_COEFFICIENTS] + row[GROUP] * job[_GROUP_BYTES]
            sums, partials = job[_SUMS] + 16 * tensor, job[_PARTIALS] + 16 * row[FIRST_BLOCK]
            arguments = (row_address, coefficients, job[_CONTROL], sums, partials, scratch, start, stop)
            hands_on = actions & (MEASURE + UPDATE) == MEASURE + UPDATE and row[SIZE] <= job[_SCRATCH_SIZE]
            if index + 1 < tasks[job[_TASK_COUNT]]:
                # A small tensor takes less time to update than its pages take to find, so start on the next's.
                following = integers(job[_TABLE] + item[4] * job[_ROW_BYTES])
                for column in range(COUNTER, job[_ROW_BYTES] // 8):
                    for ahead in range(0, 256 if column > COUNTER else 1, 64):
                        prefetch(following[column] + ahead)
            if actions & COUNT:
                floats(row[COUNTER])[0] += 1
            if actions & MEASURE:
                call(job[_MEASURE_HANDING if hands_on else _MEASURE], arguments)
            if actions & SUM:
                first = second = 0.0
                for block in range((row[SIZE] + BLOCK - 1) // BLOCK):
                    first += doubles(partials)[2 * block]
                    second += doubles(partials)[2 * block + 1]
                doubles(sums)[0], doubles(sums)[1] = first, second
            if actions & UPDATE:
                call(job[_UPDATE_HANDED if hands_on else _UPDATE], arguments)


@cache
def worker() -> Any:
    """The compiled function that runs a job's tasks until none is left."""
    return compile_function(_work, digest("work"))
