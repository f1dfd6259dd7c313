"""Decides which back end serves a tensor, and says why when a fused back end cannot.

All ranks of a job must decide alike. Back ends round differently, so a mix would let replicas drift apart.
"""

import hashlib
import importlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longstride._messages import unknown
from longstride.backends import memory
from longstride.backends.portable import PortableBucket
from longstride.backends.protocol import Bucket, MatrixKernels
from longstride.rule.passes import KernelSpec
from longstride.rule.quantisation import SCALES

BACKENDS = ("auto", "portable", "numba", "triton")

_FUSED = {"cpu": "numba", "cuda": "triton"}


class BackendSelector:
    """Holds a `backend=` argument, and the warnings already given under it."""

    def __init__(self, backend: str) -> None:
        if backend not in BACKENDS:
            raise ValueError(unknown("backend", backend, BACKENDS))
        self.requested = backend
        self._warned: set[str] = set()
        self._decisions: dict[str, str | None] = {}

    def announce(self, weights: Iterable[Tensor]) -> None:
        """Tell the other ranks what this machine cannot do, in time for them to fall back as well."""
        if self._must_agree():
            for device, dtype in {(weight.device, weight.dtype) for weight in weights}:
                name = _FUSED.get(device.type)
                if name and (obstacle := _machine_obstacle(name, device, [dtype])):
                    _propose(_subject(name, [dtype]), obstacle)

    def choose(self, label: str, columns: Mapping[str, Tensor], *, overlaps: bool) -> type[Bucket]:
        """The back end for one weight, its gradient and its state. Raises if a named back end cannot serve them."""
        device = next(iter(columns.values())).device
        name = _FUSED.get(device.type) if self.requested == "auto" else self.requested
        if name is None or name == "portable":
            return PortableBucket
        dtypes = [tensor.dtype for tensor in columns.values()]
        obstacle = self._agreed(_subject(name, dtypes), _machine_obstacle(name, device, dtypes))
        obstacle = obstacle or _layout_obstacle(columns)
        if obstacle is None and overlaps:
            obstacle = "it shares memory with another tensor of the step"
        return _fused(name) if obstacle is None else self._fall_back(name, label, obstacle)

    def trusted(
        self, chosen: type[Bucket], label: str, spec: KernelSpec, numbers: Sequence[float], on: torch.device
    ) -> type[Bucket]:
        """The chosen back end, or the portable back end if `auto` chose kernels that fail their self-check."""
        if self.requested != "auto" or chosen is PortableBucket:
            return chosen
        subject = f"{chosen.backend} {hashlib.sha256(repr(spec).encode()).hexdigest()}"
        fault = self._agreed(subject, chosen.fault(spec, numbers, on))
        return chosen if fault is None else self._fall_back(chosen.backend, label, fault)

    def matrix_kernels(self, chosen: type[Bucket], on: torch.device) -> MatrixKernels | None:
        """The chosen back end's matrix kernels. None if it has none, or if `auto` finds a fault in them."""
        if self.requested != "auto" or chosen.matrix_kernels is None:
            return chosen.matrix_kernels
        if (fault := self._agreed(f"{chosen.backend} matrices", chosen.matrix_fault(on))) is not None:
            self.warn_once(f"product: {fault}", f"Using torch's slower matrix products: {fault}.")
            return None
        return chosen.matrix_kernels

    def warn_once(self, reason: str, message: str) -> None:
        if reason not in self._warned:
            warnings.warn(message, stacklevel=2)
            self._warned.add(reason)

    def _must_agree(self) -> bool:
        has_other_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if self.requested != "auto" or not has_other_ranks:
            return False
        # Other kinds of process group may have no real store.
        return any(name in dist.get_backend_config() for name in ("gloo", "nccl"))

    def _agreed(self, subject: str, obstacle: str | None) -> str | None:
        """Return this rank's `obstacle`, or another rank's. Raise if other ranks already use the fused kernels."""
        if not self._must_agree():
            return obstacle
        if subject not in self._decisions:
            self._decisions[subject] = _propose(subject, obstacle)
        if obstacle is not None and self._decisions[subject] is None:
            raise RuntimeError(
                f"Rank {dist.get_rank()} cannot use the fused kernels that another rank already uses: {obstacle}. The "
                "ranks would round differently, and their weights would drift apart. Repair this rank, or give every "
                "rank backend='portable'."
            )
        return obstacle or self._decisions[subject]

    def _fall_back(self, fused: str, label: str, obstacle: str) -> type[Bucket]:
        if self.requested != "auto":
            raise ValueError(
                f"backend={fused!r} cannot serve {label}: {obstacle}. backend='auto' would use 'portable'."
            )
        self.warn_once(obstacle, f"Using the slower 'portable' back end for {label}: {obstacle}.")
        return PortableBucket


def _propose(subject: str, obstacle: str | None) -> str | None:
    """Offer this rank's decision, and return the job's: the reason not to use the fused kernels, or None.

    A collective would hang unless every rank stepped the same kind of optimizer. So the ranks share their decisions
    through the job's store, where no rank waits. The first rank to decide on a subject decides for all.
    """
    assert dist.group.WORLD is not None
    own = "fused" if obstacle is None else f"on rank {dist.get_rank()}, {obstacle}"
    decided = dist.group.WORLD.get_group_store().compare_set(f"longstride/{subject}", "", own).decode()
    return None if decided == "fused" else decided


@cache
def compiled_check() -> Any:
    """The class that checks a step's tensors in compiled code, for any device; or None, after a warning."""
    try:
        from longstride.backends.numba.check import CompiledCheck
    except ImportError as error:
        obstacle: str | None = f"numba cannot be imported ({error})"
    else:
        if (obstacle := CompiledCheck.obstacle()) is None:
            return CompiledCheck
    warnings.warn(
        f"longstride checks a step's tensors from Python, which takes microseconds for each: {obstacle}.",
        stacklevel=2,
    )
    return None


def _fused(name: str) -> type[Bucket]:
    """NumbaBucket or TritonBucket. Neither compiler is imported before it is needed."""
    return getattr(importlib.import_module(f"longstride.backends.{name}"), f"{name.title()}Bucket")


def _machine_obstacle(name: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    try:
        return _fused(name).obstacle(device, dtypes)
    except ImportError as error:
        return f"{name} cannot be imported ({error})"


def _subject(name: str, dtypes: Sequence[torch.dtype]) -> str:
    """Of all dtypes, only float16 needs instructions that a processor may lack."""
    return f"{name} float16" if torch.float16 in dtypes else name


def _layout_obstacle(columns: Mapping[str, Tensor]) -> str | None:
    first = next(iter(columns.values()))
    for name, tensor in columns.items():
        if not memory.is_addressable(tensor):
            return f"its {name} is a tensor subclass ({type(tensor).__name__})"
        # A gradient is only read, so a copy in the right order will do.
        if name != "grad":
            if not memory.is_dense(tensor) or tensor.is_neg():
                return f"its {name} is a strided or negated view"
            if not (tensor.is_contiguous() if name.endswith(SCALES) else memory.same_order(tensor, first)):
                return f"its {name} has another memory format than its weight"
    return None
