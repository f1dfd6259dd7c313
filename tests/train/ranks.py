"""One rank of `helpers.run_on_ranks`: trains each job, and notes what this rank saw of it."""

import hashlib
import json
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from longstride.train import assembly, main
from longstride.train.distributed.strategies import fsdp, large_models
from longstride.train.objective.task import Task
from longstride.train.output.checkpoint import contents, shards
from longstride.train.output.logs import curves
from longstride.train.recipe.keys import validate
from longstride.train.support import paging
from longstride.train.support.errors import TrainingError
from longstride.train.support.trees import tensors_of
from longstride.train.update.passes import Passes
from tests.train import own


def _on_a_full_disk(write, sharded, folder, group):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"__{dist.get_rank()}_0.distcp").symlink_to("/dev/full")
    return write(sharded, folder, group)


def _scrambling_broadcast(target, source, cluster):
    """Send memory as it lies, so that the other ranks read a channels-last tensor as a contiguous tensor."""
    dist.broadcast(
        sent := source if cluster.is_main else torch.empty(source.shape, dtype=source.dtype), src=0
    )
    target.detach().copy_(sent)


def copy_as_if_stopped(run, copy, step):
    """Copy a finished run's folder, and leave in it only the checkpoint of update `step`."""
    shutil.copytree(run, copy)
    for path in copy.glob("checkpoints/[bs]*.pt"):
        if path.name != f"step-{step:08d}.pt":
            path.unlink()
    return copy


def _watch_collectives(seen, patch):
    """Note the dtype and the size of everything that FSDP2 gathers or reduces in each update's passes."""
    compute, update = Passes.compute_gradients, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            kinds = {"gather": "gather", "scatter": "scatter", "allreduce": "all-reduce"}
            for word, kind in kinds.items():
                if function.namespace == "c10d" and word in function.__name__:
                    whole = max(tensors_of(args), key=torch.numel)
                    update.append([kind, str(whole.dtype).removeprefix("torch."), whole.numel()])
            return function(*args, **kwargs or {})

    def watched(*arguments):
        update.clear()
        with Watch():
            compute(*arguments)
        seen["collectives"] = list(update)

    patch.setattr(Passes, "compute_gradients", watched)


def _watch_whole_weights(seen, patch):
    """Note which of the blocks' matrices are alive and whole, in any dtype, after each forward pass."""
    forward = Task.forward

    def watched(task, *arguments, **options):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        ):
            result = forward(task, *arguments, **options)
        shapes = {tuple(sorted(each.shape)) for each in task.model.blocks.parameters() if each.ndim == 2}
        whole = [
            each for each in saved if tuple(sorted(each.shape)) in shapes and each.untyped_storage().nbytes()
        ]
        seen["whole_weights"] = sum({each.data_ptr(): each.numel() for each in whole}.values())
        return result

    patch.setattr(Task, "forward", watched)


def _arrange(name, recipe, patch, seen):
    """Take out of a recipe the keys that are for this script."""
    if recipe.pop("scramble", False):  # A load on several ranks then goes wrong as it did in release 0.1.0.
        patch.setattr(contents, "broadcast_into", _scrambling_broadcast)
    if source := recipe.pop("resumes", None):
        if dist.get_rank() == 0:
            copy_as_if_stopped(Path(source[0]), Path(name), step=source[1])
        dist.barrier()
    if recipe.pop("watch", False):
        _watch_collectives(seen, patch)
        _watch_whole_weights(seen, patch)
    if recipe.pop("recorder", False):
        from tests.train import recorder

        recorder.install(patch)
    if recipe.pop("large", False):
        patch.setattr(large_models, "_LARGE_MODEL", 1)
        patch.setattr(paging, "_BYTES_KEPT_IN_MEMORY", 0)
        patch.setattr(paging, "_SMALLEST_FILE", 1)
    if recipe.pop("small_blocks", False):
        patch.setattr(fsdp, "_SMALLEST_BLOCK", 1)
    if recipe.pop("full_disk", False):
        patch.setattr(shards, "write", partial(_on_a_full_disk, shards.write))
    if own_folder := recipe.pop("working_folder", None):
        patch.chdir(own_folder)
    if recipe.get("compile"):  # Inductor takes most of a minute for each model.
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def work(folder):
    dist.init_process_group("gloo")
    build_run, build_model, seen, runs = main.build_run, assembly.build_model, {}, []

    def count_reduction(state, bucket):
        seen["reductions"] += bucket.is_last()
        return allreduce_hook(None, bucket)

    def watched_build_run(*arguments, **options):
        runs.append(run := build_run(*arguments, **options))
        has_no_hook = run.recipe.cuda_graphs == "auto" and run.recipe.reduce_dtype == "float32"
        if isinstance(run.passes.wrapped_task, DistributedDataParallel) and has_no_hook:
            run.passes.wrapped_task.register_comm_hook(None, count_reduction)
        return run

    def watched_build(*arguments, on_meta):
        seen["built_on_meta"].append(on_meta)
        return build_model(*arguments, on_meta=on_meta)

    curves.save_curves = lambda *_: None  # The plot takes longer than these runs.
    main.build_run, assembly.build_model = watched_build_run, watched_build
    for name, recipe in json.loads((folder / "jobs.json").read_text()):
        seen.update(error=None, reductions=0, digest=None, built_on_meta=[])
        own.calls = 0
        recipe |= recipe.pop("by_rank", {}).get(str(dist.get_rank()), {})
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as said:
            patch.chdir(folder)
            for variable, value in ({"TROUBLE": "none 0 0"} | recipe.pop("environment", {})).items():
                patch.setenv(variable, value)
            _arrange(name, recipe, patch, seen)
            try:
                origin = Path(recipe.pop("from")) if "from" in recipe else None
                main.train(validate(recipe, name), Path(name), show_progress=False, origin=origin)
                if recipe.get("strategy", "ddp") == "ddp":
                    values = b"".join(
                        p.detach().float().numpy().tobytes() for p in runs[-1].passes.task.model.parameters()
                    )
                    seen["digest"] = hashlib.sha256(values).hexdigest()
            except TrainingError as error:
                seen["error"] = str(error)
        seen["warnings"] = [str(each.message) for each in said]
        (folder / f"{name}.rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    work(Path(sys.argv[1]))
