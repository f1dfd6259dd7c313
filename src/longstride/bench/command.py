"""The `bench` command, which runs the cases in new processes and gathers what they measure."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import torch
from typer import Option

from longstride._messages import unknown
from longstride.bench import report
from longstride.bench.cases import CASES, CASES_ON_RANKS
from longstride.bench.contenders import UsersLAMB
from longstride.bench.models import SHAPES
from longstride.bench.session import Session
from longstride.train.distributed.joining import join_ranks
from longstride.train.distributed.launch import launch, run_processes
from longstride.train.support.errors import Interrupted
from longstride.train.support.signals import stopped_by

_TIMEOUT_SECONDS = 1800
_CASE_NAMES = [*CASES, "exchange", "first-step"]
_DEFAULT_MODELS = ["resnet50", "efficientnet-b0", "bert-base"]
# Tokenising downloads a tokenizer, so it runs only if it is named.
_OTHER_DEFAULTS = [name for name in _CASE_NAMES if name not in (*SHAPES, "tokenising")]


def bench(
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Also write every figure.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw the chart, as PNG or SVG.")] = None,
    case: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Run only this; repeatable. One of {', '.join(_CASE_NAMES)}."),
    ] = None,
    threads: Annotated[
        list[int] | None, Option(metavar="N", min=1, help="Repeatable. By default 1 and all the cores.")
    ] = None,
    processes: Annotated[int, Option(metavar="N", min=1, help="Repeat in this many processes.")] = 3,
    rounds: Annotated[int, Option(metavar="N", min=1, help="The fewest timed steps of each optimizer.")] = 5,
    compiled: Annotated[
        bool | None, Option(help="Add timm under torch.compile, and optax. By default only on a GPU.")
    ] = None,
    device: Annotated[str | None, Option(metavar="cpu|cuda", help="By default the GPU, if any.")] = None,
    nproc: Annotated[
        int, Option(metavar="N", min=1, help="Time LAMB, or the case muon, zero or exchange, over N ranks.")
    ] = 1,
) -> None:
    """Time our optimizer steps and our trainer against other libraries."""
    device = device or ("cuda" if torch.cuda.device_count() >= nproc else "cpu")
    cases = case or _DEFAULT_MODELS + (_OTHER_DEFAULTS if nproc == 1 else [])
    _check(cases, device, nproc, json_file, plot)
    cores = max(1, torch.get_num_threads() // nproc)
    thread_counts = threads or (sorted({1, cores}) if device == "cpu" and nproc == 1 else [cores])
    session = Session(torch.device(device), rounds, device == "cuda" if compiled is None else compiled)

    outcomes = []
    # These cases need processes of their own, with other environment variables.
    apart = {"host", "first-step"} | ({"exchange"} if nproc == 1 else set())
    if together := [name for name in cases if name not in apart]:
        for process in range(1, processes + 1):
            for count in thread_counts:
                print(f"Process {process} of {processes}, {count} thread(s)...", file=sys.stderr, flush=True)
                work = partial(measure, together, session, count, on_ranks=nproc > 1)
                outcomes.append(_in_new_process(work, nproc))
    if "host" in cases:
        work = partial(measure, ["host"], Session(torch.device("cpu"), rounds), 1)
        outcomes += [_in_new_process(work, TRITON_INTERPRET="1") for _ in range(processes)]
    if "exchange" in cases and nproc == 1:
        work = partial(measure, ["exchange"], Session(torch.device("cpu"), rounds), 1, on_ranks=True)
        outcomes += [_in_new_process(work, nproc=2) for _ in range(processes)]
    results = report.summarise(outcomes, device)
    if "first-step" in cases:
        first_step = partial(_time_first_step, session.device, cores)
        # The first process finds the compilers' caches empty, and the second finds them filled.
        with tempfile.TemporaryDirectory() as cache:
            cold = _in_new_process(first_step, NUMBA_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
            warm = _in_new_process(first_step, NUMBA_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        results["first_step_seconds"] = {"cold": cold, "warm": warm}
    report.show(results)
    if json_file:
        json_file.write_text(json.dumps(results, indent=1) + "\n")
    if plot:
        report.draw(results, plot)


def _check(cases: list[str], device: str, nproc: int, json_file: Path | None, plot: Path | None) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    known = _CASE_NAMES if nproc == 1 else list(CASES_ON_RANKS)
    for name in cases:
        if name not in known:
            raise ValueError(unknown("case", name, known))
    if device not in ("cpu", "cuda"):
        raise ValueError(unknown("device", device, ("cpu", "cuda")))
    if device == "cuda" and torch.cuda.device_count() < nproc:
        raise ValueError(f"This needs {nproc} CUDA device(s), and torch sees {torch.cuda.device_count()}.")
    for path in filter(None, (json_file, plot)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}: give a file in a folder that exists and is writable.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, not {plot.name}.")
    if plot and (nproc > 1 or SHAPES.keys().isdisjoint(cases)):
        raise ValueError(f"--plot needs one of the cases {', '.join(SHAPES)}, run in one process.")


def _in_new_process(work: Callable[[], Any], /, nproc: int = 1, **environment: str) -> Any:
    try:
        return launch(work, nproc) if nproc > 1 else run_processes(work, [environment], "Benchmark process")
    except Interrupted as error:  # Its message is about saving and resuming a run.
        raise Interrupted(f"{stopped_by(error.signal_number)}.", error.signal_number) from None


def measure(names: list[str], session: Session, threads: int, on_ranks: bool = False) -> dict[str, Any]:
    """Run the cases with these names in this process, and return their rows and notes."""
    ranks = join_ranks(session.device.type, _TIMEOUT_SECONDS) if on_ranks else nullcontext()
    # The standard output is for the report alone.
    with ranks as cluster, redirect_stdout(sys.stderr):
        if cluster is not None:
            session.cluster, session.device = cluster, cluster.device
        _use_threads(threads, pin=session.device.type == "cpu" and not on_ranks)
        rows = [row for name in names for row in (CASES_ON_RANKS if on_ranks else CASES)[name](session)]
    return {"rows": rows, "notes": sorted(session.notes)}


def _time_first_step(device: torch.device, threads: int) -> float:
    _use_threads(threads, pin=device.type == "cpu")
    weights = [torch.ones(shape, device=device) for shape in SHAPES["lenet"]()]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = UsersLAMB(weights, lr=1e-3)
    start = perf_counter()
    optimizer.step()
    return perf_counter() - start


def _use_threads(threads: int, *, pin: bool) -> None:
    torch.set_num_threads(threads)
    if pin and threads == 1 and hasattr(os, "sched_setaffinity"):
        # JAX takes its number of threads from the cores that the process may use.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
