"""Refuses tensors that no back end can take, and sorts the rest into buckets that can share a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride.backends import memory, rows
from longstride.backends.portable import PortableBucket
from longstride.backends.protocol import STEP, Bucket, Entry
from longstride.backends.selection import BackendSelector
from longstride.rule import codecs, quantisation
from longstride.rule.matrices import MatrixStage
from longstride.rule.passes import KernelSpec
from longstride.step.bind import Binding
from longstride.step.matrices.arrange import matrix_of
from longstride.step.matrices.stacks import Matrix
from longstride.step.settings import Settings
from longstride.step.shards import Sharding, sharding_of

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class EntryTraits(NamedTuple):
    """What decides an entry's bucket. A later plan keeps this while the entry has no gradient.

    Attributes:
        copies_gradient: Whether a kernel can read the gradient only from a copy that is laid out like the weight.
        matrix, round: For a weight that has a stage for matrices, what decides its round, and the index of that round.
    """

    backend: type[Bucket]
    device: torch.device
    dtypes: tuple[tuple[str, torch.dtype], ...]
    sharding: Sharding | None
    size: int
    copies_gradient: bool
    matrix: Matrix | None
    round: int | None = None


def traits_of(
    entry: Entry, weight: Tensor, binding: Binding, stage: MatrixStage | None, selector: BackendSelector
) -> EntryTraits:
    """Raises if the entry cannot be served."""
    tensors, first = entry.named_tensors(binding.local), binding.local[entry.leading]
    dtypes = tuple((name, tensor.dtype) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        shape = first.shape
        if name.endswith(quantisation.SCALES):
            count, length = rows.shape_of(shape, rows.order_of(first))
            shape = torch.Size((count, rows.blocks_in(length)))
        _refuse_unusable(entry.label, name, tensor, shape, first.device)
    overlaps = not binding.overlapping.isdisjoint(entry.slots.values())
    backend = selector.choose(entry.label, tensors, overlaps=overlaps)
    grad = tensors.get("grad", first)
    copies_gradient = backend is not PortableBucket and not (
        memory.is_dense(grad) and memory.same_order(grad, first) and not grad.is_neg()
    )
    if copies_gradient:
        selector.warn_once(
            "reordered",
            f"The gradient of {entry.label} is not laid out in memory as its weight is, so every step "
            "has to copy it first.",
        )
    sharding, matrix = sharding_of(weight), None
    if stage is not None:
        matrix = matrix_of(entry, weight, stage, selector.matrix_kernels(backend, first.device))
    return EntryTraits(backend, first.device, dtypes, sharding, first.numel(), copies_gradient, matrix)


def into_buckets(
    entries: Sequence[Entry], traits: Mapping[int, EntryTraits], settings: Settings, selector: BackendSelector
) -> dict[Bucket, Sharding | None]:
    """The buckets, each with the sharding of its entries. `traits` is keyed by position."""
    alike: dict[tuple[Any, ...], list[Entry]] = {}
    for entry in entries:
        its, program = traits[entry.position], settings.formulas[entry.group].program
        spec = KernelSpec(program, its.dtypes, STEP in entry.slots, entry.quantised, entry.scalars)
        alike.setdefault((spec, its.backend, its.device, its.sharding, its.round), []).append(entry)
    buckets = {}
    for (spec, backend, device, sharding, _), members in alike.items():
        coefficients = settings.formulas[members[0].group].coefficients
        backend = selector.trusted(backend, members[0].label, spec, coefficients, device)
        sizes = [traits[entry.position].size for entry in members]
        buckets[backend(spec, members, sizes, device)] = sharding
    return buckets


def refuse_sparse(label: str, name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise ValueError(
            f"The {name} of {label} is sparse ({tensor.layout}), and longstride takes dense tensors only. "
            "Build the layer with sparse=False, or give this parameter to torch.optim.SparseAdam."
        )


def _refuse_unusable(label: str, name: str, tensor: Tensor, shape: torch.Size, device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(
            f"The {name} of {label} has shape {tuple(tensor.shape)} on {tensor.device}, "
            f"but its weight has shape {tuple(shape)} on {device}."
        )
    holds_integers = name == codecs.REMAINDER or name.endswith((quantisation.CODES, quantisation.SCALES))
    if not holds_integers and tensor.dtype not in _FLOATS:
        raise TypeError(
            f"The {name} of {label} is {tensor.dtype}. Use float32, float64, bfloat16, float16 or complex."
        )
    if memory.is_addressable(tensor):
        if not memory.has_storage(tensor):
            raise ValueError(f"The storage under the {name} of {label} has been freed or shrunk.")
        if name != "grad" and memory.is_expanded(tensor):
            raise ValueError(f"The {name} of {label} is an expanded view, which cannot be written: clone it.")
