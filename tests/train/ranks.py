"""One rank of `helpers.run_on_ranks`: trains each job, and notes what this rank saw of it."""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from longstride.train import main
from longstride.train.checkpoint import files
from longstride.train.errors import TrainingError
from longstride.train.recipe.file import validate
from tests.train import own


def work(folder):
    dist.init_process_group("gloo")
    prepare, contiguous, seen, runs = main.prepare, files._contiguous, {}, []

    def count_reduction(state, bucket):
        seen["reductions"] += bucket.is_last()
        return allreduce_hook(None, bucket)

    def watched_prepare(*arguments, **options):
        runs.append(run := prepare(*arguments, **options))
        if isinstance(run.parallel_task, DistributedDataParallel):
            run.parallel_task.register_comm_hook(None, count_reduction)
        return run

    main.prepare = watched_prepare
    for name, recipe in json.loads((folder / "jobs.json").read_text()):
        seen.update(error=None, reductions=0, digest=None)
        own.calls = 0
        os.environ.update({"TROUBLE": "none 0 0"} | recipe.pop("environment", {}))
        recipe |= recipe.pop("by_rank", {}).get(str(dist.get_rank()), {})
        # Without this step, a load on several ranks goes wrong as it did in release 0.1.0.
        files._contiguous = (lambda tensor: tensor) if recipe.pop("scramble", False) else contiguous
        try:
            main.train(validate(recipe, name), folder / name, show_progress=False)
            if recipe.get("strategy") != "fsdp":
                values = b"".join(p.detach().numpy().tobytes() for p in runs[-1].model.parameters())
                seen["digest"] = hashlib.sha256(values).hexdigest()
        except TrainingError as error:
            seen["error"] = str(error)
        (folder / f"{name}.rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    work(Path(sys.argv[1]))
