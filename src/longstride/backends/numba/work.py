"""Divides a bucket into tasks, and compiles the loop in which each thread takes tasks and runs them.

Results do not depend on which thread runs a task: tensors are cut between blocks, which are added in order.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from longstride.backends.numba.compiler import compile_function, digest
from longstride.backends.numba.intrinsics import call, doubles, floats, integers, prefetch, take_next
from longstride.backends.numba.loops import BLOCK
from longstride.backends.protocol import COUNTER, FIRST_BLOCK, GROUP, NO_GRAD, SIZE

COUNT, PASS, COMBINE, FINISH = range(4)
"""The kinds of action. Only a `PASS` can be shared among threads, each of which takes a stretch of the tensor."""

_SMALLEST_TASK = 8 * BLOCK
_COST_OF_A_TENSOR = 128  # In elements.
_SHARES_PER_THREAD = 8


class Action(NamedTuple):
    """One thing that is done to every tensor.

    Attributes:
        kernel, with_scratch: For `PASS` and `FINISH`, the addresses of a kernel without and with the scratch.
        column, sums, terms: For `COMBINE`, the pass's first total, and its numbers of sums and of all reductions.
            The maxima come before the sums.
    """

    kind: int
    kernel: int = 0
    with_scratch: int = 0
    column: int = 0
    sums: int = 0
    terms: int = 0


class Phase(NamedTuple):
    """Work that may be done in any order.

    Attributes:
        items: Rows of (tensor, start, stop, first action, end of the actions).
        tasks: Task `i` is the items from `tasks[i]` up to `tasks[i + 1]`.
    """

    tasks: np.ndarray
    items: np.ndarray


def divide(
    sizes: np.ndarray, actions: Sequence[Action], threads: int, *, backwards: bool = False
) -> list[Phase]:
    """The phases that do `actions` to every tensor.

    A tensor stays whole, so that one thread's cache serves all passes, unless that would leave other threads idle.
    """
    share = max(_SMALLEST_TASK, int(sizes.sum()) // (threads * _SHARES_PER_THREAD) // BLOCK * BLOCK)
    is_cut = (sizes > 2 * share) & (threads > 1)
    whole = [
        (tensor, 0, size, 0, len(actions)) for tensor, size in enumerate(sizes.tolist()) if not is_cut[tensor]
    ]
    cut = [(tensor, int(sizes[tensor])) for tensor in np.flatnonzero(is_cut).tolist()]
    slices = [
        (tensor, start, min(start + share, size)) for tensor, size in cut for start in range(0, size, share)
    ]
    once = [(tensor, 0, 0) for tensor, _ in cut]
    phases = [
        [(*each, index, index + 1) for each in (slices if action.kind == PASS else once)]
        for index, action in enumerate(actions)
    ]
    phases[[action.kind for action in actions].index(PASS)] += whole
    return [_phase(items, backwards) for items in phases if items]


def _phase(items: list[Any], backwards: bool) -> Phase:
    """Put the largest items first, so that the threads finish together, and join small items into tasks."""
    items = sorted(items, key=lambda item: item[1] - item[2])
    ordered = np.array(items[::-1] if backwards else items, dtype=np.int64)
    cost = np.cumsum(ordered[:, 2] - ordered[:, 1] + _COST_OF_A_TENSOR)
    ends = np.flatnonzero(np.diff(cost // _SMALLEST_TASK, prepend=0)) + 1
    return Phase(np.unique([0, *ends[:-1], len(ordered)]).astype(np.int64), ordered)


class WorkerJob(NamedTuple):
    """The 64-bit integers whose address `worker` gets. All but the counts and sizes are addresses themselves.

    A tensor of at most `scratch_size` elements takes the kernels that pass a value on through the thread's
    scratch, if one thread does all its actions. The last two fields count the tasks and the threads that have begun.
    """

    tasks: int
    task_count: int
    items: int
    actions: int
    action_count: int
    table: int
    row_bytes: int
    coefficients: int
    group_bytes: int
    control: int
    totals: int
    total_count: int
    partials: int
    scratch: int = 0
    scratch_bytes: int = 0
    scratch_size: int = -1
    next_task: int = 0
    next_thread: int = 0


_AT = WorkerJob(*range(len(WorkerJob._fields)))
_OF_ACTION = Action(*range(len(Action._fields)))
"""The place of each field."""
_ITEM_LENGTH, _ACTION_LENGTH = 5, len(_OF_ACTION)


def _work(address: int) -> None:
    job = integers(address)
    tasks, count = integers(job[_AT.tasks]), job[_AT.total_count]
    scratch = job[_AT.scratch] + job[_AT.scratch_bytes] * take_next(address + 8 * _AT.next_thread)
    while True:
        task = take_next(address + 8 * _AT.next_task)
        if task >= job[_AT.task_count]:
            return
        for index in range(tasks[task], tasks[task + 1]):
            item = integers(job[_AT.items] + 8 * _ITEM_LENGTH * index)
            tensor, start, stop, first, end = item[0], item[1], item[2], item[3], item[4]
            row_address = job[_AT.table] + tensor * job[_AT.row_bytes]
            row = integers(row_address)
            has_gradient = row[COUNTER] != NO_GRAD
            size = row[SIZE] if has_gradient else 0
            coefficients = job[_AT.coefficients] + row[GROUP] * job[_AT.group_bytes]
            totals = job[_AT.totals] + 8 * count * tensor
            partials = job[_AT.partials] + 8 * count * row[FIRST_BLOCK]
            arguments = (row_address, coefficients, job[_AT.control], totals, partials, scratch, start, stop)
            has_scratch = end - first == job[_AT.action_count] and size <= job[_AT.scratch_size]
            if index + 1 < tasks[job[_AT.task_count]]:
                # A small tensor takes less time to update than its pages take to find, so prefetch the next.
                following = integers(job[_AT.table] + item[_ITEM_LENGTH] * job[_AT.row_bytes])
                for column in range(COUNTER, job[_AT.row_bytes] // 8 if following[COUNTER] != NO_GRAD else 0):
                    for ahead in range(0, 256 if column > COUNTER else 1, 64):
                        prefetch(following[column] + ahead)
            for place in range(first, end):
                action = integers(job[_AT.actions] + 8 * _ACTION_LENGTH * place)
                if action[_OF_ACTION.kind] == COMBINE:
                    terms = action[_OF_ACTION.terms]
                    for term in range(terms):
                        is_sum = term >= terms - action[_OF_ACTION.sums]
                        total = 0.0 if is_sum else -np.inf
                        for block in range((size + BLOCK - 1) // BLOCK):
                            part = doubles(partials)[terms * block + term]
                            if is_sum:
                                total += part
                            elif part > total or part != part:
                                total = part
                        doubles(totals)[action[_OF_ACTION.column] + term] = total
                elif has_gradient and action[_OF_ACTION.kind] == COUNT:
                    floats(row[COUNTER])[0] += 1
                elif has_gradient:
                    call(action[_OF_ACTION.with_scratch if has_scratch else _OF_ACTION.kernel], arguments)


@cache
def worker() -> Any:
    """The compiled function that runs a job's tasks until none is left."""
    return compile_function(_work, digest("work"))
