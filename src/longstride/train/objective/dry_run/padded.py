"""Finds out how a model takes padded examples, and whether the padding changes anything that is trained."""

from dataclasses import replace

import torch

from longstride.train.data import Data
from longstride.train.data.fingerprint import describe_example
from longstride.train.data.padding import Padding, collate, shapes_of
from longstride.train.model.gpt import GPT
from longstride.train.model.language import are_close, zero_weights_randomized
from longstride.train.model.pretrained import transformers_model_in
from longstride.train.objective.dry_run.examples import Batch
from longstride.train.objective.dry_run.own_loss import keywords_of
from longstride.train.objective.task import Task
from longstride.train.support.errors import describe
from longstride.train.support.trees import map_tensors, tensors_of


def suit_to_model(data: Data, task: Task) -> Data:
    """Give the data's padding the model's padding token, and an `attention_mask` if the model takes a mask."""
    if data.padding is None:
        return data
    inner = transformers_model_in(task.model)
    token = None if inner is None else getattr(inner.config.get_text_config(), "pad_token_id", None)
    fields = data.padding.longest.keys()
    # With a mask, transformers would ignore the documents that `position_ids` mark.
    has_own = bool(fields & {(0, "attention_mask"), (0, "position_ids")})
    adds_mask = not has_own and {"input_ids", "attention_mask"} <= keywords_of(task.model)
    token = token if isinstance(token, int) and token >= 0 else 0
    return replace(data, padding=replace(data.padding, token=token, adds_mask=adds_mask))


def checked(data: Data, task: Task, device: torch.device) -> Padding | None:
    """Run an example with padding and without. Return the data's padding, with any obstacle that this shows."""
    if (padding := data.padding) is None:
        return None
    if any(hasattr(module, "running_mean") and module.training for module in task.train().model.modules()):
        return replace(padding, obstacle="batch norm would count the padding")
    # A user's own code may fail on a length that it never meets. On a GPU, such a failure can end the process.
    is_known_model = isinstance(task.model, GPT) or transformers_model_in(task.model) is not None
    has_known_measures = all(each.is_built_in for each in task.objective.measures.values())
    if not (padding.lengths_differ or (is_known_model and has_known_measures)):
        untried = "the examples sampled at the start had one length, so your code was not tried on padding"
        return replace(padding, obstacle=untried)
    example = describe_example(data.train, padding.shortest or 0, lambda example: example, None)
    example = padding.with_tensors(example)
    shapes = shapes_of(example)
    if all(shapes[field][0] >= length for field, length in padding.longest.items()):
        # The end is kept, since the targets of a prompt at the start may all be ignored.
        example = padding.changed(example, lambda _, values: values[len(values) // 2 :])
    try:
        # A loss that compares examples may fail on a single example.
        batches = collate([example] * 2), padding.padded([example] * 2, padding.longest)
        with zero_weights_randomized(task.model):
            obstacle = _difference(task.eval(), *map_tensors(lambda each: each.to(device), batches))
    except Exception as error:
        obstacle = f"a trial with padding has failed ({describe(error)})"
    task.train()
    return replace(padding, obstacle=obstacle)


def _difference(task: Task, alone: Batch, padded: Batch) -> str | None:
    """Say what the padding of an example changes, as a phrase that follows "because"."""
    before, after = task.predict(*alone), task.predict(*padded)
    for short, long in zip(tensors_of(before.outputs), tensors_of(after.outputs), strict=True):
        start = long[tuple(map(slice, short.shape))]
        if short.is_floating_point() and not are_close(short, start, task.dtype):
            return "the padding changes the model's outputs. The model must leave it out, as by an attention_mask"
    for short, long in zip(tensors_of(alone[1]), tensors_of(padded[1]), strict=True):
        if short.is_floating_point() and short.shape != long.shape:
            return "only targets that are whole numbers can be ignored"
    for name, measure in task.objective.measures.items():
        if name != "loss" and measure.is_built_in:  # Rounding alone can change an accuracy.
            continue
        scores = task.score([name], before, alone[1])[name], task.score([name], after, padded[1])[name]
        first, second = (total / max(1, float(weight)) for total, weight in scores)
        if not are_close(first, second, task.dtype):
            return f"the padding changes the {name}, which must leave out the targets of -100"
    return None
