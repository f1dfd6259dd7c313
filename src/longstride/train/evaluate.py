"""Scoring a model on every example exactly once, at any world size."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from longstride.train import objective
from longstride.train.data import Examples
from longstride.train.distributed.parallel import reshard, share
from longstride.train.models import predict
from longstride.train.run import Run


def evaluate(run: Run, is_stopping: Callable[[], bool] = lambda: False) -> dict[str, float]:
    """Return the loss, the metrics and the number of `examples`. Every rank calls this.

    `is_stopping` is asked after each forward pass, and must give all ranks the same answer. If that is ever
    True, there are no scores.
    """
    model = run.evaluated_model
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
    measures = {"loss": run.loss, **run.metrics}
    totals, count = np.zeros(len(measures)), 0
    # Sharded weights are gathered in each forward pass, so a rank with nothing to score runs a filler.
    splitter = replace(run.splitter, empty_fillers=False)
    with closing(run.load(examples, splitter.split(np.arange(len(examples)), epoch=0))) as loader:
        for inputs, targets, piece in loader:
            with run.autocast():
                outputs = predict(run.evaluated_model, inputs)
                values = [measure(outputs, targets) for measure in measures.values()]
            run.cluster.flush()
            if piece.examples:
                totals += [objective.total(value, piece.examples) for value in values]
                count += piece.examples
            if not piece.last and is_stopping():
                return {}
    *sums, counted = run.cluster.sum([*totals.tolist(), count])
    scores = {name: total / counted for name, total in zip(measures, sums, strict=True)}
    return scores | {"examples": int(counted)}
