"""A step's batches: checks at every step that they still fit the tensors, and runs them."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from longstride import _torch
from longstride.backends import memory, shards, sorting, upload
from longstride.backends.batch import Batch, Entry, Inputs
from longstride.backends.choice import Chooser, refuse_sparse
from longstride.backends.control import DeviceControl
from longstride.backends.portable import PortableBatch
from longstride.backends.rule import Coefficients, Rule, scalar_dtype
from longstride.backends.shards import Sharding

if TYPE_CHECKING:
    from longstride.backends.numba.recheck import Recheck


class Plan:
    """How to run `rule` over a flat list of tensors, and over later lists with the same layouts.

    Building a plan changes no tensor, and raises if one cannot be served. Between `release` and `bind` it
    holds none of them.

    Args:
        rule: The arithmetic.
        groups: Each group's coefficients. Only the switches are kept; the numbers come with each step.
        entries: Which tensors belong together.
        tensors: The flat list.
        chooser: The choice of back end.
    """

    def __init__(
        self,
        rule: Rule,
        groups: Sequence[Coefficients],
        entries: Sequence[Entry],
        tensors: Sequence[Tensor],
        chooser: Chooser,
    ) -> None:
        self._entries = entries
        written = [True] * len(tensors)
        for entry in entries:
            for name, slot in entry.slots.items():
                refuse_sparse(entry.label, name, tensors[slot])
                written[slot] = name != "grad"
        self._placements = self._placements_of(tensors) if any(map(shards.is_dtensor, tensors)) else None
        self._wrapped = self._placements is not None or any(tensor.is_complex() for tensor in tensors)
        plain = self._unwrapped(tensors)
        # Where unwrapping does no more than take the shards, equal specs allow a quicker way to them.
        is_direct = self._placements is not None and all(map(is_, _torch.local_shards(tensors), plain))
        self._specs = _torch.shard_specs(tensors) if is_direct else None
        self._footprint = memory.Footprint(plain, written)
        self._layouts = memory.Layouts(plain)
        self._shardings = [shards.sharding_of(tensors[entry.leading]) for entry in entries]
        self._meshes = shards.mesh_sums(self._shardings)
        self._members, self._reordered = sorting.sort(
            rule, groups, entries, self._shardings, plain, self._footprint.overlapping, chooser
        )
        self.batches = list(self._members)
        self._order: Tensor | None = None
        self._rows = {batch: self._rows_in_mesh(batch) for batch in self.batches if self._sharding(batch)}
        self._uploads = {batch.device: upload.Upload(batch.device) for batch in self.batches}
        self._recheck = self._new_recheck(plain)
        self._bind(plain)

    @property
    def devices(self) -> list[torch.device]:
        return list(self._uploads)

    def buffers(self) -> list[Tensor]:
        """The device memory that a step of this plan uses, and that is kept for the next."""
        owners: list[Batch | upload.Upload] = [*self.batches, *self._uploads.values()]
        return [*self._rows.values(), *(tensor for owner in owners for tensor in owner.buffers())]

    def bind(self, tensors: Sequence[Tensor]) -> bool:
        """Take the tensors of a new step. False if they need another plan."""
        if self._specs is not None and _torch.shard_specs(tensors) == self._specs:
            plain: Sequence[Tensor] = _torch.local_shards(tensors)
        elif self._placements is not None and self._placements_of(tensors) != self._placements:
            return False
        else:
            plain = self._unwrapped(tensors)
        if self._recheck is None or not self._recheck.follow(plain):
            if not (self._layouts.match(plain) and self._footprint.follow(plain)):
                return False
            self._recheck = self._new_recheck(plain)
        self._bind(plain)
        return True

    def release(self) -> None:
        self._alive: Sequence[Tensor] = ()
        for batch in self.batches:
            batch.release()

    def control_place(self, chooser: Chooser) -> tuple[torch.device, type[DeviceControl] | None]:
        """Where a step's control vector is made, and by what. None means by the host."""
        for batch in self.batches:
            if batch.backend == "triton":
                from longstride.backends.triton.trial import control_class

                return batch.device, control_class(batch.device, chooser)
        others = [device for device in self.devices if device.type != "cpu"]
        return (others[0], DeviceControl) if others else (torch.device("cpu"), None)

    def send(self, coefficients: np.ndarray) -> dict[torch.device, Tensor]:
        """The table of coefficients, on each of the plan's devices."""
        return {device: sender.send(coefficients) for device, sender in self._uploads.items()}

    def rewrite(self, coefficients: np.ndarray) -> None:
        """Change the coefficients of the steps that have been captured in graphs."""
        for sender in self._uploads.values():
            sender.rewrite(coefficients)

    def grad_squares(self, coefficients: dict[torch.device, Tensor], device: torch.device) -> Tensor:
        """A vector on `device` whose total is the squared norm of all the gradients, over all ranks."""
        parts, totals = [], {mesh: adder.zeros(1) for mesh, adder in self._meshes.items()}
        for batch in self.batches:
            squares = batch.grad_squares(coefficients[batch.device], per_entry=False)
            if (sharding := self._sharding(batch)) is None:
                parts.append(squares)
            elif self._meshes[sharding.mesh].counts(sharding):
                totals[sharding.mesh] += squares.sum().to(totals[sharding.mesh])
        parts += [self._meshes[mesh].all_reduce(total) for mesh, total in totals.items()]
        parts = [part.to(device, scalar_dtype(device)) for part in parts]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts else torch.zeros(1, dtype=scalar_dtype(device), device=device)

    def grad_squares_per_entry(self, coefficients: dict[torch.device, Tensor]) -> Tensor:
        """Each entry's squared gradient norm, over all ranks, on the first entry's device."""
        sums = {
            batch: batch.grad_squares(coefficients[batch.device], per_entry=True) for batch in self.batches
        }
        self._complete(sums)
        first, *others = sums.values()
        if not others:
            return first
        joined = torch.cat([first, *(part.to(first) for part in others)])
        if self._order is None:
            order = np.argsort(np.concatenate(list(self._members.values())))
            self._order = upload.to_device(order, first.device)
        return joined[self._order]

    def run(
        self,
        coefficients: dict[torch.device, Tensor],
        control: Tensor,
        *,
        may_skip: bool,
        defer: bool = False,
    ) -> list[Callable[[], None]]:
        """Take one step. With `defer`, the work that `torch.compile` can trace is returned instead of done."""
        inputs = {
            device: Inputs(table, control.to(device, table.dtype), may_skip)
            for device, table in coefficients.items()
        }
        sharded = [batch for batch in self._rows if batch.variant.rule.measure is not None]
        deferred: list[Callable[[], None]] = []
        for batch in self.batches:
            if batch in sharded:
                batch.measure(inputs[batch.device])
            elif defer and isinstance(batch, PortableBatch):
                # A copy, because the batch itself lets go of its tensors before this is called.
                deferred.append(partial(copy(batch).step, inputs[batch.device]))
            else:
                batch.step(inputs[batch.device])
        if sharded:
            self._complete({batch: batch.sums for batch in sharded})
            for batch in sharded:
                batch.update(inputs[batch.device])
        return deferred

    def any_gradient(self) -> bool:
        """Whether any gradient on any rank is not zero. Waits for the devices."""
        found = any(bool(self._alive[entry.slots["grad"]].any()) for entry in self._entries)
        for adder in self._meshes.values():
            found = bool(adder.all_reduce(adder.zeros(1) + found))
        return found

    def _complete(self, sums: dict[Batch, Tensor]) -> None:
        """Replace the local sums of sharded batches, in place, by those of the whole tensors."""
        for mesh, adder in self._meshes.items():
            batches = {batch: s for batch in sums if (s := self._sharding(batch)) and s.mesh == mesh}
            rows = sum(len(batch.entries) for batch in batches)
            joined = adder.zeros(rows, *sums[next(iter(batches))].shape[1:])
            for batch, sharding in batches.items():
                if adder.counts(sharding):
                    joined[self._rows[batch]] = sums[batch].to(joined)
            adder.all_reduce(joined)
            for batch in batches:
                sums[batch].copy_(joined[self._rows[batch]])

    def _sharding(self, batch: Batch) -> Sharding | None:
        return self._shardings[self._members[batch][0]]

    def _rows_in_mesh(self, batch: Batch) -> Tensor:
        """Rows go by entry, not by batch, because ranks may choose different back ends for one tensor."""
        sharding = self._sharding(batch)
        assert sharding is not None
        in_mesh = [other is not None and other.mesh == sharding.mesh for other in self._shardings]
        rows = (np.cumsum(in_mesh) - 1)[self._members[batch]]
        return upload.to_device(rows, self._meshes[sharding.mesh].device)

    def _new_recheck(self, plain: Sequence[Tensor]) -> "Recheck | None":
        if {batch.backend for batch in self.batches} != {"numba"}:
            return None
        from longstride.backends.numba.recheck import Recheck

        return Recheck.of(plain, self._footprint)

    def _placements_of(self, tensors: Sequence[Any]) -> list[Any]:
        return list(map(shards.placements_of, tensors))

    def _unwrapped(self, tensors: Sequence[Any]) -> Sequence[Tensor]:
        """The real numbers that this rank holds of each tensor."""
        if not self._wrapped:
            return tensors
        plain = list(tensors)
        for entry in self._entries if self._placements is not None else ():
            for name, slot in entry.slots.items():
                plain[slot] = shards.placed_like(tensors[slot], tensors[entry.leading], entry.label, name)
        return [_real_pairs(tensor) for tensor in plain]

    def _bind(self, plain: Sequence[Tensor]) -> None:
        addresses = self._footprint.addresses
        if self._reordered:
            plain, addresses = list(plain), addresses.copy()
            for entry in self._reordered:
                grad, weight = entry.slots["grad"], entry.leading
                plain[grad] = torch.empty_like(plain[weight], dtype=plain[grad].dtype).copy_(plain[grad])
                addresses[grad] = plain[grad].data_ptr()
        self._alive = plain
        for batch in self.batches:
            batch.bind(plain, addresses)


def _real_pairs(tensor: Any) -> Tensor:
    if isinstance(tensor, Tensor) and tensor.is_complex() and tensor.layout == torch.strided:
        return torch.view_as_real(tensor.resolve_conj())
    return tensor
