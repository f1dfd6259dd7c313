"""Scoring a model on every example exactly once, at any world size."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from longstride import _torch
from longstride.train.data import Examples
from longstride.train.data.text import IGNORED
from longstride.train.distributed.parallel import reshard, share
from longstride.train.errors import TrainingError
from longstride.train.run import Run

_LARGEST_EXPONENT = 700


def evaluate(run: Run, is_stopping: Callable[[], bool] = lambda: False) -> dict[str, float]:
    """Return the loss, the metrics and the number of `examples`. Every rank calls this.

    `is_stopping` is asked after each forward pass, and must give all ranks the same answer. If that is ever
    True, there are no scores.
    """
    model = run.evaluated_task.model
    share(model.buffers(), run.cluster)  # Rank 0's batch-norm statistics are the ones that get saved.
    model.eval()
    with run.updater.evaluating():
        scores = _score(run, run.data.test, is_stopping)
        if scores and run.recipe.eval_train:
            on_train = _score(run, run.data.unaugmented, is_stopping)
            scores = on_train and scores | {f"train_{name}": value for name, value in on_train.items()}
        reshard(model)
    run.model.train()
    return scores


@torch.no_grad()
def _score(run: Run, examples: Examples, is_stopping: Callable[[], bool]) -> dict[str, float]:
    task, count = run.evaluated_task, 0
    totals: list[torch.Tensor] = []
    # Sharded weights are gathered in each forward pass, so a rank with nothing to score runs a filler.
    pieces = replace(run.splitter, empty_fillers=False).split(np.arange(len(examples)), epoch=0)
    with closing(run.loader.load(examples, pieces)) as batches:
        for inputs, targets, piece in batches:
            outputs = task.predict(inputs)
            run.cluster.keep_pace()
            # In float64, so that a count of right answers is exact on any split.
            sums = [task.sum_of(name, outputs, targets, torch.float64) for name in task.measures]
            if task.targets_in_example is not None:
                sums.append(task.weight_of(targets).to(sums[0]))
            if piece.examples:
                totals = _torch.add_all(totals, sums) if totals else sums
                count += piece.examples
            if not piece.last and is_stopping():
                return {}
    own = [total.item() for total in totals] or [0.0] * len(sums)
    *overall, counted = run.cluster.sum([*own, count])
    weight = counted if task.targets_in_example is None else overall.pop()
    if not weight:
        raise TrainingError(
            f"Every target of the {run.data.split} set is {IGNORED}, so there is nothing to score."
        )
    scores = {name: total / weight for name, total in zip(task.measures, overall, strict=True)}
    if task.has_perplexity:
        scores["perplexity"] = math.exp(scores["loss"]) if scores["loss"] < _LARGEST_EXPONENT else math.inf
    return scores | {"examples": int(counted)}
