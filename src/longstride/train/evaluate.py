"""Scoring a model on every example exactly once, at any world size."""

import math
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longstride.train.data.base import IGNORED, Examples, NamedSets
from longstride.train.data.micro_batches import MicroBatches
from longstride.train.data.order import derive_seed
from longstride.train.distributed.strategies import Strategy
from longstride.train.distributed.tensors import broadcast_in_place
from longstride.train.objective.task import Task
from longstride.train.objective.whole_batch import WholeBatch
from longstride.train.support.errors import TrainingError
from longstride.train.update.average import WeightAverage
from longstride.train.update.updater import Updater

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Evaluator:
    """Scores the weight average. In a run without an average, it scores the model that is being trained.

    Attributes:
        task: The loss and the metrics, with the model that is scored.
        batch_size: The size of the batches on which a loss or metric that couples examples is computed.
        scores_training_set: Whether the training examples are scored too, without their augmentation.
    """

    task: Task
    average: WeightAverage | None
    updater: Updater
    micro_batches: MicroBatches
    strategy: Strategy
    batch_size: int
    scores_training_set: bool

    def use_evaluation_weights(self) -> None:
        """Give `task` the weights that are to be scored or kept."""
        self.updater.use_evaluation_weights()
        if self.average is not None:
            self.average.refresh_evaluated_module()

    def evaluate(self, is_stopping: Callable[[], bool] = lambda: False) -> dict[str, float]:
        """Return the loss, the metrics and the number of `examples`. Every rank calls this.

        `is_stopping` is called after each forward pass, and must give all ranks the same answer. If it ever returns
        True, there are no scores.
        """
        data = self.micro_batches.data
        self.use_evaluation_weights()
        # Rank 0's batch-norm statistics are the statistics that get saved.
        broadcast_in_place(self.task.eval().buffers(), self.strategy.cluster)
        scores = self._score_test_sets(is_stopping)
        if scores and self.scores_training_set:
            on_train = self._score(data.unaugmented, "training set", is_stopping)[0]
            scores = on_train and scores | {f"train_{name}": value for name, value in on_train.items()}
        self.strategy.free_gathered_weights(self.task.model)
        self.updater.use_training_weights()
        self.task.train()
        return scores

    def _score_test_sets(self, is_stopping: Callable[[], bool]) -> dict[str, float]:
        """Named sets get scores such as `web/loss`. The overall scores are weighted means of theirs."""
        data = self.micro_batches.data
        if not isinstance(test := data.test, NamedSets):
            return self._score(test, f"{data.split} set", is_stopping)[0]
        scores, weights = {}, {}
        for name, examples in test.sets.items():
            scores[name], weights[name] = self._score(examples, f"{data.split} set {name}", is_stopping)
            if not scores[name]:
                return {}
        overall = {}
        for measure in self.task.objective.measures:
            shares = test.shares or {name: each[measure] for name, each in weights.items()}
            total = sum(share * scores[name][measure] for name, share in shares.items())
            overall[measure] = total / sum(shares.values())
        named = {f"{name}/{key}": value for name, each in scores.items() for key, value in each.items()}
        return self._completed(overall, test) | named

    @torch.no_grad()
    def _score(
        self, examples: Examples, label: str, is_stopping: Callable[[], bool]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the scores, and the total weight that each measure's mean is over."""
        task, objective, cluster = self.task, self.task.objective, self.strategy.cluster
        on_whole_batches, whole = objective.on_whole_batches, WholeBatch(task)
        on_micro_batches = [name for name in objective.measures if name not in on_whole_batches]
        sums: dict[str, Tensor | float] = dict.fromkeys(objective.measures, 0.0)
        weights = dict(sums)

        def add(names: Collection[str], prediction: Any, targets: Any) -> None:
            for name, (total, weight) in task.score(names, prediction, targets).items():
                sums[name], weights[name] = sums[name] + total, weights[name] + weight

        batch_size = self.batch_size if on_whole_batches else len(examples)
        with closing(self.micro_batches.for_evaluation(examples, batch_size)) as batches:
            for number, batch in enumerate(batches):
                if number and is_stopping():
                    return {}, {}
                outputs = task.until_join(batch.inputs, batch.targets)
                cluster.throttle()
                if batch.spec.examples:
                    add(on_micro_batches, outputs, batch.targets)
                if on_whole_batches:
                    whole.add(outputs, batch)
                    if batch.spec.last:
                        cluster.seed(derive_seed("evaluation", self.micro_batches.seed))
                        add(on_whole_batches, *whole.gather_and_predict(cluster))

        # Every rank holds the same sum and weight for whole batches. Adding them over the ranks keeps their ratio.
        totals = cluster.sum([float(each[name]) for name in sums for each in (sums, weights)])
        if not all(totals[1::2]):
            raise TrainingError(
                f"Every target of the {label} is {IGNORED} or ignored, so there is nothing to score."
            )
        scores = {name: totals[2 * index] / totals[2 * index + 1] for index, name in enumerate(sums)}
        return self._completed(scores, examples), dict(zip(sums, totals[1::2], strict=True))

    def _completed(self, scores: dict[str, float], examples: Examples) -> dict[str, float]:
        if self.task.objective.has_perplexity:
            scores["perplexity"] = (
                math.exp(scores["loss"]) if scores["loss"] < _LARGEST_EXPONENT else math.inf
            )
        return scores | {"examples": len(examples)}
