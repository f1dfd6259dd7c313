"""A language model's head that never makes all its logits, which would be most of the model's memory.

While the head is skipped, it returns its input, so the model returns its last hidden states in place of the logits.
The built-in loss and metrics then apply the head themselves, to a chunk of tokens at a time.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longstride.train.data.base import IGNORED
from longstride.train.objective import chunked
from longstride.train.objective.losses import Measure, mean_per_example


class PlainHead(NamedTuple):
    """A linear layer whose result the model returns unchanged, and uses for nothing else.

    Attributes:
        name: The layer's name in the model.
        in_evaluation: Whether an evaluation can skip the layer too, because all the metrics are built in.
        weighs_tokens_alike: Whether every counted token weighs the same in the loss. That is not so in a mean over
            examples, if the examples differ in their numbers of counted tokens.
    """

    name: str
    in_evaluation: bool
    weighs_tokens_alike: bool

    def install(self, model: nn.Module) -> None:
        """Make the layer of this model skippable. Outside `skipped`, the model computes what it did before."""
        layer: Any = model.get_submodule(self.name)
        layer.is_skipped, layer.forward = False, partial(_forward_unless_skipped, layer)

    @contextmanager
    def skipped(self, model: nn.Module) -> Iterator[None]:
        layer: Any = model.get_submodule(self.name)
        layer.is_skipped = True
        try:
            yield
        finally:
            layer.is_skipped = False

    def mean_loss(self, model: Any, hidden: Tensor, targets: Tensor, loss: Measure) -> Tensor:
        """The mean cross-entropy of a micro-batch, with its gradient."""
        counted = targets.long() != IGNORED
        weights = (
            None
            if self.weighs_tokens_alike
            else (counted / counted.sum(1, keepdim=True).clamp(min=1)).flatten()
        )
        total = chunked.summed_cross_entropy(
            model.get_submodule(self.name),
            hidden.flatten(0, 1),
            targets.flatten().long(),
            weights,
            loss.label_smoothing,
            compiles=torch.compiler.is_compiling(),
        )
        return total / (counted.sum().clamp(min=1) if weights is None else max(1, len(targets)))

    def means_per_example(
        self, model: Any, hidden: Tensor, targets: Tensor, measures: Mapping[str, Measure]
    ) -> dict[str, Tensor]:
        """What each measure would give on all the logits, without a gradient."""
        functions = [measure.function for measure in measures.values()]
        layer = model.get_submodule(self.name)
        values = chunked.values_per_token(layer, hidden.flatten(0, 1), targets.flatten(), functions)
        return {name: mean_per_example(each, targets) for name, each in zip(measures, values, strict=True)}


def _forward_unless_skipped(layer: Any, hidden: Tensor) -> Tensor:
    # The copy is the layer's own node in the autograd graph, by which the dry run recognises an output layer.
    return hidden.clone() if layer.is_skipped else type(layer).forward(layer, hidden)
