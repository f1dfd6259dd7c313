"""Targets for next-token training, which come shifted already, or equal the inputs as transformers wants them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from longstride.train.data.text import IGNORED
from longstride.train.errors import TrainingError
from longstride.train.gpt import GPT
from longstride.train.objective.measures import Measure, is_built_in
from longstride.train.objective.task import Task
from longstride.train.objective.weighing import OverTargets, are_whole_numbers

# The share of the counted targets that must match. A few may differ, as where padding became an end token.
_MOSTLY = 0.75


def align_labels(task: Task, inputs: Any, targets: Any, model_shifts: bool | None, are_next: bool) -> bool:
    """Have each position predict the next token, and return whether the targets had to be shifted for that.

    Args:
        model_shifts: Whether the model's own loss shifts its labels, or None if that was not seen.
        are_next: Whether the data says that its targets are the next tokens.
    """
    objective = task.objective
    tokens: Any = inputs.get("input_ids") if isinstance(inputs, dict) else inputs
    has_decoder = getattr(getattr(task.model, "config", None), "is_encoder_decoder", False)
    if has_decoder or not (are_whole_numbers(targets) and targets.ndim == 2 and targets.shape[1] > 1):
        return False
    same = following = 0.0
    if are_whole_numbers(tokens) and tokens.shape == targets.shape:
        same, following = _matches(tokens, targets), _matches(tokens[:, 1:], targets[:, :-1])
    are_next = are_next or following > max(same, _MOSTLY)
    # Targets that are neither the inputs nor the next ones mean what they mean to the model's own loss.
    must_shift = not are_next and bool(
        model_shifts or (same > max(following, _MOSTLY) and _is_causal(task, inputs, tokens, targets))
    )

    if objective.call.uses_own_loss and (are_next or must_shift):
        if model_shifts is None and are_next:
            raise TrainingError(
                "The model computes its own loss, and it cannot be seen whether that loss shifts the labels. Name a "
                "loss of your own, which gets the logits and the next tokens."
            )
        objective.call = replace(objective.call, label_shift=must_shift - (model_shifts is not False))
    if must_shift:
        outputs = task.predict(inputs, targets).outputs
        for name, measure in objective.measures.items():
            if is_built_in(measure) or not _shifts_by_itself(measure, outputs, targets):
                objective.shifted_for |= {name}
            elif isinstance(weighing := objective.weighing(name), OverTargets):
                objective.weighings[name] = replace(weighing, skips_first=True)
    return must_shift


def _matches(tokens: Tensor, targets: Tensor) -> float:
    counted = targets.long() != IGNORED
    return int(((tokens == targets) & counted).sum()) / max(1, int(counted.sum()))


def _is_causal(task: Task, inputs: Any, tokens: Tensor, targets: Tensor) -> bool:
    """Whether earlier tokens change later outputs, and later tokens leave earlier outputs alone."""
    if isinstance(task.model, GPT):  # With `zero_init` its outputs show nothing.
        return True

    def outputs_for(others: Tensor) -> Any:
        return task.predict(
            inputs | {"input_ids": others} if isinstance(inputs, dict) else others, targets
        ).outputs

    outputs = outputs_for(tokens)
    if not isinstance(outputs, Tensor) or outputs.shape[:-1] != tokens.shape:
        return False
    # Padding may fill most of a sequence, so the first token is set against all the others.
    first, rest = slice(None, 1), slice(1, None)
    influences = []
    for changed, watched in ((first, rest), (rest, first)):
        others = tokens.clone()
        others[:, changed] = torch.where(tokens == tokens.max(), tokens.min(), tokens.max())[:, changed]
        influences.append((outputs_for(others) - outputs)[:, watched].abs().max().item())
    return influences[1] < 0.02 * influences[0]


def _shifts_by_itself(measure: Measure, outputs: Any, targets: Tensor) -> bool:
    """A loss or metric that shifts the targets does not notice when each sequence's first target is wrong."""
    if not isinstance(outputs, Tensor) or outputs.shape[:-1] != targets.shape:
        return True
    right, wrong = targets[:1].clone(), targets[:1].clone()
    right[:, 0], wrong[:, 0] = 0, 1
    perfect = torch.zeros_like(outputs[:1]).scatter(-1, right.long().clamp(min=0).unsqueeze(-1), 5.0)
    first, second = (torch.as_tensor(measure(perfect, each)).double().nan_to_num() for each in (right, wrong))
    return torch.equal(first, second)
