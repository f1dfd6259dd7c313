"""Losses and metrics: functions of `(outputs, targets)` that give each example's value, or the mean of the values."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from longstride.train.data.base import IGNORED
from longstride.train.objective.averaging import Averaging, OverExamples
from longstride.train.objective.model_call import shifted
from longstride.train.recipe.keys import Table
from longstride.train.recipe.options import arguments_for
from longstride.train.recipe.values import Real
from longstride.train.support import plugins
from longstride.train.support.errors import TrainingError


@dataclass
class Measure:
    """A loss or a metric, with what the dry run has found out about it.

    Attributes:
        shifts_targets: Whether the function gets the targets moved one to the left, because they equal the inputs.
        padding: The target that marks padding. The function gets -100 in its place.
    """

    function: Callable[[Any, Any], Any]
    averaging: Averaging = field(default_factory=OverExamples)
    shifts_targets: bool = False
    padding: int = IGNORED

    @property
    def without_options(self) -> Any:
        return self.function.func if isinstance(self.function, partial) else self.function

    @property
    def module(self) -> nn.Module | None:
        return self.without_options if isinstance(self.without_options, nn.Module) else None

    @property
    def is_built_in(self) -> bool:
        return self.without_options in METRICS.values()

    @property
    def label_smoothing(self) -> float:
        return getattr(self.function, "keywords", {}).get("label_smoothing", 0.0)

    @property
    def is_plain_cross_entropy(self) -> bool:
        return self.without_options is cross_entropy and not self.label_smoothing

    def targets_from(self, targets: Any) -> Any:
        if self.padding != IGNORED:
            targets = targets.long().masked_fill(targets == self.padding, IGNORED)
        return shifted(targets) if self.shifts_targets else targets

    def values(self, outputs: Any, targets: Any) -> Tensor:
        values = self.function(outputs, targets)
        return values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values, np.float64))


def mean_per_example(values: Tensor, targets: Tensor) -> Tensor:
    """Average over each example's counted targets."""
    if targets.ndim == 1:
        return values
    counted = (targets.long() != IGNORED).flatten(1)
    return (values.view_as(counted) * counted).sum(1) / counted.sum(1).clamp(min=1)


def cross_entropy(
    outputs: Tensor, targets: Tensor, label_smoothing: Annotated[Real, Field(ge=0, le=1)] = 0.0
) -> Tensor:
    """Classes are the last dimension. Targets are class numbers, or one row of probabilities each."""
    loss = partial(functional.cross_entropy, reduction="none", label_smoothing=label_smoothing)
    if targets.is_floating_point():
        return loss(outputs, targets)
    return mean_per_example(loss(outputs.flatten(0, -2), targets.flatten().long()), targets)


def mean_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    # Broadcasting (n, 1) against (n,) would compare every output with every target.
    return (outputs.float() - targets.reshape_as(outputs)).square()


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    return mean_per_example((outputs.argmax(-1) == targets).float(), targets)


def top5_accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    best = outputs.topk(min(5, outputs.shape[-1])).indices
    return mean_per_example((best == targets.unsqueeze(-1)).any(-1).float(), targets)


LOSSES: dict[str, Callable[..., Tensor]] = {"cross-entropy": cross_entropy, "mse": mean_squared_error}
METRICS: dict[str, Callable[..., Tensor]] = {"accuracy": accuracy, "top5-accuracy": top5_accuracy, **LOSSES}
_NAMES_IN_REPORTS = {
    *("loss", "examples", "step", "epoch", "lr", "batch_loss", "examples_per_second", "split", "steps"),
    *("epochs", "skipped_updates", "stopped_by", "best", "batch_size", "world_size", "backend", "device"),
    *("precision", "seconds", "folder", "noise_scale", "examples_trained", "cuda_graphs", "peak_memory_gib"),
}


def build_loss(table: Table) -> Callable[[Any, Any], Any]:
    function = plugins.find("loss", table.name, LOSSES)
    if isinstance(function, type):
        with plugins.building("loss", table.name):
            return function(**arguments_for(function, "loss", table.options))
    if isinstance(function, nn.Module) and not table.options:
        # Training changes the module's parameters, and a sweep takes many runs in one process.
        return deepcopy(function)
    # The first two parameters are the outputs and the targets, whatever they are called.
    supplied = dict.fromkeys(list(inspect.signature(function).parameters)[:2], ...)
    options = arguments_for(function, "loss", table.options, **supplied)
    return partial(function, **{key: value for key, value in options.items() if key not in supplied})


def build_metrics(names: dict[str, str]) -> dict[str, Measure]:
    if taken := [name for name in names if name in _NAMES_IN_REPORTS or name.startswith("train_")]:
        raise TrainingError(f"metrics.{taken[0]} has a name that the reports use. Choose another.")
    return {key: Measure(plugins.find("metric", name, METRICS)) for key, name in names.items()}
