"""Decides which back end serves a tensor, and says why when it cannot be a fused one."""

import importlib
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from longstride._messages import unknown
from longstride.backends import memory, precision

BACKENDS = ("auto", "portable", "numba", "triton")

_FUSED = {"cpu": "numba", "cuda": "triton"}
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Chooser:
    """Holds a `backend=` argument, and the warnings already given under it."""

    def __init__(self, backend: str) -> None:
        if backend not in BACKENDS:
            raise ValueError(unknown("backend", backend, BACKENDS))
        self.requested = backend
        self._warned: set[str] = set()

    def choose(self, label: str, columns: Mapping[str, Tensor], *, overlaps: bool) -> str:
        """The back end for one weight and its companions.

        Raises:
            TypeError, ValueError: If no back end can serve them, or the one that was named cannot.
        """
        for name, tensor in columns.items():
            _refuse_unusable(label, name, tensor)
        device = next(iter(columns.values())).device
        fused = _FUSED.get(device.type) if self.requested == "auto" else self.requested
        if fused is None or fused == "portable":
            return "portable"
        obstacle = _backend_obstacle(fused, device, columns) or _layout_obstacle(columns)
        if obstacle is None and overlaps:
            obstacle = "it shares memory with another tensor of the step"
        return fused if obstacle is None else self.fall_back(fused, label, obstacle)

    def fall_back(self, fused: str, label: str, obstacle: str) -> str:
        """Give up on a fused back end, which only `auto` may do."""
        if self.requested != "auto":
            raise ValueError(
                f"backend={fused!r} cannot serve {label}: {obstacle}. backend='auto' would use 'portable'."
            )
        self.warn_once(obstacle, f"Using the slower 'portable' back end for {label}: {obstacle}.")
        return "portable"

    def warn_once(self, reason: str, message: str) -> None:
        if reason not in self._warned:
            warnings.warn(message, stacklevel=2)
            self._warned.add(reason)


def refuse_sparse(label: str, name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise ValueError(
            f"The {name} of {label} is sparse ({tensor.layout}), and longstride takes dense tensors only. "
            "Build the layer with sparse=False, or give this parameter to torch.optim.SparseAdam."
        )


def _refuse_unusable(label: str, name: str, tensor: Tensor) -> None:
    refuse_sparse(label, name, tensor)
    if name != precision.REMAINDER and tensor.dtype not in _FLOATS:
        raise TypeError(
            f"The {name} of {label} is {tensor.dtype}. Use float32, float64, bfloat16, float16 or complex."
        )
    if memory.is_addressable(tensor):
        if not memory.has_storage(tensor):
            raise ValueError(f"The storage under the {name} of {label} has been freed or shrunk.")
        if name != "grad" and memory.is_expanded(tensor):
            raise ValueError(f"The {name} of {label} is an expanded view, which cannot be written: clone it.")


def _backend_obstacle(backend: str, device: torch.device, columns: Mapping[str, Tensor]) -> str | None:
    try:
        module = importlib.import_module(f"longstride.backends.{backend}")
    except ImportError as error:
        return f"{backend} cannot be imported ({error})"
    return module.obstacle(device, [tensor.dtype for tensor in columns.values()])


def _layout_obstacle(columns: Mapping[str, Tensor]) -> str | None:
    first = next(iter(columns.values()))
    for name, tensor in columns.items():
        if not memory.is_addressable(tensor):
            return f"its {name} is a tensor subclass ({type(tensor).__name__})"
        # A gradient is only read, so a copy in the right order will do.
        if name != "grad":
            if not memory.is_dense(tensor) or tensor.is_neg():
                return f"its {name} is a strided or negated view"
            if not memory.same_order(tensor, first):
                return f"its {name} has another memory format than its weight"
    return None
