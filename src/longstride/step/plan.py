"""How to run formulas over a flat list of tensors, and over later lists with the same layouts."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.backends import memory
from longstride.backends.control import SKIP, Control, Counts, LrSource, Signals
from longstride.backends.portable import PortableBucket
from longstride.backends.protocol import Bucket, Entry
from longstride.rule.maths import scalar_dtype
from longstride.rule.matrices import DIRECTION
from longstride.rule.trace import REDUCTIONS
from longstride.step import shards, sorting
from longstride.step.bind import Binding
from longstride.step.matrices import arrange
from longstride.step.matrices.replays import Replays
from longstride.step.settings import Settings, Setup
from longstride.step.workspace import Workspace

Deferred = list[Callable[[], None]]


class StepPlan:
    """Building a plan changes no tensor, and raises if a tensor cannot be served.

    Between `release` and `bind`, a plan holds no reference to the caller's tensors.

    Args:
        settings: The plan keeps only the programs. The numbers come with each step.
        entries: Which of the `tensors` belong together.
        weight_count: How many parameters there are, including those that have no entry.
        earlier: The last plan, which knows the entries that have no gradient now.

    Attributes:
        workspaces: One for each device. The first workspace makes the control vector for all.
    """

    def __init__(
        self,
        settings: Settings,
        entries: Sequence[Entry],
        tensors: list[Any],
        weight_count: int,
        setup: Setup,
        earlier: "StepPlan | None" = None,
    ) -> None:
        present = [entry for entry in entries if not entry.lacks_grad(tensors)]
        for entry in present:
            for name, tensor in entry.named_tensors(tensors).items():
                sorting.refuse_sparse(entry.label, name, tensor)
        binding = Binding(entries, tensors, earlier._binding if earlier else None)
        self._binding: Binding = binding
        self._traits: dict[int, sorting.EntryTraits] = dict(earlier._traits) if earlier else {}
        for entry in present:
            weight, stage = tensors[entry.leading], settings.formulas[entry.group].matrices
            self._traits[entry.position] = sorting.traits_of(entry, weight, binding, stage, setup.selector)
        matrices = []
        for entry in entries:
            if (matrix := self._traits[entry.position].matrix) is not None:
                matrices.append(matrix._replace(entry=entry))  # It may still have an earlier plan's slots.
        self._rounds = arrange.into_rounds(matrices, setup.replicas)
        self._replays = Replays(self._rounds if setup.replays else [], setup.selector.warn_once)
        widened, traits = self._with_directions(entries, len(tensors))
        shardings = sorting.into_buckets(widened, traits, settings, setup.selector)
        self._by_round: dict[int | None, list[Bucket]] = {None: []}
        for bucket in shardings:
            self._by_round.setdefault(traits[bucket.entries[0].position].round, []).append(bucket)
        self.entries, self.buckets = entries, list(shardings)
        self._meshes = shards.mesh_sums(shardings, weight_count)
        shards.refuse_overlap(setup.norm_group, shardings.values())
        self._unsharded = [bucket for bucket, sharding in shardings.items() if sharding is None]
        self._reduced = [each for each, sharding in shardings.items() if sharding and each.passes.total_count]
        self._most_passes = max((len(bucket.passes.each) for bucket in self._reduced), default=0)
        self._copied_grads = [entry for entry in entries if self._traits[entry.position].copies_gradient]
        self._order: Tensor | None = None

        devices = list(dict.fromkeys(bucket.device for bucket in self.buckets)) or [torch.device("cpu")]
        self.workspaces = [
            Workspace(device, [each for each in self.buckets if each.device == device], settings.table)
            for device in devices
        ]
        self.workspaces.sort(key=lambda each: (type(each.control) is Control, each.is_host))
        portable = [isinstance(bucket, PortableBucket) for bucket in self.buckets]
        binding.needs_tensors |= any(portable) or bool(self._copied_grads)
        binding.needs_tensors |= any(entry.vector for entry in entries)
        if not all(portable):
            binding.compile()
        self._hand_out()

    def bind(self, tensors: list[Any]) -> bool:
        """Take the tensors of a new step. False if they need another plan."""
        if fits := self._binding.follow(tensors):
            self._hand_out()
        return fits

    def release(self) -> None:
        self._binding.local = []
        for bucket in self.buckets:
            bucket.bind(())

    def buffers(self) -> list[Tensor]:
        """The device memory that a step of this plan uses, and that is kept for the next."""
        owners: list[Any] = [*self.buckets, *(workspace.control for workspace in self.workspaces)]
        owners += [each.per_tensor for each in self.buckets if isinstance(each, PortableBucket)]
        held = [value for owner in owners for value in vars(owner).values()]
        held += [tensor for each in self.workspaces for tensor in (each.on_device, each.buffers.control)]
        held += [rows for mesh in self._meshes for rows in mesh.rows.values()]
        held += [scratch for each in self._rounds for scratch in each.scratch]
        return [value for value in held if isinstance(value, Tensor)]

    def grad_squares(self) -> Tensor:
        """A vector on the first device whose total is the squared norm of all the gradients. It all-reduces shards."""
        device = self.workspaces[0].device
        parts = [bucket.grad_squares(per_entry=False) for bucket in self._unsharded]
        parts += [mesh.all_reduce_grad_squares() for mesh in self._meshes]
        parts = [part.to(device, scalar_dtype(device)) for part in parts]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts else torch.zeros(1, dtype=scalar_dtype(device), device=device)

    def grad_squares_per_entry(self) -> Tensor:
        """Each entry's squared gradient norm. It all-reduces shards, and the next call may overwrite the result."""
        sums = {bucket: bucket.grad_squares(per_entry=True) for bucket in self.buckets}
        for mesh in self._meshes:
            mesh.all_reduce_totals({bucket: vector[:, None] for bucket, vector in sums.items()}, "sum")
        first, *others = sums.values()
        if not others:
            return first
        if self._order is None:
            order = np.argsort([entry.position for bucket in self.buckets for entry in bucket.entries])
            self._order = memory.to_device(order, first.device)
        return torch.cat([first, *(part.to(first) for part in others)])[self._order]

    def tick(self, counts: Counts, lrs: Sequence[LrSource], signals: Signals) -> None:
        """Count the step and make its control vector on the first device, and copy the vector to the other devices."""
        first, *others = self.workspaces
        first.control.tick(counts, lrs, signals)
        for workspace in others:
            workspace.control.follow(first.buffers.control)

    def run(self, *, may_skip: bool, defer: bool = False) -> Deferred:
        """All the passes. With `defer`, the work that `torch.compile` can trace is returned instead of done."""
        deferred: Deferred = []
        if self._rounds:
            self._replays.begin_step()
        for index, each in enumerate(self._rounds):
            buckets = self._by_round[index]
            for bucket in buckets:
                bucket.run(0, may_skip=may_skip)
            skip = buckets[0].buffers.control[SKIP] if may_skip else None
            each.run(self._replays.work_of(each), self._binding.local, skip)
            for bucket in buckets:
                bucket.run(1, may_skip=may_skip)
        waiting = [bucket for bucket in self._by_round[None] if bucket in self._reduced]
        others = [bucket for bucket in self._by_round[None] if bucket not in waiting]

        def run_others() -> None:
            """These buckets need no other rank, so they run while the first collective is under way."""
            while others:
                if isinstance(bucket := others.pop(0), PortableBucket) and defer:
                    # A copy, because the bucket itself lets go of its tensors before this is called.
                    deferred.append(partial(copy(bucket).run, may_skip=may_skip))
                else:
                    bucket.run(may_skip=may_skip)

        for index in range(self._most_passes):
            for bucket in (each for each in waiting if index < len(each.passes.each)):
                bucket.run(index, may_skip=may_skip)
            for mesh, op in product(self._meshes, REDUCTIONS):
                totals = {bucket: bucket.reduced_in(index, op) for bucket in self._reduced}
                mesh.all_reduce_totals(totals, op, run_others if others else None)
        run_others()
        return deferred

    def any_gradient_on_any_rank(self) -> bool:
        """Whether any gradient is not zero. It all-reduces over each mesh, and waits for the devices."""
        grads = [self._binding.local[entry.slots["grad"]] for entry in self.entries]
        found = any(bool(grad.any()) for grad in grads if grad is not None)
        for mesh in self._meshes:
            found = bool(mesh.all_reduce(mesh.zeros(1) + found))
        return found

    def _with_directions(
        self, entries: Sequence[Entry], first_slot: int
    ) -> tuple[list[Entry], dict[int, sorting.EntryTraits]]:
        """The entries and their traits as the buckets see them, with each matrix's direction as one more tensor.

        The directions are the plan's own memory, so they need no checks. Their slots follow the flat list's slots.
        """
        widened, traits = {entry.position: entry for entry in entries}, dict(self._traits)
        self._directions: list[Tensor] = []
        for index, each in enumerate(self._rounds):
            for position, direction in each.directions.items():
                slots = widened[position].slots | {DIRECTION: first_slot + len(self._directions)}
                dtypes = (*traits[position].dtypes, (DIRECTION, direction.dtype))
                widened[position] = widened[position]._replace(slots=slots)
                traits[position] = traits[position]._replace(dtypes=dtypes, round=index)
                self._directions.append(direction)
        addresses = [each.data_ptr() if memory.is_addressable(each) else 0 for each in self._directions]
        self._direction_addresses = np.array(addresses, dtype=np.int64)
        return list(widened.values()), traits

    def _hand_out(self) -> None:
        """Give the workspaces the addresses, and the buckets the tensors."""
        local, footprint = self._binding.local, self._binding.footprint
        addresses = footprint.addresses
        if self._copied_grads:
            local = self._binding.local = list(local)
            addresses = addresses.copy()
            for entry in self._copied_grads:
                if (grad := local[slot := entry.slots["grad"]]) is not None:
                    local[slot] = torch.empty_like(local[entry.leading], dtype=grad.dtype).copy_(grad)
                    addresses[slot] = local[slot].data_ptr()
        if footprint.moved or self._copied_grads:
            if self._directions:
                addresses = np.concatenate([addresses, self._direction_addresses])
            for workspace in self.workspaces:
                workspace.write_addresses(addresses)
            footprint.moved = False
        if self._directions:
            local = local + self._directions
        for bucket in self.buckets:
            bucket.bind(local)
