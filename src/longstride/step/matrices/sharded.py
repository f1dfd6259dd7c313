"""The round of the weights on one device mesh: each matrix goes to one rank, and its update comes back."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride import _torch
from longstride.step.matrices.rounds import Round, Work, balance
from longstride.step.matrices.routes import AllToAll, Pair, Route
from longstride.step.matrices.stacks import Matrix, lay_out, room_for
from longstride.step.shard_slices import ShardSlice, chunk, overlap, within


class _Job(NamedTuple):
    """What one rank transforms of a tensor: all of it, or some layers of a stack.

    Attributes:
        layers: The indices along the tensor's first dimension that the rank transforms.
        region: The same elements, as a slice of the kind that the shards are.
        pieces: Each slice that the job has in common with a shard, and the ranks that hold that shard.
    """

    layers: range
    region: ShardSlice
    pieces: list[tuple[ShardSlice, list[int]]]


class ShardedRound(Round):
    """Two all-to-alls move all the matrices, whatever their number and shapes."""

    def __init__(self, shards: Sequence[Matrix]) -> None:
        key, mesh = shards[0].key, shards[0].mesh
        scratch = key.new_scratch(room_for(shards))
        super().__init__(lay_out(shards, scratch), scratch)
        route, device = Route(mesh), torch.device(mesh.device_type)
        ranks, me = route.ranks, route.me
        matrices, jobs, own_slices = [], [], []
        for shard in shards:
            by_rank = tuple(region for _, region in sorted(zip(ranks, shard.slices, strict=True)))
            shape = shard.whole_shape
            for job in _jobs(shape, by_rank, shard.key.stage.layout(shape).is_stack):
                matrices.append(_matrix_in(shard, job.layers))
                jobs.append(job)
                own_slices.append(by_rank[me])
        # A matrix that lies whole on some ranks, as experts often do, is transformed on one of those ranks.
        candidates = [job.pieces[0][1] if len(job.pieces) == 1 else range(len(ranks)) for job in jobs]
        owners = balance(matrices, candidates, len(ranks))

        mine = [matrix for matrix, owner in zip(matrices, owners, strict=True) if owner == me]
        self.scratch.append(key.new_scratch(room_for(mine)))
        self.share(lay_out(mine, self.scratch[-1]), route.groups, device)
        wholes = {id(matrix): whole for stack in self.stacks for matrix, whole in stack.items()}
        kept: dict[int, Tensor] = {}
        self._there, self._back = (_Transfer(route, device, key.dtype, kept) for _ in range(2))
        for matrix, job, own_slice, owner in zip(matrices, jobs, own_slices, owners, strict=True):
            for region, holders in job.pieces:
                sender = owner if owner in holders else holders[owner % len(holders)]
                size = math.prod(map(len, region))
                self._there.sizes[sender, owner] += size
                for holder in holders:
                    self._back.sizes[owner, holder] += size
                if me in holders:
                    held = self.directions[matrix.entry.position][within(region, own_slice)]
                    if me == sender:
                        self._there.outgoing[owner].append(held)
                    self._back.incoming[owner].append(held)
                if me == owner:
                    place = wholes[id(matrix)].view(*map(len, job.region))[within(region, job.region)]
                    self._there.incoming[sender].append(place)
                    for holder in holders:
                        self._back.outgoing[holder].append(place)

    def run(self, work: Work, tensors: Sequence[Any], skip: Tensor | None) -> None:
        self._there.run()
        super().run(work, tensors, skip)
        self._back.run()


@cache
def _jobs(shape: tuple[int, ...], by_rank: tuple[ShardSlice, ...], is_stack: bool) -> list[_Job]:
    holders: dict[ShardSlice, list[int]] = {}
    for rank, region in enumerate(by_rank):
        holders.setdefault(region, []).append(rank)
    is_flat, layer_size = len(by_rank[0]) < len(shape), math.prod(shape[1:])
    shares = [range(shape[0])]
    if is_stack:  # Cut the stack where the shards do, and further until there is a job for each rank.
        cuts = [region[0] for region in by_rank]
        if is_flat:  # A layer goes with the shard in which it begins.
            cuts = [range(-(-cut.start // layer_size), -(-cut.stop // layer_size)) for cut in cuts]
        cuts = list(dict.fromkeys(filter(None, cuts)))
        each = -(-len(by_rank) // max(1, len(cuts)))
        shares = [chunk(cut, each, which) for cut in cuts for which in range(each)]
    jobs = []
    for layers in filter(None, shares if layer_size else ()):
        elements = range(layers.start * layer_size, layers.stop * layer_size)
        region = (elements,) if is_flat else (layers, *map(range, shape[1:]))
        pieces = [(overlap(region, shard), ranks) for shard, ranks in holders.items()]
        jobs.append(_Job(layers, region, [(piece, ranks) for piece, ranks in pieces if all(piece)]))
    return jobs


def _matrix_in(shard: Matrix, layers: range) -> Matrix:
    count, *rest = shard.whole_shape
    key = shard.key._replace(shape=(len(layers), *rest), order=tuple(range(1 + len(rest))))
    start, stop = (len(shard.in_vector) * layer // count for layer in (layers.start, layers.stop))
    return Matrix(shard.entry, key, range(start, stop))


class _Transfer:
    """One all-to-all. Each of its lists has, for every rank, the views that go to it or come from it.

    `sizes` has the number of elements for every pair of ranks, since this rank may have to relay their pieces.
    `kept` holds its two buffers on a CPU, where new buffers would be faulted in page by page at every step.
    """

    def __init__(
        self, route: Route, device: torch.device, dtype: torch.dtype, kept: dict[int, Tensor]
    ) -> None:
        self._route, self._device, self._dtype, self._kept = route, device, dtype, kept
        self.outgoing: list[list[Tensor]] = [[] for _ in route.ranks]
        self.incoming: list[list[Tensor]] = [[] for _ in self.outgoing]
        self.sizes: Counter[Pair] = Counter()

    @cached_property
    def _all_to_all(self) -> AllToAll:
        return self._route.all_to_all(self.sizes)

    def run(self) -> None:
        me = self._route.me
        _torch.copy_all(self.incoming[me], self.outgoing[me])
        sent, sent_sizes, places, pieces = self._buffer(0, self.outgoing, me)
        _torch.copy_all(places, pieces)
        received, received_sizes, places, pieces = self._buffer(1, self.incoming, me)
        self._all_to_all(received, sent, received_sizes, sent_sizes)
        _torch.copy_all(pieces, places)

    def _buffer(
        self, which: int, by_rank: list[list[Tensor]], me: int
    ) -> tuple[Tensor, list[int], list[Tensor], list[Tensor]]:
        """Memory for the other ranks' pieces, each rank's length in it, each piece's place, and the pieces."""
        by_rank = [[] if rank == me else some for rank, some in enumerate(by_rank)]
        pieces = [piece for some in by_rank for piece in some]
        sizes = [sum(map(Tensor.numel, some)) for some in by_rank]
        buffer = self._kept.get(which)
        if buffer is None or len(buffer) < sum(sizes):
            buffer = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
        if buffer.is_cpu:
            self._kept[which] = buffer
        buffer = buffer[: sum(sizes)]
        flat = buffer.split_with_sizes([piece.numel() for piece in pieces])
        return buffer, sizes, list(map(Tensor.view_as, flat, pieces)), pieces
