"""A step's checks of layouts, addresses and overlaps, as one compiled loop, for the usual case.

That case is that nothing has changed but where the gradients are. Any other is left to `memory.py`.
"""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from longstride import _torch
from longstride.backends import memory
from longstride.backends.numba.compiler import compile_function, digest
from longstride.backends.numba.intrinsics import call_for_address, call_for_status, integers

_TYPE_OFFSET = object.__basicsize__ - 8

_DIFFERS, _SAME, _MOVED = range(3)
_TYPE, _KEYS, _DTYPE, _DIM, _SPAN, _NULL, _MAY_MOVE, _SHAPE = range(8)
"""A tensor's record: these seven numbers, then the size and the stride of each dimension."""


class _Job(NamedTuple):
    """The 64-bit integers that `_check` is given the address of, after those of `_torch.NativeAccess`."""

    list_item: int
    tensor_count: int
    records: int
    addresses: int
    written_count: int
    starts: int
    ends: int
    recording: int = 1
    outcome: int = _DIFFERS
    answer: int = 0


(
    _HANDLE_OFFSET,
    _KEYS_OFFSET,
    _GET_DTYPE,
    _GET_DIM,
    _GET_SIZES,
    _GET_STRIDES,
    _GET_ADDRESS,
    _LIST_ITEM,
    _TENSOR_COUNT,
    _RECORDS,
    _ADDRESSES,
    _WRITTEN_COUNT,
    _STARTS,
    _ENDS,
    _RECORDING,
    _OUTCOME,
    _ANSWER,
) = range(len(_torch.NativeAccess._fields + _Job._fields))


class Recheck:
    """Stands in for `Layouts.match` and `Footprint.follow` on CPU tensors of which none overlap."""

    @classmethod
    def of(cls, tensors: Sequence[Tensor], footprint: memory.Footprint) -> Self | None:
        """For tensors that `footprint` has just accepted. None if they are not the usual case."""
        access = _native_access()
        if access is None or footprint.overlapping:
            return None
        if not all(tensor.is_cpu and memory.is_addressable(tensor) for tensor in tensors):
            return None
        return cls(tensors, footprint, access)

    def __init__(
        self, tensors: Sequence[Tensor], footprint: memory.Footprint, access: _torch.NativeAccess
    ) -> None:
        self._footprint, self._count = footprint, len(tensors)
        lengths = np.array([_SHAPE + 2 * tensor.ndim for tensor in tensors], dtype=np.int64)
        firsts = lengths.cumsum() - lengths
        records = np.zeros(lengths.sum(), dtype=np.int64)
        records[firsts + _SPAN], records[firsts + _NULL] = footprint.spans, footprint.null
        records[np.delete(firsts, footprint.written) + _MAY_MOVE] = 1
        self._addresses = footprint.addresses.copy()
        starts = self._addresses[footprint.written]
        starts, ends = np.sort(starts), np.sort(starts + footprint.spans[footprint.written])
        self._alive = records, starts, ends

        list_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value or 0
        tables = (records.ctypes.data, self._addresses.ctypes.data)
        job = _Job(list_item, len(tensors), *tables, len(starts), starts.ctypes.data, ends.ctypes.data)
        self._job = (ctypes.c_int64 * (len(access) + len(job)))(*access, *job)
        self._check = _compiled()
        self._check(list(tensors), self._job)
        self._job[_RECORDING] = 0
        self._is_in_step = True

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """Give the footprint the current addresses. False, with nothing changed, for any other difference."""
        if len(tensors) != self._count:
            return False
        self._check(tensors if type(tensors) is list else list(tensors), self._job)
        outcome = self._job[_OUTCOME]
        if outcome == _DIFFERS:
            self._is_in_step = False
            return False
        if outcome == _MOVED or not self._is_in_step:
            self._footprint.addresses, self._is_in_step = self._addresses.copy(), True
        return True


@register_jitable
def _ask(address: int, getter: int, handle: int) -> int:
    """What one of torch's getters answers, or -1."""
    job = integers(address)
    job[_ANSWER] = 0  # A dtype fills only half of it.
    return -1 if call_for_status(job[getter], (handle, address + 8 * _ANSWER)) else job[_ANSWER]


@register_jitable
def _agrees(job: Any, record: Any, field: int, value: int) -> bool:
    if job[_RECORDING]:
        record[field] = value
    return record[field] == value


@register_jitable
def _has_layout(address: int, record: Any, tensor: int) -> bool:
    """Each finding is what makes the next question safe to ask."""
    job = integers(address)
    handle = tensor + job[_HANDLE_OFFSET]
    if not (
        _agrees(job, record, _TYPE, integers(tensor + _TYPE_OFFSET)[0])
        and _agrees(job, record, _KEYS, integers(integers(handle)[0] + job[_KEYS_OFFSET])[0])
        and _agrees(job, record, _DTYPE, _ask(address, _GET_DTYPE, handle))
        and _agrees(job, record, _DIM, _ask(address, _GET_DIM, handle))
    ):
        return False
    for which in range(2 if record[_DIM] else 0):
        numbers = _ask(address, _GET_STRIDES if which else _GET_SIZES, handle)
        for axis in range(record[_DIM]):
            if numbers == -1 or not _agrees(job, record, _SHAPE + 2 * axis + which, integers(numbers)[axis]):
                return False
    return True


@register_jitable
def _meets_written(job: Any, start: int, end: int) -> bool:
    """Only the first written stretch that ends after `start` can begin before `end`."""
    low, high = 0, job[_WRITTEN_COUNT]
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if integers(job[_ENDS])[middle] > start else (middle + 1, high)
    return low < job[_WRITTEN_COUNT] and integers(job[_STARTS])[low] < end


def _check(tensors: int, address: int) -> None:
    job = integers(address)
    job[_OUTCOME] = _DIFFERS
    addresses, place, outcome = integers(job[_ADDRESSES]), job[_RECORDS], _SAME
    for slot in range(job[_TENSOR_COUNT]):
        record, tensor = integers(place), call_for_address(job[_LIST_ITEM], (tensors, slot))
        if not _has_layout(address, record, tensor):
            return
        start = _ask(address, _GET_ADDRESS, tensor + job[_HANDLE_OFFSET])
        if start != addresses[slot]:
            if not record[_MAY_MOVE] or start == -1 or start == record[_NULL]:
                return
            if _meets_written(job, start, start + record[_SPAN]):
                return
            addresses[slot], outcome = start, _MOVED
        place += 8 * (_SHAPE + 2 * record[_DIM])
    job[_OUTCOME] = outcome


@cache
def _compiled() -> Callable[[list[Tensor], ctypes.Array[ctypes.c_int64]], None]:
    # This kind of call keeps the GIL, so no other thread changes a tensor while it is read.
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)
    name = digest("recheck", _torch.NativeAccess._fields)
    return prototype(compile_function(_check, name).address)


@cache
def _native_access() -> _torch.NativeAccess | None:
    if (access := _torch.native_access()) is None:
        warnings.warn(
            "This build of torch does not let compiled code read its tensors' layouts, so longstride checks "
            "them from Python, which adds about a microsecond for each parameter to a step.",
            stacklevel=2,
        )
    return access
