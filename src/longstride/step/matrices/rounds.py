"""A round is a set of weights whose directions share a device and a dtype, and are in scratch memory together.

Its buckets run `before`, then the round orthogonalises, and then they run `after`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longstride import _torch
from longstride.rule.matrices import SECOND_MOMENT
from longstride.step.matrices.stacks import Matrix, Stack, by_key, lay_out, room_for

# In elements. A model that is larger takes several rounds, which use the same scratch in turn.
_LARGEST_ROUND = {"cpu": 1 << 23}
_LARGEST_ROUND_ELSEWHERE = 1 << 27


class Round:
    """A round in which this rank orthogonalises all of `stacks`, which lie in `scratch`.

    Attributes:
        directions: Each weight's direction, by the weight's position.
        scratch: All the memory that is kept from step to step.
    """

    def __init__(self, stacks: Sequence[Stack], scratch: Tensor) -> None:
        self.scratch, self._stacks = [scratch], stacks
        self.directions = {matrix.entry.position: each for stack in stacks for matrix, each in stack.items()}

    def orthogonalise(self, tensors: Sequence[Any], skip: Tensor | None) -> None:
        for stack in self._stacks:
            stack.orthogonalise(tensors, skip)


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
    """Every rank of `group` has the same directions. Each orthogonalises a share, and broadcasts its share."""

    def __init__(self, matrices: Sequence[Matrix], group: Any) -> None:
        self._matrices, self._group = matrices, group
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
        self._stacks = stacks[dist.get_rank(group)]

    def orthogonalise(self, tensors: Sequence[Any], skip: Tensor | None) -> None:
        super().orthogonalise(tensors, skip)
        # Shares differ in size, so one all-gather would have to pad each to the largest.
        sending: list[Any] = [
            dist.broadcast(share, group=self._group, group_src=owner, async_op=True)
            for owner, share in enumerate(self._by_owner)
            if len(share)
        ]
        all_reduce_second_moments(
            self._matrices, self._stacks, tensors, [self._group], self.scratch[0].device
        )
        for work in sending:
            work.wait()


def balance(matrices: Sequence[Matrix], candidates: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """Each matrix's owner. The costliest matrix goes first, to whichever candidate has the least work so far."""
    costs = [matrix.key.options.split(matrix.key.shape).cost for matrix in matrices]
    owners, loads = [0] * len(matrices), [0] * ranks
    for index in sorted(range(len(matrices)), key=lambda index: -costs[index]):
        owners[index] = min(candidates[index], key=loads.__getitem__)
        loads[owners[index]] += costs[index]
    return owners


def all_reduce_second_moments(
    matrices: Sequence[Matrix],
    own: Sequence[Stack],
    tensors: Sequence[Any],
    groups: Sequence[Any],
    device: torch.device,
) -> None:
    """Give every rank the second moments that each matrix's owner has advanced, so that any rank can save them."""

    def with_moments(some: Sequence[Matrix]) -> list[Matrix]:
        return [
            each for each in some if SECOND_MOMENT in each.entry.slots and not each.entry.lacks_grad(tensors)
        ]

    kept = {each.entry.position: tensors[each.entry.slots[SECOND_MOMENT]] for each in with_moments(matrices)}
    if not kept:
        return
    lengths, moments = [len(each) for each in kept.values()], list(kept.values())
    joined = torch.zeros(sum(lengths), dtype=moments[0].dtype, device=device)
    places = dict(zip(kept, joined.split(lengths), strict=True))
    mine = with_moments([matrix for stack in own for matrix in stack.matrices])
    _torch.copy_all(
        [places[matrix.entry.position][matrix.moments] for matrix in mine],
        [matrix.second_moment(tensors) for matrix in mine],
    )
    for group in groups:
        dist.all_reduce(joined, group=group)  # All ranks but one add zeros, which is exact.
    _torch.copy_all(moments, list(places.values()))
