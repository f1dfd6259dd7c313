"""Scoring a model on every example exactly once, at any world size."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from longstride import _torch
from longstride.train.data import Examples
from longstride.train.distributed.parallel import reshard, share
from longstride.train.run import Run


def evaluate(run: Run, is_stopping: Callable[[], bool] = lambda: False) -> dict[str, float]:
    """Return the loss, the metrics and the number of `examples`. Every rank calls this.

    `is_stopping` is asked after each forward pass, and must give all ranks the same answer. If that is ever
    True, there are no scores.
    """
    model = run.evaluated_task.model
    share(model.buffers(), run.cluster)  # Rank 0's batch-norm statistics are the ones that get saved.
    model.eval()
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
            if piece.examples:
                totals = _torch.add_all(totals, sums) if totals else sums
                count += piece.examples
            if not piece.last and is_stopping():
                return {}
    own = [total.item() for total in totals] or [0.0] * len(task.measures)
    *overall, counted = run.cluster.sum([*own, count])
    scores = {name: total / counted for name, total in zip(task.measures, overall, strict=True)}
    return scores | {"examples": int(counted)}
