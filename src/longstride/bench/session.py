"""What every case does: it sets the contenders up, times them, and turns their timings into the report's rows."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.bench.contenders import CONTENDERS, Contender, Maker
from longstride.bench.models import Shapes
from longstride.bench.targets import Comparison, names_in
from longstride.bench.timing import Runner, Timing, interleave
from longstride.train.distributed.cluster import Cluster

Row = dict[str, Any]

_CHECKED_STEPS = 2
_NOT_COMPILED = "Peers under torch.compile and jax.jit take minutes to compile: add them with --compiled."


class Workload:
    """One model's initial weights and its gradients. Each contender gets its own copy of the weights.

    Args:
        sharded: Whether the tensors are DTensors, sharded over all ranks.
        without_gradient: How many weights have no gradient. They are drawn anew at each step, and every contender
            gets the same draws.
    """

    def __init__(
        self, shapes: Shapes, device: torch.device, *, sharded: bool = False, without_gradient: int = 0
    ) -> None:
        self.size, self._without_gradient = sum(map(math.prod, shapes)), without_gradient
        self._start = _random_tensors(shapes, 0.05, device, seed=0)
        self._grads = _random_tensors(shapes, 0.01, device, seed=1)
        if sharded:
            self._start, self._grads = _sharded(self._start), _sharded(self._grads)
        self._grad_buffers: dict[torch.dtype, list[list[Tensor]]] = {}

    def runner(self, name: str, contender: Contender | None = None) -> Runner:
        """A runner that has been warmed up. This raises for a peer that does not reach the same weights as ours."""
        contender = contender or CONTENDERS[name]
        runner, weights = self._warm_up(contender.make, contender.dtype)
        if contender.equivalent is not None:
            _, expected = self._warm_up(contender.equivalent, contender.dtype)
            apart, moved = _distance(weights, expected), _distance(self._start, expected)
            if not apart < contender.tolerance * moved:
                raise RuntimeError(f"It ends {apart:.3g} away from our weights, which moved by {moved:.3g}.")
        return runner

    def _warm_up(self, make: Maker, dtype: torch.dtype) -> tuple[Runner, Sequence[Tensor]]:
        """Take the first steps of a new optimizer. Return its runner, and the weights that it has reached."""
        weights = [weight.requires_grad_() for weight in _copies(self._start, dtype)]
        if dtype not in self._grad_buffers:
            self._grad_buffers[dtype] = [_copies(self._grads, dtype) for _ in range(2)]
        optimizer = make(weights)
        buffers, chooser = itertools.cycle(self._grad_buffers[dtype]), random.Random(0)

        def prepare() -> None:
            """As after a backward pass, the gradients are freshly written, and at other addresses than before."""
            for weight, grad, values in zip(weights, next(buffers), self._grads, strict=True):
                weight.grad = grad.copy_(values)
            for weight in chooser.sample(weights, self._without_gradient):
                weight.grad = None

        for _ in range(_CHECKED_STEPS):
            prepare()
            optimizer.step()
        reached = optimizer.weights() if hasattr(optimizer, "weights") else weights  # optax has its own copy.
        return Runner(optimizer.step, prepare), reached


def _random_tensors(shapes: Shapes, most: float, device: torch.device, seed: int) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.empty(shape, device=device).uniform_(-most, most, generator=generator) for shape in shapes]


def _copies(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype, copy=True) for tensor in tensors]


def _sharded(tensors: list[Tensor]) -> list[Tensor]:
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(tensors[0].device.type, (dist.get_world_size(),))
    return [distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) for tensor in tensors]


@torch.no_grad()
def _distance(some: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(one - other) for one, other in zip(some, others, strict=True)]
    return math.hypot(*(norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms))


@dataclass
class Session:
    """What the cases in one process share.

    Attributes:
        rounds: The fewest timed steps of each contender. A case with quick steps takes a multiple of this.
        compiled: Whether to include the peers that run a compiler.
        notes: Why each missing peer was left out.
        cluster: The ranks, in a case that runs on several ranks.
    """

    device: torch.device
    rounds: int
    compiled: bool = False
    notes: set[str] = field(default_factory=set)
    cluster: Cluster | None = None

    def runners(self, comparisons: Sequence[Comparison], build: Callable[[str], Runner]) -> dict[str, Runner]:
        """Build each contender's runner. A peer that is missing or fails gets a note, but our own failure raises."""
        runners = {}
        for name in names_in(comparisons):
            if CONTENDERS[name].compiles and not self.compiled:
                self.notes.add(_NOT_COMPILED)
                continue
            try:
                runners[name] = build(name)
            except Exception as error:
                if CONTENDERS[name].equivalent is None:
                    raise
                cause = str(error).strip().partition("\n")[0][:200]
                self.notes.add(f"Left out {name}: {cause}")
        return runners

    def time(self, runners: dict[str, Runner], times: int = 1) -> dict[str, Timing]:
        """Time the runners for `times` the usual number of rounds."""
        # Ranks must all take the same number of steps.
        return interleave(runners, self.device, times * self.rounds, fixed=dist.is_initialized())

    def rows(self, case: str, comparisons: Sequence[Comparison], timings: dict[str, Timing]) -> Iterator[Row]:
        """Yield a row for each comparison that has a peer among the timings."""
        for comparison in comparisons:
            if peers := [timings[name] for name in comparison.peers if name in timings]:
                ours, peer = timings[comparison.ours], min(peers, key=lambda timing: timing["ms"])
                row: Row = {"case": case, "threads": torch.get_num_threads(), "ours": comparison.ours}
                row |= {"against": comparison.against, "target": comparison.target(case, self.device.type)}
                row |= {f"ours_{key}": value for key, value in ours.items()}
                row |= {f"peer_{key}": value for key, value in peer.items()}
                yield row | {"ratio": ours["ms"] / peer["ms"]}
