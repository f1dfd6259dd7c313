"""How the ranks of a device mesh reach each other, over process groups that exist already.

A mesh may be one stage of a pipeline, whose other ranks are busy, so a step cannot safely make a process group.
`new_group(use_local_synchronization=True)` is no way out. Once a device is bound to the default group, it waits in
`ncclCommSplit` for all the world's ranks. It also changes the names that torch gives to this rank's later groups.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Pair = tuple[int, int]
"""The first sender and the last receiver of a block of elements."""
AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], Any]
"""Takes the first four arguments of `dist.all_to_all_single`."""


class _Hop(NamedTuple):
    """An all-to-all along one axis. Its lists have the blocks for each rank of `group`, and from each rank."""

    group: Any
    outgoing: list[list[Pair]]
    incoming: list[list[Pair]]


class Route:
    """Uses one group of all the mesh's ranks if there is such a group, and otherwise the group of each axis in turn.

    Attributes:
        groups: An all-reduce over each of these groups adds up over the whole mesh.
        ranks: The number that the route gives to each rank, in the order of the flattened mesh.
        me: This rank's number.
    """

    def __init__(self, mesh: Any) -> None:
        self._members = mesh.mesh.flatten().tolist()
        self.groups = [mesh.get_group(axis) for axis in range(mesh.ndim) if mesh.size(axis) > 1]
        if len(self.groups) > 1 and mesh.size() == dist.get_world_size():
            self.groups = [dist.group.WORLD]
        if len(self.groups) == 1:
            self.ranks = [dist.get_group_rank(self.groups[0], member) for member in self._members]
        else:
            self.ranks = list(range(len(self._members)))
        self.me = self.ranks[self._members.index(dist.get_rank())]

    def all_to_all(self, sizes: Mapping[Pair, int]) -> AllToAll:
        """`sizes` says how many elements each rank sends to each other rank, and is the same on all ranks."""
        if len(self.groups) == 1:
            return partial(dist.all_to_all_single, group=self.groups[0])
        hops = [self._hop(axis) for axis in range(len(self.groups))]

        def size_of(pair: Pair) -> int:
            return 0 if pair[0] == pair[1] else sizes.get(pair, 0)

        def relay(received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> None:
            held = dict(zip(product([self.me], self.ranks), sent.split(sent_sizes), strict=True))
            for group, outgoing, incoming in hops:
                leaving = torch.cat([held[pair] for pairs in outgoing for pair in pairs])
                totals = [[sum(map(size_of, pairs)) for pairs in each] for each in (incoming, outgoing)]
                arriving = leaving.new_empty(sum(totals[0]))
                dist.all_to_all_single(arriving, leaving, totals[0], totals[1], group=group)
                arrived = [pair for pairs in incoming for pair in pairs]
                held = dict(zip(arrived, arriving.split(list(map(size_of, arrived))), strict=True))
            torch.cat([held[sender, self.me] for sender in self.ranks], out=received)

        return relay

    def _hop(self, axis: int) -> _Hop:
        group = self.groups[axis]
        peers = [self._members.index(member) for member in dist.get_process_group_ranks(group)]
        before, after = self._held(self.me, axis), self._held(self.me, axis + 1)
        outgoing = [sorted(before & self._held(peer, axis + 1)) for peer in peers]
        incoming = [sorted(after & self._held(peer, axis)) for peer in peers]
        return _Hop(group, outgoing, incoming)

    def _held(self, rank: int, hops: int) -> set[Pair]:
        """The blocks that a rank holds after this many hops.

        By then a block has its receiver's coordinates on the first `hops` axes, and its sender's on the other axes.
        """
        stride = math.prod(group.size() for group in self.groups[hops:])
        offset = rank % stride
        return set(product(self.ranks[offset::stride], self.ranks[rank - offset : rank - offset + stride]))
