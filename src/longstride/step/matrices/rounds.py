"""A round is a set of weights whose directions share a device and a dtype, and are in scratch memory together.

Its buckets run their first pass, then the round runs the stage for matrices, and then they run their last pass.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longstride import _torch
from longstride.rule import codecs
from longstride.step.matrices.stacks import Matrix, Stack, by_key, lay_out, room_for

# In elements. A model that is larger takes several rounds, which use the same scratch in turn.
_LARGEST_ROUND = {"cpu": 1 << 23}
_LARGEST_ROUND_ELSEWHERE = 1 << 27

Work = Callable[[Sequence[Any]], None]
"""`Round.transform`, or what takes its place."""


class Round:
    """A round in which this rank transforms all of `stacks`, which lie in `scratch`.

    The stage works on a copy of the weights' vectors, so that it touches only the round's own memory.

    Attributes:
        directions: Each weight's direction, by the weight's position.
        scratch: All the memory that is kept from step to step.
    """

    def __init__(self, stacks: Sequence[Stack], scratch: Tensor) -> None:
        self.directions = {matrix.entry.position: each for stack in stacks for matrix, each in stack.items()}
        self._with_vector = [matrix for stack in stacks for matrix in stack.matrices if matrix.entry.vector]
        lengths = {matrix.entry.position: len(matrix.in_vector) for matrix in self._with_vector}
        self.vectors = scratch.new_zeros(sum(lengths.values()), dtype=codecs.compute_dtype(scratch.dtype))
        self._places = dict(zip(lengths, self.vectors.split_with_sizes(list(lengths.values())), strict=True))
        self.scratch, self.stacks = [scratch, self.vectors], stacks
        self._groups: Sequence[Any] = ()

    def share(self, own: Sequence[Stack], groups: Sequence[Any], device: torch.device) -> None:
        """Transform only `own`. The other ranks of `groups`, whose collectives take `device`, transform the rest."""
        self.stacks, self._groups, self._device = own, groups, device
        for matrix in (matrix for stack in own for matrix in stack.matrices if matrix.entry.vector):
            self._vector_of(matrix).fill_(1)
        self._is_foreign = self.vectors == 0
        self.scratch.append(self._is_foreign)

    def run(self, work: Work, tensors: Sequence[Any], skip: Tensor | None) -> None:
        """Replace each direction by the stage's result. If `skip` is not zero on the device, no vector changes."""
        if not self._with_vector:
            return work(tensors)
        present = [matrix.entry for matrix in self._with_vector if not matrix.entry.lacks_grad(tensors)]
        kept = [tensors[entry.slots[entry.vector]] for entry in present if entry.vector]
        places = [self._places[entry.position] for entry in present]
        _torch.copy_all(places, kept)
        before = self.vectors.clone()
        work(tensors)
        if self._groups:  # Every rank gets all the vectors, so that any rank can save them.
            joined = self.vectors.masked_fill(self._is_foreign, 0).to(self._device)
            for group in self._groups:
                dist.all_reduce(joined, group=group)  # All ranks but one add zeros, which is exact.
            self.vectors.copy_(joined)
        if skip is not None:
            self.vectors.copy_(torch.where(skip != 0, before, self.vectors))
        return _torch.copy_all(kept, places)

    def transform(self, tensors: Sequence[Any] = ()) -> None:
        """Run the stage on this rank's stacks. Given the step's tensors, it leaves out weights without a gradient."""
        for matrices, directions in self.stacks:
            key, stop = matrices[0].key, 0
            for lacks_grad, run in groupby(matrices, lambda each: tensors and each.entry.lacks_grad(tensors)):
                start, stop = stop, stop + len(some := list(run))
                if key.size and not lacks_grad:
                    parts = [self._vector_of(matrix) for matrix in some if matrix.entry.vector]
                    vectors = torch.stack(parts) if parts else None
                    # A caller's autocast would change the dtype of the products.
                    with torch.autocast(key.device.type, enabled=False):
                        key.stage.transform(directions[start:stop], vectors, key.order, key.kernels)
                    _torch.copy_all(parts, [] if vectors is None else list(vectors))

    def _vector_of(self, matrix: Matrix) -> Tensor:
        return self._places[matrix.entry.position][matrix.in_vector.start : matrix.in_vector.stop]


def local_rounds(matrices: Sequence[Matrix]) -> list[Round]:
    limit, size = _LARGEST_ROUND.get(matrices[0].key.device.type, _LARGEST_ROUND_ELSEWHERE), 0
    shares: list[list[Matrix]] = [[]]
    for matrix in (matrix for alike in by_key(matrices).values() for matrix in alike):
        if size and size + matrix.key.size > limit:
            shares.append([])
            size = 0
        shares[-1].append(matrix)
        size += matrix.key.size
    scratch = matrices[0].key.new_scratch(max(map(room_for, shares)))
    return [Round(lay_out(share, scratch), scratch) for share in shares]


class ReplicatedRound(Round):
    """Every rank of `group` has the same directions. Each transforms a share, and broadcasts its share."""

    def __init__(self, matrices: Sequence[Matrix], group: Any) -> None:
        self._group = group
        ranks = range(dist.get_world_size(group))
        owners = balance(matrices, [ranks] * len(matrices), len(ranks))
        shares: list[list[Matrix]] = [[] for _ in ranks]
        for matrix, owner in zip(matrices, owners, strict=True):
            shares[owner].append(matrix)
        rooms = list(map(room_for, shares))
        scratch = matrices[0].key.new_scratch(sum(rooms))
        self._by_owner = scratch.split(rooms)
        stacks = list(map(lay_out, shares, self._by_owner))
        super().__init__([stack for each in stacks for stack in each], scratch)
        self.share(stacks[dist.get_rank(group)], [group], scratch.device)

    def run(self, work: Work, tensors: Sequence[Any], skip: Tensor | None) -> None:
        super().run(work, tensors, skip)
        # Shares differ in size, so one all-gather would have to pad each to the largest.
        sending: list[Any] = [
            dist.broadcast(share, group=self._group, group_src=owner, async_op=True)
            for owner, share in enumerate(self._by_owner)
            if len(share)
        ]
        for each in sending:
            each.wait()


def balance(matrices: Sequence[Matrix], candidates: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """Each matrix's owner. The costliest matrix goes first, to whichever candidate has the least work so far."""
    costs = [matrix.key.stage.layout(matrix.key.shape).cost for matrix in matrices]
    owners, loads = [0] * len(matrices), [0] * ranks
    for index in sorted(range(len(matrices)), key=lambda index: -costs[index]):
        owners[index] = min(candidates[index], key=loads.__getitem__)
        loads[owners[index]] += costs[index]
    return owners
