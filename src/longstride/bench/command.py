"""The `bench` command: starts the worker processes and gathers what they measure."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from longstride import _signals
from longstride._messages import unknown
from longstride.bench import report
from longstride.bench.models import SHAPES

_MODELS = ["resnet50", "efficientnet-b0", "bert-base"]
_OTHERS = [
    "muon",
    "int8",
    "host",
    "experts",
    "overhead",
    "scaling",
    "training",
    "noise",
    "share",
    "trainer",
    "first-step",
]


def bench(
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write every figure.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the chart, as PNG or SVG.")
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"Run only this; repeatable. One of {', '.join([*SHAPES, *_OTHERS])}."
        ),
    ] = None,
    threads: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, help="Repeatable. By default 1 and all the cores.")
    ] = None,
    processes: Annotated[int, typer.Option(metavar="N", min=1, help="Repeat in this many processes.")] = 3,
    rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="The fewest timed steps of each optimizer.")
    ] = 5,
    compiled: Annotated[
        bool | None, typer.Option(help="Add timm under torch.compile, and optax. By default only on a GPU.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="By default the GPU, if any.")
    ] = None,
    nproc: Annotated[
        int, typer.Option(metavar="N", min=1, help="Time LAMB, or the case muon, over N ranks.")
    ] = 1,
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Also time the version of the package longstride that is in FOLDER."
        ),
    ] = None,
) -> None:
    """Time our optimizer steps beside the peers'."""
    device = device or ("cuda" if torch.cuda.device_count() >= nproc else "cpu")
    cases = case or _MODELS + _OTHERS * (nproc == 1)
    _check(cases, device, nproc, json_file, plot)
    if baseline and not (baseline / "longstride" / "__init__.py").is_file():
        raise ValueError(
            f"--baseline takes a folder that holds the package longstride, and {baseline} does not."
        )
    if baseline and (nproc > 1 or {*SHAPES, "host"}.isdisjoint(cases)):
        raise ValueError(f"--baseline applies to the cases {', '.join(SHAPES)} and host, in one process.")
    cores = max(1, torch.get_num_threads() // nproc)
    counts = threads or (sorted({1, cores}) if device == "cpu" and nproc == 1 else [cores])
    request = {
        "device": device,
        "rounds": rounds,
        "compiled": device == "cuda" if compiled is None else compiled,
        "cases": [name for name in cases if name not in ("host", "first-step")],
        "baseline": baseline and str(baseline.resolve()),
        "sharded": nproc > 1,
    }
    outcomes = []
    for process in range(processes if request["cases"] else 0):
        for count in counts:
            print(f"Process {process + 1} of {processes}, {count} thread(s)...", file=sys.stderr, flush=True)
            outcomes.append(_work(request | {"threads": count}, nproc))
    for _ in range(processes if "host" in cases else 0):
        on_host = request | {"cases": ["host"], "device": "cpu", "threads": 1}
        outcomes.append(_work(on_host, 1, {"TRITON_INTERPRET": "1"}))
    results = report.summarise(outcomes, device)
    if "first-step" in cases:
        with tempfile.TemporaryDirectory() as cache:
            first, caches = (
                request | {"threads": cores, "first_step": True},
                {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache},
            )
            results["first_step_seconds"] = {
                state: _work(first, 1, caches)["seconds"] for state in ("cold", "warm")
            }
    report.show(results)
    if json_file:
        json_file.write_text(json.dumps(results, indent=1) + "\n")
    if plot:
        report.draw(results, plot)


def _check(cases: list[str], device: str, nproc: int, json_file: Path | None, plot: Path | None) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    known = [*SHAPES, *(_OTHERS if nproc == 1 else ["muon"])]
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
        raise ValueError(
            f"--plot draws the cases {', '.join(SHAPES)} in one process, and none of them is being run."
        )


def _work(request: dict[str, Any], nproc: int, environment: dict[str, str] | None = None) -> dict[str, Any]:
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={nproc}",
    ]
    with _signals.deferred() as stop, tempfile.TemporaryDirectory() as folder:
        output, log = Path(folder, "outcome.json"), Path(folder, "log.txt")
        worker = ["-m", "longstride.bench.worker", json.dumps(request), str(output)]
        with (
            log.open("wb") as printed,
            subprocess.Popen(
                [sys.executable, *torchrun * (nproc > 1), *worker],
                env=os.environ | (environment or {}),
                stdout=subprocess.DEVNULL,
                stderr=printed,
            ) as process,
        ):
            # Seldom, so as not to disturb the timings.
            while process.poll() is None and not stop.signal_number:
                time.sleep(0.25)
            process.terminate()
        if stop.signal_number:
            return {}  # Leaving the block raises.
        if process.returncode:
            cause = log.read_text(errors="replace").strip()[-2000:]
            cause = cause or "No message: it may have run out of memory. Try fewer --case."
            raise ValueError(f"A benchmark process ended with status {process.returncode}.\n{cause}")
        return json.loads(output.read_text())
