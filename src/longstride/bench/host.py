"""The host's share of a step on the Triton back end, measured without a GPU.

The process runs under TRITON_INTERPRET=1, so the back end takes CPU tensors. Kernel launches, matrix products and
replays of CUDA graphs are counted and not run. What remains to be timed is the checks, the learning rates and the
upload.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

import longstride as ls
from longstride import _cuda_graphs, _torch
from longstride.bench import models, targets
from longstride.bench.contenders import CONTENDERS
from longstride.bench.session import Row, Session
from longstride.bench.timing import Runner, interleave
from longstride.optim.muon import stage
from longstride.step.matrices import rounds

_CASE = "host time of the Triton path under a schedule, on resnet50 or for Muon on GPT-2 small's matrices"


class _Empty(torch.optim.Optimizer):
    """Shows the time that torch spends on any optimizer's step."""

    def step(self, closure: Any = None) -> Any:
        return None


def measure(session: Session) -> Iterator[Row]:
    if find_spec("triton") is None:
        session.notes.add("Left out the case 'host': Triton is not installed.")
        return
    with _counted_and_not_run() as counts:
        for name, most_launches in targets.LAUNCHES.items():
            shapes = (
                models.MATRICES["cuda"]["GPT-2 small"] if name == "Muon" else models.SHAPES["resnet50"]
            )()
            ours = _runner(CONTENDERS[name].make, shapes)
            runners = {name: ours, targets.EMPTY: _runner(lambda weights, **_: _Empty(weights, {}), shapes)}
            timings = interleave(runners, session.device, 40 * session.rounds, fixed=True)
            ours.prepare()
            counts.clear()
            with _counting_operations(counts):
                ours.step()
            (row,) = session.rows(_CASE, [targets.Comparison(name, (targets.EMPTY,))], timings)
            row |= {"launches": counts["launches"], "most_launches": most_launches}
            yield row | {"uploads": counts["uploads"], "most_uploads": targets.UPLOADS}


def _runner(make: Any, shapes: models.Shapes) -> Runner:
    grad_buffers = [[torch.empty(shape) for shape in shapes] for _ in range(2)]
    weights = [torch.empty(shape, requires_grad=True) for shape in shapes]
    optimizer = make(weights, lr=ls.schedules.cosine(0.1, 0.0, steps=100_000), backend="triton")
    turns = itertools.cycle(grad_buffers)

    def prepare() -> None:
        for weight, grad in zip(weights, next(turns), strict=True):
            weight.grad = grad

    return Runner(optimizer.step, prepare)


@contextmanager
def _counted_and_not_run() -> Iterator[Counter[str]]:
    from triton.runtime.interpreter import InterpretedFunction

    def launch(*arguments: Any, **options: Any) -> Any:
        """Count a launch, and return a stand-in for the compiled kernel, which calls this function on any grid."""
        counts["launches"] += 1
        return compiled

    def product(*operands: torch.Tensor, **options: Any) -> torch.Tensor:
        launch()
        return operands[-1].new_empty(*operands[-2].shape[:2], operands[-1].size(2))

    counts: Counter[str] = Counter()
    compiled: Any = defaultdict(lambda: launch)
    stand_ins = [
        patch.object(InterpretedFunction, "run", launch),
        patch.multiple(torch, bmm=product, baddbmm=product),
        patch.object(_cuda_graphs, "has_graphs", lambda device: True),
        patch.object(_cuda_graphs.Pool, "capture", lambda pool, work: launch),
        # Without their entries for the CPU, these tables give a GPU's sizes.
        patch.dict(rounds._LARGEST_ROUND, clear=True),
        patch.dict(stage._AT_ONCE, clear=True),
    ]
    with ExitStack() as stack:
        for each in stand_ins:
            stack.enter_context(each)  # type: ignore[arg-type]
        yield counts


def _counting_operations(counts: Counter[str]) -> Any:
    """A mode that counts torch's own kernels too. An upload is a copy into the plan's buffer, from a new source."""

    class Counting(_torch.dispatch_mode()):  # type: ignore[misc]
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, is_of_buffer = (
                function.overloadpacket.__name__,
                getattr(args[0], "dtype", None) == torch.float64,
            )
            if is_of_buffer and name in ("clone", "copy_"):
                counts["uploads"] += name == "copy_"
            elif not (function.is_view or "empty" in name or "record_function" in name):
                counts["launches"] += 1
            return function(*args, **kwargs or {})

    return Counting()
