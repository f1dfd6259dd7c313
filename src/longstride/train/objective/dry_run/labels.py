"""Finds out whether targets are the next tokens already, or equal the inputs as transformers wants its labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from longstride.train.data.base import IGNORED
from longstride.train.model.gpt import GPT
from longstride.train.model.language import observe_context
from longstride.train.objective.averaging import OverTargets, are_whole_numbers
from longstride.train.objective.dry_run.examples import Batch, take
from longstride.train.objective.model_call import is_encoder_decoder
from longstride.train.objective.task import Task
from longstride.train.support.errors import TrainingError
from longstride.train.support.trees import map_tensors

# The share of the counted targets that must match. A few may differ, as when padding was replaced by an end token.
_MOSTLY = 0.75


def align_labels(task: Task, examples: Batch, are_next: bool) -> bool:
    """Have each position predict the next token, and return whether the targets had to be shifted for that.

    `are_next` is whether the data says that its targets are the next tokens.
    """
    objective, (inputs, targets) = task.objective, examples
    model_shifts = objective.call.loss_shifts_labels
    tokens: Any = inputs.get("input_ids") if isinstance(inputs, dict) else inputs
    are_sequences = are_whole_numbers(targets) and targets.ndim == 2 and targets.shape[1] > 1
    if is_encoder_decoder(task.model) or not are_sequences:
        return False
    # The shares of the targets that equal their own input token, and that equal the next input token.
    same = following = 0.0
    if are_whole_numbers(tokens) and tokens.shape == targets.shape:
        same, following = _matches(tokens, targets), _matches(tokens[:, 1:], targets[:, :-1])
    are_next = are_next or following > max(same, _MOSTLY)
    # If the targets are neither the inputs nor the next tokens, they are shifted if the model's own loss shifts them.
    equal_inputs = same > max(following, _MOSTLY)
    must_shift = not are_next and (bool(model_shifts) or (equal_inputs and _is_causal(task, inputs, tokens)))

    if objective.call.uses_own_loss and (are_next or must_shift):
        if model_shifts is None and are_next:
            raise TrainingError(
                "The model computes its own loss, and it cannot be seen whether that loss shifts the labels. Name a "
                "loss of your own, which gets the logits and the next tokens."
            )
        # Labels that are shifted already are moved back to the right for a model that will shift them itself.
        objective.call = replace(objective.call, label_shift=must_shift - (model_shifts is not False))
    if must_shift:
        inputs, targets = take(examples, range(2))  # Logits are large.
        outputs = task.predict(inputs, targets).outputs
        for measure in objective.measures.values():
            by_itself = not measure.is_built_in and _shifts_by_itself(measure.function, outputs, targets)
            measure.shifts_targets = not by_itself
            if isinstance(measure.averaging, OverTargets):
                measure.averaging.skips_first = by_itself
    return must_shift


def _matches(tokens: Tensor, targets: Tensor) -> float:
    counted = targets.long() != IGNORED
    return int(((tokens == targets) & counted).sum()) / max(1, int(counted.sum()))


class _OnTokens(nn.Module):
    """Calls the model on tokens alone. Any other inputs are the first example's, with no position masked."""

    def __init__(self, task: Task, inputs: Any) -> None:
        super().__init__()
        self.task, self._others = task, take(inputs, range(1)) if isinstance(inputs, dict) else None
        if self._others is not None and getattr(self._others.get("attention_mask"), "ndim", 0) == 2:
            self._others["attention_mask"].fill_(1)

    def forward(self, tokens: Tensor) -> Any:
        inputs = tokens if self._others is None else self._others | {"input_ids": tokens}
        return self.task.call_model(inputs, tokens)


def _is_causal(task: Task, inputs: Any, tokens: Tensor) -> bool:
    if isinstance(task.model, GPT):  # If it is sharded and has `zero_init`, its outputs show nothing.
        return True
    return (
        observe_context(_OnTokens(task, inputs), tokens[:1], int(tokens.max()) + 1, task.dtype) == "earlier"
    )


def _shifts_by_itself(measure: Callable[..., Any], outputs: Any, targets: Tensor) -> bool:
    """A loss or metric that shifts the targets does not notice when each sequence's first target is wrong."""
    right, wrong = targets.clone(), targets.clone()
    right[:, 0], wrong[:, 0] = 0, 1
    if isinstance(outputs, Tensor) and outputs.shape[:-1] == targets.shape:
        # An accuracy notices only if the outputs are right.
        outputs = torch.zeros_like(outputs).scatter_(-1, right.long().clamp(min=0).unsqueeze(-1), 5.0)
    else:
        outputs = map_tensors(
            lambda each: torch.rand_like(each) if each.is_floating_point() else each, outputs
        )
    first, second = (torch.as_tensor(measure(outputs, each)).double().nan_to_num() for each in (right, wrong))
    return torch.equal(first, second)
