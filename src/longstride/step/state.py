"""Makes a parameter's state, and brings state from elsewhere into the form that the kernels need."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from longstride._values import as_number
from longstride.backends import memory
from longstride.backends.protocol import STEP
from longstride.rule import codecs
from longstride.rule.codecs import EXTRA_COLUMNS
from longstride.step import shards


def prepared(
    param: Tensor, label: str, current: Mapping[str, Any], needed: Mapping[str, float]
) -> dict[str, Any]:
    """The state with which `param` can take a step. Neither `current` nor any tensor in it is changed.

    Args:
        param: The parameter.
        label: What to call it in a message.
        current: The state that it has, which may predate a change of its device, dtype or memory format.
        needed: The names and initial values of the rule's state.
    """
    extra = codecs.for_weight(param).extra
    outdated = EXTRA_COLUMNS.keys() - extra.keys()
    # Whoever prunes or grows a parameter resizes the state that they know of, which these are not.
    current = {
        name: value
        for name, value in current.items()
        if name not in EXTRA_COLUMNS or getattr(value, "shape", None) == param.shape
    }
    unset = {name for name in (STEP, *needed) if current.get(name) is None}
    state = {name: value for name, value in current.items() if name not in outdated and name not in unset}
    for name, dtype in EXTRA_COLUMNS.items():
        if name in outdated and name in current and param.dtype == torch.bfloat16:
            # The state comes from a device that keeps the other of the two.
            theirs = conformed(param, label, name, current[name], dtype)
            for wanted in extra:
                state[wanted] = torch.empty_like(param, dtype=extra[wanted])
                shards.local(state[wanted]).copy_(
                    codecs.exchanged(shards.local(param), name, shards.local(theirs))
                )
    if needed:
        # torch's SGD keeps no count: it has stepped if it has a buffer, and starts afresh if that is removed.
        has_stepped = any(name in state for name in needed)
        state[STEP] = counter(param, label, state.get(STEP, 1.0) if has_stepped else 0.0)
    dtypes = dict.fromkeys(needed, codecs.compute_dtype(param.dtype)) | extra
    for name, dtype in dtypes.items():
        if name in state:
            state[name] = conformed(param, label, name, state[name], dtype)
        else:
            # A master weight of zero does not round to the visible weight, so the first step replaces it. A
            # copy made now would go stale if the weights were loaded or broadcast before that step.
            initial = needed.get(name, 0)
            state[name] = torch.full_like(
                param, initial * (1 + 1j) if dtype.is_complex else initial, dtype=dtype
            )
    return state


def counter(param: Tensor, label: str, count: Any) -> Tensor:
    """A step count as torch stores it, on the device of `param`."""
    device = shards.local(param).device
    if not isinstance(count, Tensor):
        if (number := as_number(count)) is None or not number >= 0:
            raise ValueError(f"The step count of {label} is {count!r}, which is not a count.")
        return torch.full((), number, dtype=torch.float32, device=device)
    if count.numel() != 1:
        raise ValueError(f"The step count of {label} has shape {tuple(count.shape)}, not one element.")
    fits = type(count) is Tensor and (count.ndim, count.dtype, count.device) == (0, torch.float32, device)
    return count if fits else shards.local(count).detach().reshape(()).to(device, torch.float32)


def second_moment(param: Tensor, label: str, kept: Any, length: int | None) -> Tensor:
    """NorMuon's state, whole and on the device of `param`. `kept` is what there is, and `length` what it must be."""
    like: dict[str, Any] = {"dtype": codecs.compute_dtype(param.dtype), "device": shards.local(param).device}
    if kept is None:
        return torch.zeros(length or 0, **like)
    if type(kept) is not Tensor or kept.ndim != 1 or length not in (None, len(kept)):
        raise ValueError(
            f"The second moment of {label} has shape {tuple(getattr(kept, 'shape', ()))}, but its group's "
            f"options call for a plain vector{'' if length is None else f' of {length}'}."
        )
    return kept.to(**like).contiguous()


def conformed(
    param: Any, label: str, name: str, value: Any, dtype: torch.dtype, *, copy: bool = False
) -> Tensor:
    """`value` with the given dtype and with the device, memory format and sharding of `param`."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise TypeError(f"The state {name!r} of {label} is not a dense tensor.")
    if value.shape != param.shape:
        raise ValueError(
            f"The state {name!r} of {label} has shape {tuple(value.shape)}, "
            f"but the parameter has shape {tuple(param.shape)}."
        )
    if name == codecs.REMAINDER and value.dtype != dtype:
        raise TypeError(f"The state {name!r} of {label} has been cast to {value.dtype}, which lost its bits.")
    value = shards.distributed_like(value, param, f"The state {name!r} of {label}")
    ours, theirs = shards.local(param), shards.local(value)
    if not copy and theirs.dtype == dtype and theirs.device == ours.device:
        if not memory.is_addressable(ours) or not memory.is_dense(ours):
            return value
        if memory.is_addressable(theirs) and memory.same_order(theirs, ours):
            return value
    result = torch.empty_like(param, dtype=dtype)
    shards.local(result).copy_(theirs.detach())
    return result
