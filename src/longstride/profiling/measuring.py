"""Takes a few updates with the trainer's own loop: some to warm up, some timed, one traced and one counted."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, record_function

from longstride.profiling import resident, trace
from longstride.profiling.counting import OperatorCounter
from longstride.profiling.trace import DATA, EXCHANGE, OPTIMIZER, PASSES
from longstride.train import loop
from longstride.train.data.batches import MicroBatch
from longstride.train.distributed.memory import peak_resident_bytes
from longstride.train.objective.dry_run.examples import take
from longstride.train.run import Run
from longstride.train.support.storage import writing

_WARM_UP_UPDATES, _MOST_SKIPPED = 2, 20
_FEWEST_TIMED, _MOST_TIMED, _SECONDS_WANTED = 3, 50, 2.0

# NVIDIA's and AMD's figures for dense 16-bit products, in TFLOP/s. The first name that a card's name contains counts.
_PEAKS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "V100": 125,
    "T4": 65,
    "MI300X": 1307,
}


@dataclass
class Profile:
    """What one update takes on rank 0.

    Attributes:
        seconds: By phase. The exchange is the time that the rank waits for collectives, and is None if pretended.
        memory_bytes: By holder, at the moment when the tensors take the most memory.
        process_bytes: The most that torch has reserved on a GPU, or else the process's peak resident memory.
        device_bytes: The GPU's whole memory.
        mfu: The model's FLOPs each second, as a share of the card's peak. None if the card is not known.
    """

    device: str
    world_size: int
    is_pretended: bool
    timed_updates: int
    weights: int
    seconds: dict[str, Any]
    bytes_sent: int
    flops: int
    mfu: float | None
    memory_bytes: dict[str, int]
    process_bytes: int
    device_bytes: int | None

    @property
    def seconds_per_update(self) -> float:
        return sum(filter(None, self.seconds.values()))


def peak_flops(card: str) -> float | None:
    return next((1e12 * peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", card)), None)


def measure(run: Run, trace_file: Path, *, is_pretended: bool) -> Profile:
    """Every rank calls this, and rank 0 writes the trace."""
    cluster, device, is_gpu = run.cluster, run.cluster.device, run.cluster.device.type == "cuda"
    with closing(loop.updates(run, is_logged=lambda _: False)) as updates:
        timer = _PhaseTimer(run, updates)
        while _is_warming_up(run):
            timer.take_update()
        last = sum(timer.read()[-1].values())
        for _ in range(cluster.broadcast(min(max(int(_SECONDS_WANTED / last), _FEWEST_TIMED), _MOST_TIMED))):
            timer.take_update()
        timed = timer.read()
        process_bytes = torch.cuda.max_memory_reserved(device) if is_gpu else peak_resident_bytes()

        # A replayed graph shows neither its allocations nor its operators, so the remaining updates are eager. The
        # first eager update is not measured, because it begins with what the graphs have left behind.
        if run.passes.replayer.has_replayed:
            run.passes.replayer.close()
            timer.take_update()
        held = resident.Resident(run)
        traced, traced_seconds = _trace_update(timer, trace_file)
        counter = _count_update(timer, run)

    seconds: dict[str, Any] = {
        phase: median(each[phase] for each in timed) for phase in (DATA, PASSES, OPTIMIZER)
    }
    waits = {
        phase: seconds[phase] * min(1, traced.seconds_waiting(phase) / traced_seconds[phase])
        for phase in (PASSES, OPTIMIZER)
    }
    seconds = {
        DATA: seconds[DATA],
        PASSES: seconds[PASSES] - waits[PASSES],
        EXCHANGE: None if is_pretended else sum(waits.values()),
        OPTIMIZER: seconds[OPTIMIZER] - waits[OPTIMIZER],
    }
    card = torch.cuda.get_device_name(device) if is_gpu else device.type
    peak = peak_flops(card)
    return Profile(
        device=card,
        world_size=cluster.world_size,
        is_pretended=is_pretended,
        timed_updates=len(timed),
        weights=sum(param.numel() for param in run.passes.task.parameters()),
        seconds=seconds,
        bytes_sent=round(counter.bytes_sent),
        flops=round(counter.flops),
        mfu=peak and counter.flops / sum(filter(None, seconds.values())) / peak,
        memory_bytes=held.bytes_at_peak(traced, timer.gradient_bytes),
        process_bytes=process_bytes,
        device_bytes=torch.cuda.get_device_properties(device).total_memory if is_gpu else None,
    )


def _is_warming_up(run: Run) -> bool:
    """Loss scaling skips a run's first updates, and a skipped step takes neither time nor memory for state."""
    applied = run.updater.applied_updates(run.progress.step)
    lacks_steps = applied < _WARM_UP_UPDATES and run.progress.step < _MOST_SKIPPED
    return lacks_steps or run.passes.replayer.is_warming_up


class _PhaseTimer:
    """Takes updates, and notes when each phase begins. On a GPU the marks are events, so the host never waits.

    Attributes:
        counter: While this is set, it counts the FLOPs of the passes.
        gradient_bytes: The size of the memory of the last update's gradients, by its address.
    """

    def __init__(self, run: Run, updates: Iterator[Any]) -> None:
        self.run, self._updates, self._compute_gradients = run, updates, run.passes.compute_gradients
        self.counter: OperatorCounter | None = None
        self.gradient_bytes: dict[int, int] = {}
        self.notes_gradients = False
        self._marks: list[list[tuple[str, Any]]] = []
        self._label: Any = None

    def take_update(self) -> None:
        self._marks.append([])
        self._begin(OPTIMIZER)
        with patch.object(self.run.passes, "compute_gradients", self._timed_passes):
            next(self._updates)
        self._begin("")

    def read(self) -> list[dict[str, float]]:
        """Return the seconds in each phase for the updates since the last call. This waits for the device."""
        device = self.run.cluster.device
        torch.get_device_module(device).synchronize(device)
        updates = [dict.fromkeys((DATA, PASSES, OPTIMIZER), 0.0) for _ in self._marks]
        for seconds, marks in zip(updates, self._marks, strict=True):
            for (phase, start), (_, end) in pairwise(marks):
                seconds[phase] += start.elapsed_time(end) / 1e3 if device.type == "cuda" else end - start
        self._marks = []
        return updates

    def _timed_passes(self, batches: Iterator[MicroBatch], step: int) -> None:
        self._begin(PASSES)
        with nullcontext() if self.counter is None else self.counter.counting_flops(True):
            self._compute_gradients(self._timed_batches(batches), step)
        if self.notes_gradients:
            self.gradient_bytes = resident.storages(param.grad for param in self.run.passes.task.parameters())
        self._begin(OPTIMIZER)

    def _timed_batches(self, batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        while True:
            self._begin(DATA)
            batch = next(batches)
            self._begin(PASSES)
            yield batch if self.counter is None else self._for_counting(batch, self.counter)

    def _for_counting(self, batch: MicroBatch, counter: OperatorCounter) -> MicroBatch:
        """Counting runs a compiled model eagerly, which takes more memory. So two examples stand for all."""
        examples = batch.spec.examples
        is_cut = self.run.recipe.compile and not self.run.passes.joins_micro_batches and examples > 2
        counter.flops_multiple = examples / 2 if is_cut else float(examples > 0)
        return MicroBatch(*take(batch[:2], range(2)), batch.spec) if is_cut else batch  # type: ignore[call-arg]

    def _begin(self, phase: str) -> None:
        if self._label is not None:
            self._label.__exit__(None, None, None)
        self._label = record_function(trace.LABEL + phase).__enter__() if phase else None
        if self.run.cluster.device.type == "cuda":
            now: Any = torch.cuda.Event(enable_timing=True)
            now.record()
        else:
            now = time.perf_counter()
        self._marks[-1].append((phase, now))


def _trace_update(timer: _PhaseTimer, path: Path) -> tuple[trace.Trace, dict[str, float]]:
    """Return the trace of an update, and the seconds in each of its phases.

    Every rank is traced, so that no rank is quicker than the others. Only rank 0's trace is kept.
    """
    cluster = timer.run.cluster
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cluster.device.type == "cuda" else [])]
    with (
        _without_native_logs(),
        torch.profiler.profile(activities=activities, profile_memory=True) as profiler,
    ):
        cluster.sum([0.0])  # The ranks take different times to start their profilers.
        with patch.object(timer, "notes_gradients", True):
            timer.take_update()
        seconds = timer.read()[-1]
    with cluster.fail_on_all_ranks():
        if not cluster.is_main:
            return trace.Trace([], cluster.device), seconds
        with writing(path), _without_native_logs():
            path.write_text("")  # torch would only log that it cannot write the file.
            profiler.export_chrome_trace(str(path))
        return trace.Trace.read(path, cluster.device), seconds


@contextmanager
def _without_native_logs() -> Iterator[None]:
    """torch's profiler writes its own progress to the standard error, and calls the lack of a GPU an error."""
    sys.stderr.flush()
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


def _count_update(timer: _PhaseTimer, run: Run) -> OperatorCounter:
    strategy = run.passes.strategy
    counter, micro_batch = OperatorCounter(run.cluster), strategy.micro_batch

    @contextmanager
    def counted_micro_batch(spec: Any, *, may_reduce: bool = True) -> Iterator[None]:
        # A pass that may not reduce is a coupled loss's first forward pass, which will be repeated.
        with micro_batch(spec, may_reduce=may_reduce), counter.counting_flops(may_reduce):
            yield

    timer.counter = counter
    with (
        patch.object(strategy, "micro_batch", counted_micro_batch),
        torch.compiler.set_stance("force_eager"),
        counter,
    ):
        timer.take_update()
    return counter
