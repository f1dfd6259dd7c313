"""Scoring a model on every example exactly once, at any world size."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from longstride.train import objective
from longstride.train.data import Examples
from longstride.train.models import predict
from longstride.train.parallel import reshard, share_buffers
from longstride.train.run import Run


def evaluate(run: Run) -> dict[str, float]:
    """Return the loss, the metrics and the number of `examples`. Every rank calls this."""
    model = run.evaluated_model
    share_buffers(model, run.cluster)
    model.eval()
    scores = _score(run, run.data.test)
    if run.recipe.eval_train:
        scores |= {f"train_{name}": value for name, value in _score(run, run.data.unaugmented).items()}
    reshard(model)
    run.model.train()
    return scores


@torch.no_grad()
def _score(run: Run, examples: Examples) -> dict[str, float]:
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
    *sums, counted = run.cluster.sum([*totals.tolist(), count])
    scores = {name: total / counted for name, total in zip(measures, sums, strict=True)}
    return scores | {"examples": int(counted)}
