"""Makes a parameter's state, and brings state from elsewhere into the form that the kernels need."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from longstride._values import as_number
from longstride.backends import memory
from longstride.backends.protocol import STEP
from longstride.rule import codecs
from longstride.rule.codecs import PRECISION_TENSORS
from longstride.rule.contract import Formula, Rule
from longstride.rule.quantisation import CODES, SCALES
from longstride.step import quantised_state, shards
from longstride.step.pieces import whole_shape
from longstride.step.quantised_state import ORDER

# Neither gloo nor NCCL can send int16. A distributed checkpoint casts by value to the dtype that it is asked for,
# so int16 remainders that are already stored load exactly into int32. They would not into a 16-bit float.
_SAVED_REMAINDER = torch.int32

PER_TENSOR = "per_tensor"
"""In the state of a flat partition, the key of a list that has each tensor's scalars and vector, in a dict."""


class StateForm:
    """The form in which the kernels need one parameter's state. No method changes the state that it is given.

    With `is_partition`, the form leaves out what a flat partition holds under `PER_TENSOR`.

    Attributes:
        storage: The name of the dtype in which the state is kept, unless the rule wants it exact.
        reason: Any reason to warn that this dtype is not `state_dtype`.
        vector: The name of the state of the formula's stage for matrices, if any.
    """

    def __init__(
        self,
        param: Tensor,
        label: str,
        state_dtype: str,
        rule: Rule,
        formula: Formula,
        *,
        is_partition: bool = False,
    ) -> None:
        self.param, self.label, self._rule, self._local = param, label, rule, shards.local(param)
        self.storage, self.reason = quantised_state.storage_of(param, state_dtype)
        self._needed, self.is_counted = formula.state, bool(formula.state or formula.program.find("step"))
        if is_partition:
            self._needed = {name: value for name, value in formula.state.items() if name not in rule.scalars}
            formula = formula._replace(matrices=None)
        self.vector = formula.matrices.vector if formula.matrices else None
        self._plain_shapes: dict[Any, tuple[int, ...]] = dict.fromkeys(rule.scalars, ())
        if formula.matrices:  # This also refuses options that do not fit the shape.
            self._plain_shapes[self.vector] = (
                formula.matrices.layout(whole_shape(param), label).vector_length,
            )

    def ready_for_step(self, current: Mapping[str, Any]) -> dict[str, Any]:
        """The state with which the parameter can take a step.

        The `current` state may predate a change of the device, the dtype or the memory format.
        """
        needed = self._needed | ({self.vector: 0.0} if self.vector else {})
        unset = {name for name in (STEP, *needed) if current.get(name) is None}
        state = {name: value for name, value in current.items() if name not in (*unset, *PRECISION_TENSORS)}
        if self.is_counted:
            # torch's SGD keeps no count: it has stepped if it has a buffer, and starts afresh if that is removed.
            has_stepped = any(name in state or name + CODES in state for name in self._needed or [STEP])
            state[STEP] = self.step_count(state.get(STEP, 1.0) if has_stepped else 0.0)
        # Codes that the options no longer call for are converted too, since all of a weight's codes share one order.
        names = dict.fromkeys([*needed, *names_in_codes(state)])
        values: dict[str, Any] = {}
        for name in names:
            is_there = name in state or name + CODES in state
            values |= self.in_storage(name, state) if is_there else self._initial(name, needed[name])
        replaced = {ORDER, *with_codes_and_scales(names)} - values.keys()
        state = {name: value for name, value in state.items() if name not in replaced} | values
        if extra := codecs.precision_tensor_of(self.param):
            state[extra] = self._precision_tensor(extra, current)
        return state

    def _initial(self, name: str, value: Any) -> dict[str, Any]:
        param, dtype = self.param, self._float_dtype(name)
        if name in self._plain_shapes:
            return {name: self._local.new_full(self._plain_shapes[name], value, dtype=dtype.to_real())}
        if value == "weight":
            return {name: self.like_param(name, param, dtype, copy=True)}
        if self._storage_of(name) == "int8":
            return quantised_state.filled(param, name, value, name in self._rule.squares)
        return {name: torch.full_like(param, value * (1 + 1j) if param.is_complex() else value, dtype=dtype)}

    def in_storage(self, name: str, state: Mapping[str, Any], *, copy: bool = False) -> dict[str, Any]:
        """The entries that hold the value `name` in the dtype `storage`. Entries of `state` that fit are reused."""
        param, in_8_bits, dtype = self.param, self._storage_of(name) == "int8", self._float_dtype(name)
        if (shape := self._plain_shapes.get(name)) is not None:
            if type(value := state[name]) is not Tensor or value.shape != shape:
                found = f"has shape {tuple(value.shape)}" if type(value) is Tensor else "is no plain tensor"
                raise ValueError(
                    f"The state {name!r} of {self.label} {found}, but its group calls for {shape}."
                )
            return {name: value.to(self._local.device, dtype.to_real(), copy=copy).contiguous()}
        # A state can hold both a float and an 8-bit copy: distributed checkpointing adds what it loads to the live
        # entries, and a wrapper may assign a float. The copy that differs from `storage` was written last, so use it.
        has_codes = name + CODES in state and (name not in state or not in_8_bits)
        if has_codes and in_8_bits and state.get(ORDER) == (order := quantised_state.order_number(param)):
            codes, scales, _ = quantised_state.checked(param, self.label, name, state)
            scales = shards.distributed_like(scales, param, f"The state {name + SCALES!r} of {self.label}")
            if copy or shards.local(scales).device != self._local.device or not scales.is_contiguous():
                loaded, scales = scales, quantised_state.empty_scales(param)
                shards.local(scales).copy_(shards.local(loaded))
            codes = self.like_param(name, codes, codes.dtype, copy=copy)
            return {name + CODES: codes, name + SCALES: scales, ORDER: order}
        value = quantised_state.decoded(param, self.label, name, state) if has_codes else state[name]
        if in_8_bits:
            value = self.like_param(name, value, torch.float32)
            return quantised_state.encoded(param, name, value, name in self._rule.squares)
        return {name: self.like_param(name, value, dtype, copy=copy and not has_codes)}

    def step_count(self, count: Any) -> Tensor:
        """A step count as torch stores it, on the parameter's device."""
        device = self._local.device
        if not isinstance(count, Tensor):
            if (number := as_number(count)) is None or not number >= 0:
                raise ValueError(f"The step count of {self.label} is {count!r}, which is not a count.")
            return torch.full((), number, dtype=torch.float32, device=device)
        if count.numel() != 1:
            raise ValueError(
                f"The step count of {self.label} has shape {tuple(count.shape)}, not one element."
            )
        fits = type(count) is Tensor and (count.ndim, count.dtype, count.device) == (0, torch.float32, device)
        return count if fits else shards.local(count).detach().reshape(()).to(device, torch.float32)

    def like_param(self, name: str, value: Any, dtype: torch.dtype, *, copy: bool = False) -> Tensor:
        """`value` with the given dtype and with the parameter's device, memory format and sharding."""
        what, shape = f"The state {name!r} of {self.label}", tuple(self.param.shape)
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(f"{what} is not a dense tensor.")
        if value.shape != shape:
            raise ValueError(f"{what} has shape {tuple(value.shape)}, but the parameter has shape {shape}.")
        if name == codecs.REMAINDER and value.dtype not in (dtype, _SAVED_REMAINDER):
            raise TypeError(f"{what} has been cast to {value.dtype}, which lost its bits.")
        value = shards.distributed_like(value, self.param, what)
        ours, theirs = self._local, shards.local(value)
        if not copy and theirs.dtype == dtype and theirs.device == ours.device:
            if not memory.is_addressable(ours) or not memory.is_dense(ours):
                return value
            if memory.is_addressable(theirs) and memory.same_order(theirs, ours):
                return value
        result = torch.empty_like(self.param, dtype=dtype)
        shards.local(result).copy_(theirs.detach())
        return result

    def _precision_tensor(self, name: str, current: Mapping[str, Any]) -> Tensor:
        """For a 16-bit weight, its remainder or its master copy."""
        param, dtype = self.param, PRECISION_TENSORS[name]
        # A user who prunes or grows a parameter resizes only the state that torch's optimizers have.
        kept = {key for key in PRECISION_TENSORS if getattr(current.get(key), "shape", None) == param.shape}
        if param.dtype == torch.bfloat16 and kept - {name}:  # The state is from a device with the other form.
            (other,) = kept - {name}
            source = shards.local(self.like_param(other, current[other], PRECISION_TENSORS[other]))
            converted = torch.empty_like(param, dtype=dtype)
            shards.local(converted).copy_(codecs.exchanged(self._local, other, source))
            return converted
        if name in kept:
            return self.like_param(name, current[name], dtype)
        # A master weight of zero does not round to the visible weight, so the first step replaces it. A copy made
        # now would go stale if the weights were loaded or broadcast before that step.
        return torch.zeros_like(param, dtype=dtype)

    def _storage_of(self, name: str) -> str:
        return "float32" if name in self._rule.exact or name in self._plain_shapes else self.storage

    def _float_dtype(self, name: str) -> torch.dtype:
        return (
            torch.bfloat16 if self._storage_of(name) == "bfloat16" else codecs.compute_dtype(self.param.dtype)
        )


def for_saving(state: dict[str, Any]) -> dict[str, Any]:
    """A parameter's state in dtypes that can be sent between ranks. `state` is not changed."""
    if getattr(state.get(codecs.REMAINDER), "dtype", None) != torch.int16:
        return state
    return state | {codecs.REMAINDER: state[codecs.REMAINDER].to(_SAVED_REMAINDER)}


def names_in_codes(state: Mapping[Any, Any]) -> list[str]:
    """The names of the values that a state holds in 8 bits."""
    return [key.removesuffix(CODES) for key in state if ORDER in state and str(key).endswith(CODES)]


def with_codes_and_scales(names: Collection[str]) -> set[str]:
    """All the keys under which a state may hold these values."""
    return {name + ending for name in names for ending in ("", CODES, SCALES)}
