"""Tests that run on every rank of a real job. Write a function without arguments under `@on_ranks(2, 3)`.

All such tests of one file share a launch for each world size, and run in the order of the file. Its launches share
`folder()`, so a test on three ranks can resume what a test on two ranks saved.
"""

import importlib
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from tests import triton_interpreter
from tests.processes import finish_all, start_ranks

DEVICE = os.environ.get("RANKS_DEVICE", "cpu")
_ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def on_ranks(*worlds, after=None, devices=("cpu", "cuda")):
    """Make a test for each world size. `after` is the size of an earlier launch whose files the test reads."""

    def as_test(check):
        @pytest.mark.slow
        @pytest.mark.xdist_group(check.__module__)
        @pytest.mark.parametrize("world", worlds)
        @pytest.mark.parametrize("device", [_ON_A_GPU if each == "cuda" else each for each in devices])
        def test(world, device, tmp_path_factory):
            if device == "cuda" and torch.cuda.device_count() < world:
                pytest.skip(f"needs {world} CUDA devices")
            shared = tmp_path_factory.getbasetemp() / f"{check.__module__}-{device}"
            if after is not None:
                _launch(check.__module__, after, device, shared)
            for rank, outcomes in enumerate(_launch(check.__module__, world, device, shared)):
                assert outcomes[check.__name__] == "passed", f"rank {rank}: {outcomes[check.__name__]}"

        test.check, test.worlds = check, worlds
        return test

    return as_test


def folder():
    return Path(sys.argv[2])


def line():
    """A mesh of one dimension over all ranks."""
    return init_device_mesh(DEVICE, (dist.get_world_size(),))


def whole(tensors):
    return [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@cache
def _launch(module, world, device, shared):
    shared.mkdir(exist_ok=True)
    interpreted = {"TRITON_INTERPRET": "1"} if device == "cpu" else {}
    finish_all(start_ranks(world, "-m", "tests.ranks", module, shared, RANKS_DEVICE=device, **interpreted))
    return [json.loads((shared / f"{world}-{rank}.json").read_text()) for rank in range(world)]


def _run_checks(module):
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        triton_interpreter.turn_on()
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(seconds=300))
    world, outcomes = dist.get_world_size(), {}
    for name, test in list(vars(importlib.import_module(module)).items()):
        if name.startswith("test_") and world in getattr(test, "worlds", ()):
            try:
                test.check()
                outcomes[name] = "passed"
            except BaseException:  # pytest's own failures are not Exceptions.
                outcomes[name] = traceback.format_exc()
    (folder() / f"{world}-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_checks(sys.argv[1])
