"""Saving a run and resuming it, at any world size and under either strategy.

`torch.distributed.checkpoint` gathers and scatters the state, and rank 0 keeps it in one `torch.save`
file. Unlike that package's own folders, such a file appears in one rename, loads with
`weights_only=True`, and needs no file system that the nodes share.
"""

import re
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.nn.parallel import DistributedDataParallel

from longstride.optim.groups import regrouped
from longstride.train import objective
from longstride.train.data.batches import Piece, map_tensors
from longstride.train.distributed import replicas
from longstride.train.distributed.cluster import Cluster
from longstride.train.errors import Diverged, TrainingError
from longstride.train.models import predict
from longstride.train.recipe.file import differences, validate
from longstride.train.recipe.keys import Recipe
from longstride.train.run import Run
from longstride.train.storage import PARTIAL, read_tensors, write_tensors, writing

FORMAT_VERSION = 1
BEST = "best.pt"
_PARTS = {"recipe", "progress", "train_examples", "model", "average", "optimizer", "scaler"}

# These say how the run is carried out, watched or cut short. The others say which run it is.
MAY_CHANGE = {
    *("description", "max_steps", "target_accuracy", "micro_batch_size", "init_weights"),
    *("device", "precision", "channels_last", "strategy", "sync_batch_norm", "find_unused_parameters"),
    *("workers", "timeout_seconds", "log_every", "eval_every", "eval_train", "checkpoint_every"),
    *("keep_checkpoints", "mlperf_log", "noise_scale", "data.path", "data.mirror", "optimizer.backend"),
}


@dataclass
class Progress:
    """How far a run has come. With the seed, `step` also fixes the data position and every random draw."""

    step: int = 0
    seconds: float = 0.0
    backend: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    scored_at: int | None = None
    best_score: float | None = None
    best_step: int | None = None

    def includes(self, step: int, *, evaluation: bool) -> bool:
        """Whether an update, or the evaluation after it, is behind this point and so will not come again."""
        return step < self.step or (step == self.step and (not evaluation or self.scored_at == step))


@dataclass(frozen=True)
class Saved:
    """A checkpoint that has been read. Only rank 0 has the tensors."""

    path: Path
    state: dict[str, Any]
    changes: dict[str, str]
    """For each key of the recipe that has changed, a phrase that gives both values."""


def _list_checkpoints(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("checkpoints/step-*.pt") if re.fullmatch(r"step-\d+", path.stem))
    return sorted(paths, key=lambda path: int(path.stem.removeprefix("step-")))


def read_latest(folder: Path, recipe: Recipe, cluster: Cluster) -> Saved | None:
    """Read the folder's last checkpoint, if it has one, and check that it belongs to this recipe."""
    saved = None
    with cluster.together():
        if cluster.is_main:
            if paths := _list_checkpoints(folder):
                saved = _read(paths, recipe)
                _account_for_best(saved)
            elif (folder / "weights.pt").exists():
                raise TrainingError(
                    f"{folder} has a weights.pt but no checkpoint to resume from, and a new run would "
                    "overwrite it. Give another --out."
                )
    empty: dict[str, Any] = {"model": {}, "average": {}, "optimizer": {}}
    summary = cluster.broadcast(saved and Saved(saved.path, saved.state | empty, saved.changes))
    return saved or summary


def _read(paths: list[Path], recipe: Recipe) -> Saved:
    path = paths[-1]
    advice = f"Delete it to {f'resume from {paths[-2].name}' if paths[:-1] else 'start again'}."
    state = read_tensors(path, advice)
    version = state.get("format_version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TrainingError(
            f"{path} has format version {version}, and this longstride reads up to {FORMAT_VERSION}. "
            "Upgrade longstride."
        )
    if not isinstance(version, int) or not state.keys() >= _PARTS:
        raise TrainingError(f"{path} is not a checkpoint of longstride train. {advice}")

    # Validating it again gives it the defaults of any keys that were added since.
    changes = differences(validate(state["recipe"], str(path)), recipe)
    if refused := [change for key, change in changes.items() if key not in MAY_CHANGE]:
        raise TrainingError(
            f"{path.parents[1]} holds a run with a different recipe: {'; '.join(refused)}. "
            "Restore those values to resume it, or give another --out."
        )
    # A broadcast sends memory as it lies, and the other ranks would read channels-last as contiguous.
    return Saved(path, map_tensors(_contiguous, state), changes)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


def _account_for_best(saved: Saved) -> None:
    """Take over the score of a best.pt from a later update than the checkpoint's, whose own is lost or deleted."""
    progress = saved.state["progress"]
    with suppress(Exception):  # One that is absent or damaged is replaced at the next best score.
        best = torch.load(saved.path.with_name(BEST), map_location="cpu", weights_only=True, mmap=True)[
            "progress"
        ]
        if best["step"] > progress["step"]:
            progress.update(best_step=best["step"], best_score=best["best_score"])


def restore(run: Run, saved: Saved) -> Progress:
    state = saved.state
    if state["train_examples"] != len(run.data.train):
        raise TrainingError(
            f"{saved.path} was trained on {state['train_examples']:,} examples, but the data now has "
            f"{len(run.data.train):,}, so their order cannot be continued. Restore the data, or start "
            "a new run from this file with init_weights. " + " ".join(run.data.notes)
        )
    with run.cluster.together():
        if run.cluster.is_main:
            _check_fit(run.model, saved)
    _settle_buckets(run)
    options = dcp.StateDictOptions(
        full_state_dict=True,
        broadcast_from_rank0=run.cluster.world_size > 1,
        strict=False,  # A parameter that has never had a gradient has no optimizer state.
    )
    with replicas.checking_load(run, state):
        dcp.set_model_state_dict(run.model, state["model"], options=options)
        _restore_optimizer(run, state["optimizer"], options)
        if run.average is not None:
            dcp.set_model_state_dict(run.average, state["average"], options=options)
    if run.scaler.is_enabled() and state["scaler"]:
        run.scaler.load_state_dict(state["scaler"])
    if run.noise is not None and state.get("noise"):
        run.noise.load_state_dict(state["noise"])
    run.cluster.flush()

    progress = Progress(**state["progress"])
    is_other_data = state.get("data_fingerprint", run.data_fingerprint) != run.data_fingerprint
    if is_other_data and run.cluster.is_main:
        warnings.warn(f"The data is not the same as when {saved.path} was written.", stacklevel=2)
    if is_other_data or saved.changes.keys() & {"eval_train", "precision"}:
        progress.scored_at = None  # The saved scores are not those that this run would give.
    return progress


def _restore_optimizer(run: Run, state: dict[str, Any], options: dcp.StateDictOptions) -> None:
    if run.cluster.is_main:
        state["param_groups"] = list(regrouped(state["param_groups"], run.optimizer.param_groups))
        # torch 2.9 wants an entry even for a parameter that has never had a gradient.
        state["state"] = {name: {} for group in state["param_groups"] for name in group["params"]} | state[
            "state"
        ]
    values = (value for entry in state.get("state", {}).values() for value in entry.values())
    if not run.cluster.broadcast(any(getattr(value, "ndim", 0) for value in values)):
        # torch refuses to scatter a state that holds only counts, as that of SGD without momentum does.
        state, options = run.cluster.broadcast(state), dcp.StateDictOptions(strict=False)
    dcp.set_optimizer_state_dict(run.model, run.optimizer, state, options=options)


def _check_fit(model: nn.Module, saved: Saved) -> None:
    """The recipe can be unchanged while the code that it names is not."""

    def shapes(weights: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(getattr(value, "shape", ())) for key, value in weights.items()}

    old, new = shapes(saved.state["model"]), shapes(model.state_dict())
    for key in old | new:
        if old.get(key) != new.get(key):
            raise TrainingError(
                f"{saved.path} does not fit the model: {key} is {old.get(key, 'absent')} in the file "
                f"and {new.get(key, 'absent')} in the model."
            )


def _settle_buckets(run: Run) -> None:
    """Run one backward pass for nothing, because DDP rearranges its buckets after its first.

    The arrangement fixes the order in which three or more ranks' gradients are added. Without this,
    the first update after resuming would round differently from that of an unbroken run.
    """
    if isinstance(run.parallel_model, DistributedDataParallel):
        ((inputs, targets, _),) = run.load(run.data.train, [Piece(np.array([0, 0]), 0, 0, 2, 0, last=True)])
        with run.autocast():
            loss = objective.mean(run.loss(predict(run.parallel_model, inputs), targets))
        loss.backward()
        run.optimizer.zero_grad()


def save(run: Run, progress: Progress, folder: Path) -> None:
    """Write a checkpoint, and drop the oldest. Every rank calls this."""
    state: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "recipe": run.recipe.model_dump(),
        "progress": asdict(progress),
        "train_examples": len(run.data.train),
        "data_fingerprint": run.data_fingerprint,
        "normalization": run.data.normalization and [list(part) for part in run.data.normalization],
        "model": gather_weights(run.model),
        "average": {} if run.average is None else gather_weights(run.average),
        "optimizer": dcp.get_optimizer_state_dict(run.model, run.optimizer, options=_gathered()),
        "scaler": run.scaler.state_dict(),
        "noise": {} if run.noise is None else run.noise.state_dict(),
    }
    # The loss shows a bad update only one step later, and by then it would have been saved.
    names = [name for name, _ in run.model.named_parameters() if name in state["model"]]
    if broken := run.cluster.broadcast([name for name in names if not state["model"][name].isfinite().all()]):
        raise Diverged(f"{broken[0]} is not finite after update {progress.step:,}. {DIVERGED_ADVICE}")
    replicas.check_same(run, progress.step)

    with run.cluster.together():
        if run.cluster.is_main:
            checkpoints = folder / "checkpoints"
            with writing(checkpoints):
                checkpoints.mkdir(exist_ok=True)
                # The best goes first: after a kill between the two, this update is run and saved again.
                if progress.best_step == progress.step:
                    write_tensors(checkpoints / BEST, state)
                write_tensors(checkpoints / f"step-{progress.step:08d}.pt", state)
                old = _list_checkpoints(folder)[: -run.recipe.keep_checkpoints]
                for path in [*old, *checkpoints.glob(f"*.pt{PARTIAL}")]:
                    path.unlink()


DIVERGED_ADVICE = "The checkpoints are from before that. Try a lower optimizer.lr or a longer warm-up."


def final_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """`gather_weights` as safetensors wants them: each contiguous and, even if tied, in memory of its own."""
    return map_tensors(lambda tensor: _contiguous(tensor).clone(), gather_weights(model))


def gather_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return a plain `state_dict` on rank 0's host. Every rank calls this."""
    return dcp.get_model_state_dict(model, options=_gathered())  # type: ignore[return-value]


def _gathered() -> dcp.StateDictOptions:
    return dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
