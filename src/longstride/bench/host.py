"""The host's share of a step on the Triton back end, measured without a GPU.

The process runs under TRITON_INTERPRET=1, so the back end takes CPU tensors. Each launch is counted in place of
being run, which leaves the checks, the rates and the upload to be timed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

import longstride as ls
from longstride.bench import models, targets
from longstride.bench.contenders import rebuilt
from longstride.bench.rows import Row, compared
from longstride.bench.timing import Runner, interleave

_CASE = "host time of the Triton path, resnet50 under a schedule"
_CPU = torch.device("cpu")


class _Empty(torch.optim.Optimizer):
    """What torch spends on any optimizer's step."""

    def step(self, closure: Any = None) -> Any:
        return None


def measure(rounds: int, baseline: ModuleType | None) -> Iterator[Row]:
    from triton.runtime.interpreter import InterpretedFunction

    shapes = models.SHAPES["resnet50"]()
    launches: list[Any] = []
    pools = [[torch.empty(shape) for shape in shapes] for _ in range(2)]

    def runner(package: Any, name: str | None) -> Runner:
        weights, turns = [torch.empty(shape, requires_grad=True) for shape in shapes], itertools.cycle(pools)
        schedule = package.schedules.cosine(0.1, 0.0, steps=100_000)
        optimizer = (
            rebuilt(name, package)(weights, lr=schedule, backend="triton") if name else _Empty(weights, {})
        )

        def prepare() -> None:
            launches.clear()
            for weight, grad in zip(weights, next(turns), strict=True):
                weight.grad = grad

        for _ in range(2):
            prepare()
            optimizer.step()
        return Runner(optimizer.step, prepare)

    def launch(*arguments: Any, **options: Any) -> Any:
        """Returns what stands for a compiled kernel, which on any grid is this function again."""
        launches.append(None)
        return compiled

    compiled: Any = defaultdict(lambda: launch)
    with patch.object(InterpretedFunction, "run", launch):
        for name, most_launches in targets.LAUNCHES.items():
            comparisons = targets.host_time(name)
            runners = {name: runner(ls, name), targets.EMPTY: runner(ls, None)}
            if baseline is not None:
                runners[targets.BASELINE] = runner(baseline, name)
            timings = interleave(runners, _CPU, 40 * rounds, fixed=True)
            runners[name].prepare()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                runners[name].step()
            # An upload is a copy into the plan's buffer. Other copies are part of a larger operation.
            copies = [event for event in profile.events() or () if event.name == "aten::copy_"]
            uploads = sum(not event.cpu_parent.name.startswith("aten::") for event in copies)
            counts = {"launches": len(launches), "most_launches": most_launches}
            counts |= {"uploads": uploads, "most_uploads": targets.UPLOADS}
            yield from (row | counts for row in compared(_CASE, comparisons, timings, _CPU))
