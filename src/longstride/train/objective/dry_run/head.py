"""Finds out whether a language model's head can be skipped, and does not make all the logits to find that out."""

import warnings
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longstride._structure.blocks import is_in_a_list
from longstride.train.data.base import IGNORED
from longstride.train.model.gpt import CappedLinear
from longstride.train.objective import losses
from longstride.train.objective.averaging import are_whole_numbers
from longstride.train.objective.dry_run.examples import Batch
from longstride.train.objective.dry_run.own_loss import find_own_loss
from longstride.train.objective.head import PlainHead
from longstride.train.objective.join_point import copied
from longstride.train.objective.model_call import ModelCall, is_encoder_decoder
from longstride.train.objective.task import Task
from longstride.train.recipe.keys import Recipe
from longstride.train.support.trees import map_tensors, tensors_of

_POSITIONS_TRIED = 32
_LOGITS_WORTH_A_WARNING = 2**26
_ON_CLASS_NUMBERS = (losses.cross_entropy, losses.accuracy, losses.top5_accuracy)


def find_call_and_head(
    task: Task, sample: Batch, recipe: Recipe, may_ignore: bool, micro_batch_size: int
) -> tuple[ModelCall, PlainHead | None]:
    """Return how to call the model, and its head if the loss can take the head's place."""
    model, targets, objective = task.model, sample[1], task.objective
    has_default_loss, name = objective.loss.is_plain_cross_entropy, _declared_head(model, targets)
    obstacle = None if name is None else _obstacle(task, name, sample, recipe)
    call = None
    with task.train().autocast():
        if name is not None and obstacle is None:
            call = _own_loss_on_few_positions(model, name, copied(sample), has_default_loss)
        call = call or find_own_loss(model, copied(sample), has_default_loss)
    if name is None:
        return call, None

    if obstacle is None and call.passes is None and not call.uses_own_loss:
        in_evaluation = all(each.without_options in _ON_CLASS_NUMBERS for each in objective.measures.values())
        return call, PlainHead(name, in_evaluation, not (may_ignore and recipe.average_over == "examples"))
    layer: Any = model.get_submodule(name)
    if (logits := micro_batch_size * targets.shape[1] * layer.out_features) >= _LOGITS_WORTH_A_WARNING:
        warnings.warn(
            f"Each micro-batch makes all its logits, which take {4 * logits / 2**30:.1f} GiB in float32, because "
            f"{obstacle or 'the model computes its own loss from them'}.",
            stacklevel=2,
        )
    return call, None


def _declared_head(model: nn.Module, targets: Any) -> str | None:
    """The name of the layer that `gpt` or a language model of transformers declares to be its head."""
    if is_encoder_decoder(model) or not (are_whole_numbers(targets) and targets.ndim == 2):
        return None
    layer = getattr(model, "get_output_embeddings", lambda: None)()
    name = next((name for name, module in model.named_modules() if module is layer), None)
    return name if hasattr(layer, "out_features") else None


def _obstacle(task: Task, name: str, sample: Batch, recipe: Recipe) -> str | None:
    """Why the head cannot be skipped, as a phrase that follows "because"."""
    layer = task.model.get_submodule(name)
    if task.objective.loss.without_options is not losses.cross_entropy:
        return f"the loss {recipe.loss.name} gets them"
    if recipe.coupled_loss is True or recipe.mixup or recipe.cutmix:
        return "coupled_loss, mixup or cutmix needs them"
    # FSDP2 would free the weights of a head inside a block before the loss reads them.
    if (
        type(layer) not in (nn.Linear, CappedLinear)
        or "forward" in vars(layer)
        or is_in_a_list(task.model, name)
    ):
        return f"its head {name} is not a plain linear layer"
    for training in (False, True):
        with _FakeLogits() as fake, patch.object(layer, "forward", lambda x: fake.logits_for(x, layer)):
            output = task.train(training).call_model(*copied(sample))
        logits = getattr(output, "logits", output)
        if fake.is_used or logits is not fake.logits or logits.shape[:-1] != sample[1].shape:
            return "the model changes them or computes more from them"
    return None


def _own_loss_on_few_positions(
    model: nn.Module, name: str, sample: Batch, has_default_loss: bool
) -> ModelCall | None:
    """The model reads whole sequences, but its head and its loss get only some positions that have a counted target.

    Returns None if the model fails when its head gets only these positions.
    """
    inputs, targets = sample
    first_counted = int((targets.long() != IGNORED).any(0).int().argmax())
    start = max(0, min(first_counted - 1, targets.shape[1] - _POSITIONS_TRIED))
    window = slice(start, start + _POSITIONS_TRIED)
    layer = model.get_submodule(name)
    with suppress(Exception), layer.register_forward_pre_hook(lambda _, given: (given[0][:, window],)):
        return find_own_loss(
            model, (inputs, targets[:, window].contiguous()), has_default_loss, must_take_targets=True
        )
    return None


class _FakeLogits(TorchFunctionMode):
    """Gives the model logits that take no memory, and notes whether the model does more with them than return them."""

    def __init__(self) -> None:
        super().__init__()
        self.logits: Any = None
        self.is_used = False

    def logits_for(self, hidden: Tensor, layer: Any) -> Tensor:
        self.is_used |= self.logits is not None
        self.logits = hidden.new_zeros(()).expand(*hidden.shape[:-1], layer.out_features)
        return self.logits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(each is self.logits for each in tensors_of((args, kwargs))):
            return func(*args, **kwargs)
        if func in (Tensor.float, Tensor.contiguous):
            return self.logits
        if getattr(func, "__name__", "") == "__get__" and isinstance(
            attribute := func(*args), bool | torch.dtype | torch.device
        ):
            return attribute
        self.is_used = True
        args, kwargs = map_tensors(lambda each: each.clone() if each is self.logits else each, (args, kwargs))
        return func(*args, **kwargs)
