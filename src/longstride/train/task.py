"""A model together with its loss: the one place where a forward pass becomes a number."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longstride.train.data.text import IGNORED
from longstride.train.objective import Measure


class Task(nn.Module):
    """This, and not the bare model, is what DDP wraps and what `torch.compile` compiles.

    Attributes:
        measures: The "loss" and the metrics. They are not submodules, so their parameters are not trained.
        targets_in_example: If the means are over tokens: how many targets weigh as much as one example. Any
            number gives the same means, and that of a full example keeps the gradients at their usual size.
        has_perplexity: Whether the loss is the plain cross-entropy of tokens.
    """

    def __init__(
        self, model: nn.Module, measures: Mapping[str, Measure], device: torch.device, precision: str
    ) -> None:
        super().__init__()
        self.model, self.measures = model, dict(measures)
        self._device_type, self._dtype = device.type, getattr(torch, precision)
        self.targets_in_example: int | None = None
        self.has_perplexity = False

    def with_model(self, model: nn.Module, device: torch.device, precision: str) -> "Task":
        other = Task(model, self.measures, device, precision)
        other.targets_in_example, other.has_perplexity = self.targets_in_example, self.has_perplexity
        return other

    def forward(self, inputs: Any, targets: Any) -> tuple[Tensor, int]:
        """The loss, summed over the examples, and their number."""
        return self.sum_of("loss", self.predict(inputs), targets, torch.float32), count_examples(targets)

    def predict(self, inputs: Any) -> Any:
        """Call the model, with a dict as keyword arguments; unwrap an output that carries `logits`."""
        with self._autocast():
            outputs = self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)
        return getattr(outputs, "logits", outputs)

    def sum_of(self, measure: str, outputs: Any, targets: Any, dtype: torch.dtype) -> Tensor:
        """Sum a measure over the examples. It may give their mean, or any number of values for each."""
        with self._autocast():
            values = self.measures[measure](outputs, targets)
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.asarray(values, dtype=np.float64))
        elif dtype == torch.float64 and values.device.type == "xla":
            values = values.cpu()  # A TPU has no float64.
        if self.targets_in_example is not None and len(targets):
            return _sum_over_tokens(values.to(dtype), targets) / self.targets_in_example
        total, examples = values.to(dtype).sum(), count_examples(targets)
        return total if values.numel() == examples else total * (examples / values.numel())

    def weight_of(self, targets: Tensor) -> Tensor:
        """Where the means are over tokens: how many examples these targets weigh."""
        assert self.targets_in_example is not None
        return (targets != IGNORED).sum() / self.targets_in_example

    def _autocast(self) -> AbstractContextManager[Any]:
        return (
            nullcontext() if self._dtype == torch.float32 else torch.autocast(self._device_type, self._dtype)
        )


def _sum_over_tokens(values: Tensor, targets: Tensor) -> Tensor:
    """`values` has one for each target, or is the mean over the counted ones: in each example, or in all."""
    counts = (targets != IGNORED).to(values.device).reshape(values.numel(), -1).sum(1)
    return torch.where(counts > 0, values.flatten() * counts, 0).sum()  # The mean of no tokens is NaN.


def count_examples(targets: Any) -> int:
    """The length of a collated batch: a tensor, a list of strings, or a dict or list of such batches."""
    if isinstance(targets, Mapping):
        return count_examples(next(iter(targets.values())))
    if isinstance(targets, Tensor) or isinstance(targets[0], str | bytes):
        return len(targets)
    return count_examples(targets[0])
