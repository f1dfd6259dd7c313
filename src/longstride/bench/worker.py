"""One process of the benchmark: `python -m longstride.bench.worker REQUEST OUTPUT`, both in JSON."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

import longstride as ls
from longstride.bench import baseline, host, muon
from longstride.bench.cases import Session
from longstride.bench.models import SHAPES
from longstride.bench.rows import Row


def _first_step(device: torch.device) -> dict[str, Any]:
    weights = [torch.ones(shape, device=device) for shape in SHAPES["lenet"]()]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = ls.LAMB(weights, lr=1e-3)
    start = perf_counter()
    optimizer.step()
    return {"seconds": perf_counter() - start}


def _measure(request: dict[str, Any], device: torch.device, scratch: Path) -> dict[str, Any]:
    other = request["baseline"] and baseline.load(Path(request["baseline"]), scratch)
    session = Session(device, request["rounds"], compiled=request["compiled"], baseline=other)
    rows: list[Row] = []
    for case in request["cases"]:
        if case == "muon":
            rows += muon.on_ranks(session) if dist.is_initialized() else muon.alone(session)
        elif dist.is_initialized():
            rows += session.sharded(case)
        elif case == "host" and find_spec("triton") is None:
            session.notes.add("Left out the case 'host': Triton is not installed.")
        elif case == "host":
            rows += host.measure(request["rounds"], other)
        elif case == "trainer":
            from longstride.bench import trainer

            rows += trainer.measure(device, request["rounds"])
        else:
            rows += session.model(case) if case in SHAPES else getattr(session, case)()
    return {"rows": rows, "notes": sorted(session.notes)}


def main(request: dict[str, Any], output: Path) -> None:
    device = torch.device(request["device"])
    torch.set_num_threads(request["threads"])
    if request.get("sharded"):
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    elif device.type == "cpu" and request["threads"] == 1 and hasattr(os, "sched_setaffinity"):
        # JAX takes its number of threads from the cores that the process may use.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    result = _first_step(device) if request.get("first_step") else _measure(request, device, output.parent)
    if not dist.is_initialized() or dist.get_rank() == 0:
        output.write_text(json.dumps(result))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
