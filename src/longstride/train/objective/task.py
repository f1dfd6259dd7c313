"""A model together with its loss: the one place where a forward pass becomes a number."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from longstride.train.model import modes
from longstride.train.objective.averaging import OverExamples, OverTargets, WeightedSum, are_whole_numbers
from longstride.train.objective.head import PlainHead
from longstride.train.objective.join_point import JoinPoint, copied
from longstride.train.objective.losses import Measure
from longstride.train.objective.model_call import ModelCall, Prediction


@dataclass
class Objective:
    """What the dry run has found out about a model, its loss and its metrics.

    Attributes:
        measures: The "loss" and the metrics.
        is_coupled: Whether training computes the loss on a whole global batch.
        on_whole_batches: The names of the measures that an evaluation computes on whole global batches.
        has_perplexity: Whether the loss is the plain cross-entropy of tokens.
        head: The model's head, if the loss can take its place.
    """

    measures: dict[str, Measure]
    call: ModelCall = field(default_factory=ModelCall)
    is_coupled: bool = False
    on_whole_batches: frozenset[str] = frozenset()
    join_point: JoinPoint = field(default_factory=JoinPoint)
    has_perplexity: bool = False
    head: PlainHead | None = None

    @property
    def loss(self) -> Measure:
        return self.measures["loss"]

    @property
    def shifts_targets(self) -> bool:
        return any(measure.shifts_targets for measure in self.measures.values())


class Task(nn.Module):
    """This, and not the bare model, is what DDP wraps and what `torch.compile` compiles.

    Attributes:
        loss_module: The loss, if it is a module. Its parameters are trained with the model's.
        frozen_parts: The names of the modules that stay in evaluation mode during training.
    """

    def __init__(self, model: nn.Module, loss: Any, device: torch.device, precision: str) -> None:
        super().__init__()
        self.objective = Objective({"loss": Measure(loss)})
        self.model, self.loss_module = model, self.objective.loss.module
        self._device_type, self.dtype = device.type, getattr(torch, precision)
        self.arrived_in_evaluation = set(modes.in_evaluation_mode(model, "model"))
        self.frozen_parts = modes.frozen_parts(nn.ModuleDict({"model": model}))
        if self.loss_module is not None:  # The user has chosen the modes of the loss.
            self.frozen_parts += modes.in_evaluation_mode(self.loss_module, "loss_module")
        modes.turn_off_caches(model)

    def forward(self, inputs: Any, targets: Any, until_join: bool = False) -> Any:
        """Return the training loss as a `WeightedSum`, or with `until_join` the values at the join point."""
        if until_join:
            return self.until_join(inputs, targets)
        return self.training_loss(self.predict(inputs, targets), targets)

    def predict(self, inputs: Any, targets: Any) -> Prediction:
        return self.objective.call.prediction(self.call_model(inputs, targets), self.skipped_head is not None)

    def call_model(self, inputs: Any, targets: Any) -> Any:
        with self.autocast(), self.skipping_head():
            return self.objective.call.run(self.model, inputs, targets)

    def training_loss(self, prediction: Prediction, targets: Any) -> WeightedSum:
        """The loss, with the terms that only training adds."""
        total, weight = self._measure("loss", prediction, targets, torch.float32)
        for share, logits in prediction.auxiliary:
            total = total + share * self._measure("loss", Prediction(logits), targets, torch.float32).sum
        if prediction.penalty is not None:
            total = total + prediction.penalty * weight
        return WeightedSum(total, weight)

    def _measure(self, name: str, prediction: Prediction, targets: Any, dtype: torch.dtype) -> WeightedSum:
        measure = self.objective.measures[name]
        if name == "loss" and prediction.own_loss is not None:
            values, targets = prediction.own_loss, self.objective.call.labels_from(targets)
        else:
            targets, head = measure.targets_from(targets), self.objective.head
            with self.autocast():
                if head is not None and prediction.skips_head:
                    values = head.mean_loss(self.model, prediction.outputs, targets, measure)
                else:
                    values = measure.values(prediction.outputs, targets)
        return _weighted_sum(measure, values, targets, dtype)

    def score(self, names: Collection[str], prediction: Prediction, targets: Any) -> dict[str, WeightedSum]:
        """Compute measures for an evaluation. In float64, any count of right answers is exact."""
        head, measures = self.objective.head, {name: self.objective.measures[name] for name in names}
        if head is None or not prediction.skips_head:
            return {name: self._measure(name, prediction, targets, torch.float64) for name in names}
        targets = self.objective.loss.targets_from(targets)
        with self.autocast():
            values = head.means_per_example(self.model, prediction.outputs, targets, measures)
        return {name: _weighted_sum(measures[name], values[name], targets, torch.float64) for name in names}

    def until_join(self, inputs: Any, targets: Any, point: JoinPoint | None = None) -> Any:
        """Run a micro-batch, and return its values at the join point. At the model's output they are a `Prediction`."""
        point = point or self.objective.join_point
        if not point.modules:
            return self.predict(inputs, targets)
        with point.recording(self.model):
            return self.call_model(inputs, targets)

    def from_join(self, values: Any, inputs: Any, targets: Any, point: JoinPoint) -> Prediction:
        """Go on from the values at the join point, which may be the values of a whole batch."""
        if not point.modules:
            return values
        with point.replaying(self.model, values):
            return self.predict(copied(inputs), targets)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_parts:
            self.get_submodule(name).training = False
        return self

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self._device_type, self.dtype)

    def skipping_head(self) -> AbstractContextManager[Any]:
        """Inside this context, the model returns its last hidden states if it has a `skipped_head`."""
        return nullcontext() if (head := self.skipped_head) is None else head.skipped(self.model)

    @property
    def skipped_head(self) -> PlainHead | None:
        """The model's head, if it is skipped in the task's present mode."""
        head = self.objective.head
        return head if head is not None and (self.training or head.in_evaluation) else None

    @property
    def skipped_head_size(self) -> int | None:
        if (head := self.skipped_head) is None:
            return None
        layer: Any = self.model.get_submodule(head.name)
        return layer.out_features

    def use_head(self, head: PlainHead | None) -> None:
        self.objective.head = head
        if head is not None:
            head.install(self.model)

    @property
    def joins_inside_model(self) -> bool:
        return bool(self.objective.join_point.modules)

    @property
    def counts_targets(self) -> bool:
        """Whether a batch's weight is known only after it has run. Until then an example weighs `usual_weight`."""
        return isinstance(self.objective.loss.averaging, OverTargets)

    @property
    def usual_weight(self) -> int:
        return self.objective.loss.averaging.usual_weight

    @property
    def computes_in_16_bits(self) -> bool:
        return self.dtype != torch.float32 or any(each.itemsize == 2 for each in self.model.parameters())

    def with_model(self, model: nn.Module) -> "Task":
        other = Task(model, self.objective.loss.function, torch.device(self._device_type), "float32")
        other.objective, other.dtype = self.objective, self.dtype
        other.use_head(self.objective.head)
        return other

    def move_objective_to(self, device: torch.device) -> None:
        """Move the tensors that the loss and the metrics hold, such as class weights."""
        for measure in self.objective.measures.values():
            if measure.module is not None:
                measure.module.to(device)
            averaging = measure.averaging
            if isinstance(averaging, OverTargets) and averaging.class_weights is not None:
                averaging.class_weights = averaging.class_weights.to(device)

    def trained(self) -> nn.Module:
        """A module with the model's parameters under their own names, and the loss's under `loss_name`."""
        if self.loss_module is None or not any(each.requires_grad for each in self.loss_module.parameters()):
            return self.model
        both = nn.Module()
        for name, param in self.model.named_parameters(recurse=False):
            both.register_parameter(name, param)
        for name, child in [*self.model.named_children(), (self.loss_name, self.loss_module)]:
            both.add_module(name, child)
        return both

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        """The loss's parameters that the model does not share, under their names in `trained`."""
        of_model = set(self.model.parameters())
        return {name: param for name, param in self.trained().named_parameters() if param not in of_model}

    @property
    def loss_name(self) -> str:
        return "recipe_loss" if hasattr(self.model, "loss") else "loss"


def _weighted_sum(measure: Measure, values: Tensor, targets: Any, dtype: torch.dtype) -> WeightedSum:
    if dtype == torch.float64 and values.device.type == "xla":
        values = values.cpu()  # A TPU has no float64.
    # mixup turns class numbers into probabilities.
    averaging = measure.averaging if are_whole_numbers(targets) else OverExamples()
    return averaging.weighted_sum(values.to(dtype), targets)
