"""The measurements of one process."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import longstride as ls
from longstride.bench import models, targets
from longstride.bench.contenders import CONTENDERS, Contender, Maker, rebuilt
from longstride.bench.models import Shapes
from longstride.bench.rows import Row, compared
from longstride.bench.targets import Comparison
from longstride.bench.timing import Runner, Timing, interleave

_CHECKED_STEPS = 2


class Field:
    """One model's starting weights and gradients, from which each contender gets its own copy of the weights.

    At each step, a new choice of `idle_count` weights has no gradient. It is the same for every contender.
    """

    def __init__(
        self,
        shapes: Shapes,
        device: torch.device,
        place: Callable[[Tensor], Tensor] | None = None,
        idle_count: int = 0,
    ) -> None:
        self.size, self._idle_count = sum(map(math.prod, shapes)), idle_count
        self._start = models.random_tensors(shapes, 0.05, device, seed=0)
        self._grads = models.random_tensors(shapes, 0.01, device, seed=1)
        if place is not None:
            self._start, self._grads = list(map(place, self._start)), list(map(place, self._grads))
        self._pools: dict[torch.dtype, list[list[Tensor]]] = {}

    def enter(self, name: str, contender: Contender) -> Runner:
        """A warmed-up runner. Raises if it is a peer that does not reach the weights that we do."""
        runner, weights = self._warm(contender.make, contender.dtype)
        if contender.twin is not None:
            _, expected = self._warm(contender.twin, contender.dtype)
            with torch.no_grad():
                apart, moved = _distance(weights(), expected()), _distance(self._start, expected())
            if not apart < contender.tolerance * moved:
                raise RuntimeError(
                    f"{name} ends {apart:.3g} away from our weights, which moved by {moved:.3g}."
                )
        return runner

    def _warm(self, make: Maker, dtype: torch.dtype) -> tuple[Runner, Callable[[], Sequence[Tensor]]]:
        weights = [weight.to(dtype, copy=True).requires_grad_() for weight in self._start]
        if dtype not in self._pools:
            self._pools[dtype] = [[grad.to(dtype, copy=True) for grad in self._grads] for _ in range(2)]
        optimizer, pools, chooser = make(weights), itertools.cycle(self._pools[dtype]), random.Random(0)

        def prepare() -> None:
            """As after a backward pass, the gradients are freshly written, and not where they last were."""
            for weight, grad, values in zip(weights, next(pools), self._grads, strict=True):
                weight.grad = grad.copy_(values)
            for weight in chooser.sample(weights, self._idle_count):
                weight.grad = None

        for _ in range(_CHECKED_STEPS):
            prepare()
            optimizer.step()
        return Runner(optimizer.step, prepare), getattr(optimizer, "weights", lambda: weights)


def _distance(some: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(one - other) for one, other in zip(some, others, strict=True)]
    return math.hypot(*(float(getattr(norm, "full_tensor", norm.clone)()) for norm in norms))


class Session:
    """Runs cases on one device.

    Attributes:
        notes: Why a peer was left out.
    """

    def __init__(
        self, device: torch.device, rounds: int, *, compiled: bool, baseline: ModuleType | None = None
    ) -> None:
        self.device, self.rounds, self.compiled, self.baseline = device, rounds, compiled, baseline
        self.notes: set[str] = set()

    def model(self, name: str) -> Iterator[Row]:
        field = Field(models.SHAPES[name](), self.device)
        for suite in targets.SUITES:
            timings = self.race(field, ["copy", *names_in(suite)])
            for row in compared(name, suite, timings, self.device):
                for key, contender in (("gb_per_s", row["ours"]), ("copy_gb_per_s", "copy")):
                    moved = field.size * (CONTENDERS[contender].bytes_moved or 0)
                    row[key] = moved / timings[contender].wall_ms / 1e6
                yield row
        if self.baseline is not None:
            yield from self._against_baseline(name, field, self.baseline)

    def _against_baseline(self, case: str, field: Field, baseline: ModuleType) -> Iterator[Row]:
        for comparison in targets.NO_SLOWER:
            name, contender = comparison.ours, CONTENDERS[comparison.ours]
            runners = {name: field.enter(name, contender)}
            runners[targets.BASELINE] = field.enter(name, contender._replace(make=rebuilt(name, baseline)))
            timings = interleave(runners, self.device, 2 * self.rounds)
            yield from compared(f"{case}, against the baseline", [comparison], timings, self.device)

    def int8(self) -> Iterator[Row]:
        """State in fewer bits, beside float32 state and the other libraries that have it."""
        for name in ("resnet50", "bert-base"):
            timings = self.race(Field(models.SHAPES[name](), self.device), names_in(targets.INT8))
            yield from compared(f"state in fewer bits, {name}", targets.INT8, timings, self.device)

    def experts(self) -> Iterator[Row]:
        """As in a mixture of experts, another half of the weights has gradients at each step."""
        field = Field([(4096,)] * 400, self.device, idle_count=200)
        runners = self._runners(field, names_in([targets.EXPERTS]))
        timings = interleave(runners, self.device, 20 * self.rounds)
        yield from compared(
            "another half of 400 tensors at each step", [targets.EXPERTS], timings, self.device
        )

    def overhead(self) -> Iterator[Row]:
        timings = self.race(Field([(64,)] * 2000, self.device), names_in([targets.OVERHEAD]))
        yield from compared("2,000 tensors of 64 elements", [targets.OVERHEAD], timings, self.device)

    def scaling(self) -> Iterator[Row]:
        ours, (tenth,) = targets.TENFOLD.ours, targets.TENFOLD.peers
        count, size = 32, 1 << 18
        for case, shapes in (("tensors", [(size,)] * 10 * count), ("elements", [(10 * size,)] * count)):
            fields = {tenth: Field([(size,)] * count, self.device), ours: Field(shapes, self.device)}
            runners = {name: field.enter(ours, CONTENDERS[ours]) for name, field in fields.items()}
            timings = interleave(runners, self.device, self.rounds)
            yield from compared(f"ten times the {case}", [targets.TENFOLD], timings, self.device)

    def training(self) -> Iterator[Row]:
        for case, build in (("LeNet", models.lenet), ("a small transformer", models.transformer)):
            runners = {}
            for name in names_in([targets.WHOLE_STEP]):
                optimizer, backward = self._trainee(build, CONTENDERS[name].make)
                runners[name] = Runner(partial(_both, backward, optimizer.step))
            timings = interleave(runners, self.device, 10 * self.rounds)
            yield from compared(f"training step of {case}", [targets.WHOLE_STEP], timings, self.device)

    def noise(self) -> Iterator[Row]:
        ours, (plain,) = targets.NOISE_SCALE.ours, targets.NOISE_SCALE.peers
        for passes, size in ((8, 512), (4, 128)):
            model, batch = models.lenet(size)
            update = partial(_accumulate, model.to(self.device), batch.to(self.device), passes)
            step = ls.LAMB(model.parameters(), lr=1e-3).step
            noises = {ours: ls.NoiseScale(model), plain: None}
            runners = {
                name: Runner(partial(_both, partial(update, noise), step)) for name, noise in noises.items()
            }
            timings = interleave(runners, self.device, 6 * self.rounds)
            yield from compared(
                f"LeNet, {passes} micro-batches of {size}", [targets.NOISE_SCALE], timings, self.device
            )

    def share(self) -> Iterator[Row]:
        runners: dict[str, Runner] = {}
        rest = "forward and backward"
        for name in names_in([targets.SHARE_OF_STEP]):
            if trainee := self._attempt(name, partial(self._trainee, models.resnet50, CONTENDERS[name].make)):
                optimizer, backward = trainee
                runners |= {name: Runner(optimizer.step, backward), rest: Runner(backward)}
        timings = interleave(runners, self.device, max(1, self.rounds // 2), fixed=True)
        for row in compared(
            "within a ResNet-50 training step, batch 2", [targets.SHARE_OF_STEP], timings, self.device
        ):
            shares = {
                side: row[f"{side}_ms"] / (row[f"{side}_ms"] + timings[rest].wall_ms)
                for side in ("ours", "peer")
            }
            yield row | {"ours_share": shares["ours"], "peer_share": shares["peer"]}

    def sharded(self, name: str) -> Iterator[Row]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        place = partial(distribute_tensor, device_mesh=mesh, placements=[Shard(0)], src_data_rank=None)
        field = Field(models.SHAPES[name](), self.device, place)
        runners = self._runners(field, names_in([targets.SHARDED]))
        runners = {
            key: Runner(step, partial(_both, prepare, dist.barrier))
            for key, (step, prepare) in runners.items()
        }
        timings = interleave(runners, self.device, self.rounds, fixed=True)
        yield from compared(f"{name} on {mesh.size()} ranks", [targets.SHARDED], timings, self.device)

    def _trainee(
        self, build: Callable[[], tuple[nn.Module, Tensor]], make: Maker
    ) -> tuple[Any, Callable[[], None]]:
        torch.manual_seed(0)
        model, batch = (part.to(self.device) for part in build())
        optimizer = make(list(model.parameters()))  # type: ignore[union-attr]
        with torch.no_grad():
            wanted = torch.randn_like(model(batch))  # type: ignore[operator]

        def backward() -> None:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), wanted).backward()  # type: ignore[operator]

        return optimizer, backward

    def race(self, field: Field, names: Sequence[str]) -> dict[str, Timing]:
        return interleave(self._runners(field, names), self.device, self.rounds)

    def _runners(self, field: Field, names: Sequence[str]) -> dict[str, Runner]:
        runners = {}
        for name in names:
            if CONTENDERS[name].compiles and not self.compiled:
                self.notes.add(
                    "Peers under torch.compile and jax.jit take minutes to compile: add them with --compiled."
                )
            elif runner := self._attempt(name, partial(field.enter, name, CONTENDERS[name])):
                runners[name] = runner
        return runners

    def _attempt(self, name: str, enter: Callable[[], Any]) -> Any:
        """None, and a note, for a peer that is missing or fails. A failure of ours ends the run."""
        try:
            return enter()
        except Exception as error:
            if CONTENDERS[name].twin is None:
                raise
            cause = str(error).strip().partition("\n")[0][:200]
            self.notes.add(f"Left out {name}: {cause}")
            return None


def names_in(comparisons: Sequence[Comparison]) -> list[str]:
    return list(
        dict.fromkeys(name for comparison in comparisons for name in (comparison.ours, *comparison.peers))
    )


def _accumulate(model: nn.Module, batch: Tensor, passes: int, noise: ls.NoiseScale | None) -> None:
    model.zero_grad()
    for turn in range(1, passes + 1):
        loss = model(batch).logsumexp(1).square().mean() / passes
        with noise.measure(len(batch), last=turn == passes) if noise else nullcontext():
            loss.backward()


def _both(first: Callable[[], Any], second: Callable[[], Any]) -> None:
    first()
    second()
