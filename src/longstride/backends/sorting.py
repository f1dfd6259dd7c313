"""Sorts entries into batches: those that can share a back end and a kernel."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from longstride.backends import memory, upload
from longstride.backends.batch import Batch, Entry
from longstride.backends.choice import Chooser
from longstride.backends.passes import Variant
from longstride.backends.portable import PortableBatch
from longstride.backends.rule import Coefficients, Rule
from longstride.backends.shards import Sharding


class Sorted(NamedTuple):
    """The batches of a plan.

    Attributes:
        members: For each batch, the positions of its entries among all the entries.
        reordered: The entries whose gradient a kernel can read only from a copy in the weight's order.
    """

    members: dict[Batch, list[int]]
    reordered: list[Entry]


def sort(
    rule: Rule,
    groups: Sequence[Coefficients],
    entries: Sequence[Entry],
    shardings: Sequence[Sharding | None],
    tensors: Sequence[Tensor],
    overlapping: set[int],
    chooser: Chooser,
) -> Sorted:
    """Raises if an entry cannot be served. `tensors` are local and real; `overlapping` holds slots."""
    kinds: dict[tuple[Any, ...], list[int]] = {}
    result = Sorted({}, [])
    for index, (entry, sharding) in enumerate(zip(entries, shardings, strict=True)):
        columns, first = {name: tensors[slot] for name, slot in entry.slots.items()}, tensors[entry.leading]
        for name, tensor in columns.items():
            if tensor.shape != first.shape or tensor.device != first.device:
                raise ValueError(
                    f"The {name} of {entry.label} has shape {tuple(tensor.shape)} on {tensor.device}, "
                    f"but its weight has shape {tuple(first.shape)} on {first.device}."
                )
        overlaps = not overlapping.isdisjoint([entry.counter, *entry.slots.values()])
        backend = chooser.choose(entry.label, columns, overlaps=overlaps)
        if backend != "portable" and "grad" in columns and not _readable(columns["grad"], first):
            result.reordered.append(entry)
            chooser.warn_once(
                "reordered",
                f"The gradient of {entry.label} is not laid out in memory as its weight is, so every step "
                "has to copy it first.",
            )
        dtypes = tuple((name, tensor.dtype) for name, tensor in columns.items())
        kinds.setdefault((backend, first.device, dtypes, entry.counter is not None, sharding), []).append(
            index
        )

    for (backend, device, dtypes, counted, _), members in kinds.items():
        if upload.is_capturing(device):
            raise RuntimeError(
                "Before capturing a CUDA graph, run one step outside it, with the same gradients present."
            )
        chosen = [entries[index] for index in members]
        used = [groups[group] for group in sorted({entry.group for entry in chosen})]
        variant = Variant(rule, dtypes, counted, _known_coefficients(used))
        if backend == "triton" and chooser.requested == "auto":
            from longstride.backends.triton.trial import kernel_fault

            if fault := kernel_fault(variant, tuple(used[0].values()), device):
                backend = chooser.fall_back(backend, chosen[0].label, fault)
        result.members[_batch_class(backend)(variant, chosen, tensors)] = members
    return result


def _batch_class(backend: str) -> type[Batch]:
    if backend == "portable":
        return PortableBatch
    return importlib.import_module(f"longstride.backends.{backend}").FusedBatch


def _readable(grad: Tensor, weight: Tensor) -> bool:
    return memory.is_dense(grad) and memory.same_order(grad, weight) and not grad.is_neg()


def _known_coefficients(groups: Sequence[Coefficients]) -> tuple[tuple[str, type | bool], ...]:
    def known(name: str, value: float | bool) -> type | bool:
        if not isinstance(value, bool):
            return float
        return value if all(group[name] == value for group in groups) else bool

    return tuple((name, known(name, value)) for name, value in groups[0].items())
