"""Checks at every step that the tensors have the layouts which the plan expects, and finds their addresses."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride import _torch
from longstride.backends import memory, selection
from longstride.backends.protocol import NO_GRAD, Entry
from longstride.step import shards


class Expected(NamedTuple):
    """What a plan knows of one tensor.

    Attributes:
        layout: Everything about this rank's part of the tensor, apart from its address and its values.
        dims: The number of dimensions of that part.
        span: The length of that part in bytes. It is 0 if kernels cannot address the tensor.
        null: The address that the tensor has if its storage has been freed.
        shard_spec: For a DTensor, how it is spread over the ranks.
        is_converted: Whether that part must be viewed as real numbers, or redistributed.
    """

    layout: Any = None
    dims: int = 0
    span: int = 0
    null: int = NO_GRAD - 1
    shard_spec: Any = None
    is_converted: bool = False


class Binding:
    """Follows a plan's tensors from step to step. An entry without a gradient is neither checked nor touched.

    Args:
        entries: Which tensors belong together. A slot that is in no entry must hold None.
        tensors: The step's flat list. A slot is an index into it.
        earlier: The last binding, which knows the entries that have no gradient now.

    Attributes:
        local: This rank's part of each tensor, as real numbers, until the plan lets go of them.
        needs_tensors: Whether anything reads `local`. If nothing does, it may hold dicts in place of tensors.
        overlapping: The slots that shared memory with another slot when this binding was built.
    """

    def __init__(self, entries: Sequence[Entry], tensors: list[Any], earlier: "Binding | None") -> None:
        self._entries, self._compiled = entries, None
        self.local = self._converted(tensors)
        shard_parts, specs = _torch.local_shards(tensors), _torch.shard_specs(tensors)
        self._by_name: dict[tuple[int, str], Expected] = {}
        self._expected = [Expected()] * len(tensors)
        owners, self._names = list(range(len(tensors))), ["grad"] * len(tensors)
        for entry in entries:
            for name, slot in entry.slots.items():
                owners[slot], self._names[slot] = entry.slots.get("grad", slot), name
                if earlier is not None and entry.lacks_grad(tensors):
                    expected = earlier._by_name[entry.position, name]
                else:
                    part = self.local[slot]
                    expected = _expectation(part, specs[slot], part is not shard_parts[slot])
                self._expected[slot] = self._by_name[entry.position, name] = expected
        self._owners, self._specs = owners, [each.shard_spec for each in self._expected]
        self._has_shards = any(spec is not None for spec in self._specs)
        self._converts = any(each.is_converted for each in self._expected)
        self.footprint = Footprint(self._expected, owners, [name != "grad" for name in self._names])
        self.needs_tensors = self._has_shards or self._converts
        self.footprint.take(self._addresses(self.local))
        self.overlapping = self.footprint.find_overlapping()

    def compile(self) -> None:
        """From here on, check in compiled code if every tensor is plain memory."""
        is_plain = all(each.layout is None or each.layout[-1] is not None for each in self._expected)
        if is_plain and (check := selection.compiled_check()) is not None:
            self._compiled = check(self.footprint, [each.dims for each in self._expected], self._names)
            self._compiled.matches(self.local, record=True)

    def follow(self, tensors: list[Any]) -> bool:
        """Take a new step's tensors. False if anything but their addresses calls for another plan.

        A slot may hold a dict, which has the tensor under the slot's name.
        """
        if len(tensors) != len(self._expected):
            return False
        if self.needs_tensors:
            tensors = self._looked_up(tensors)
        if self._has_shards and not self._same_shards(tensors):
            return False
        if self._converts:
            tensors = self._converted(tensors)
        elif self._has_shards:
            tensors = _torch.local_shards(tensors)
        is_confirmed = self._compiled is not None and self._compiled.matches(tensors)
        if not is_confirmed and not self._matches_in_python(self._looked_up(tensors)):
            return False
        footprint = self.footprint
        if footprint.may_overlap or self.overlapping:
            expected = {slot for slot in self.overlapping if footprint.addresses[slot] != NO_GRAD}
            if footprint.find_overlapping() != expected:
                footprint.may_overlap = True
                return False
        self.local = tensors
        return True

    def _matches_in_python(self, local: list[Any]) -> bool:
        """The slow check. If the tensors pass here, the compiled check records them for the next step."""
        pairs = compress(zip(local, self._expected, strict=True), self._present(local))
        if any(_layout(tensor) != expected.layout for tensor, expected in pairs):
            return False
        addresses = self._addresses(local)
        if np.count_nonzero(addresses == self.footprint.null):
            return False
        self.footprint.take(addresses)
        return self._compiled is None or self._compiled.matches(local, record=True)

    def _looked_up(self, items: Sequence[Any]) -> list[Any]:
        pairs = zip(items, self._names, strict=True)
        return [item.get(name) if isinstance(item, dict) else item for item, name in pairs]

    def _present(self, tensors: Sequence[Any]) -> list[bool]:
        return [tensors[owner] is not None for owner in self._owners]

    def _addresses(self, local: Sequence[Any]) -> np.ndarray:
        triples = zip(local, self._expected, self._present(local), strict=True)
        addresses = [
            (t.data_ptr() if each.span else 0) if present else NO_GRAD for t, each, present in triples
        ]
        return np.array(addresses, dtype=np.int64)

    def _same_shards(self, tensors: Sequence[Any]) -> bool:
        if (specs := _torch.shard_specs(tensors)) == self._specs:
            return True
        present = self._present(tensors)
        return list(compress(specs, present)) == list(compress(self._specs, present))

    def _converted(self, tensors: Sequence[Any]) -> list[Any]:
        local = list(tensors)
        for entry in self._entries:
            for name, tensor in () if entry.lacks_grad(tensors) else entry.named_tensors(tensors).items():
                part = shards.placed_like(tensor, tensors[entry.leading], entry.label, name)
                is_complex = isinstance(part, Tensor) and part.is_complex() and part.layout == torch.strided
                local[entry.slots[name]] = torch.view_as_real(part.resolve_conj()) if is_complex else part
        return local


def _layout(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return type(tensor)
    strides = (tensor.stride(), tensor.is_neg()) if memory.is_addressable(tensor) else None
    return type(tensor), tensor.dtype, tensor.device, tensor.layout, tensor.shape, strides


def _expectation(local: Tensor, shard_spec: Any, is_converted: bool) -> Expected:
    span = memory.span(local) if memory.is_addressable(local) else 0
    null = int(local.storage_offset()) * local.itemsize if span else Expected().null
    return Expected(_layout(local), local.ndim, span, null, shard_spec, is_converted)


class Footprint:
    """The ranges of memory that a step's tensors take up. The compiled check has the addresses of these arrays.

    Attributes:
        owners: For each slot, the slot of its entry's gradient.
        addresses: For each slot. It is `NO_GRAD` without a gradient, and 0 if kernels cannot address the tensor.
        known: Where each slot was when `find_overlapping` last saw it.
        starts, ends: The ranges that a step writes to, in order, as `find_overlapping` last saw them.
        moved: Whether `addresses` has changed since the plan last read it.
        may_overlap: Whether the change calls for `find_overlapping`.
    """

    def __init__(self, expected: Sequence[Expected], owners: list[int], is_written: list[bool]) -> None:
        self.owners, self.is_written = np.array(owners, dtype=np.int64), np.array(is_written, dtype=bool)
        self.spans = np.array([each.span for each in expected], dtype=np.int64)
        self.null = np.array([each.null for each in expected], dtype=np.int64)
        self._written = np.flatnonzero(self.is_written & (self.spans > 0))
        self.addresses, self.known = np.full((2, len(expected)), NO_GRAD, dtype=np.int64)
        self.starts, self.ends = np.zeros((2, len(self._written)), dtype=np.int64)
        self.moved = self.may_overlap = True

    def take(self, addresses: np.ndarray) -> None:
        if addresses.tobytes() != self.addresses.tobytes():
            self.addresses[:] = addresses
            self.moved = self.may_overlap = True

    def find_overlapping(self) -> set[int]:
        """The slots that share memory with another slot, where at least one of the two is written."""
        self.may_overlap = False
        # A weight without a gradient counts as unmoved, so that its next gradient needs no new search.
        np.copyto(self.known, self.addresses, where=self.addresses != NO_GRAD)
        if not self._search():
            return set()
        self.known[:] = self.addresses
        return self._search()

    def _search(self) -> set[int]:
        order = self._written[np.argsort(self.known[self._written])]
        starts, ends = self.starts, self.ends
        starts[:] = self.known[order]
        ends[:] = starts + self.spans[order] * (starts != NO_GRAD)
        # reach[n] is the highest end among the first n ranges.
        reach = np.maximum.accumulate(np.append(NO_GRAD, ends))
        found = {*order[starts < reach[:-1]].tolist(), *order[:-1][starts[1:] < ends[:-1]].tolist()}
        read = np.flatnonzero(~self.is_written & (self.spans > 0) & (self.addresses != NO_GRAD))
        firsts, lasts = self.addresses[read], self.addresses[read] + self.spans[read]
        for hit in np.flatnonzero(reach[starts.searchsorted(lasts)] > firsts):
            found |= {int(read[hit]), *order[(starts < lasts[hit]) & (ends > firsts[hit])].tolist()}
        return found
