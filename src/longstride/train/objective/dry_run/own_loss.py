"""Finds out what loss a model computes itself, as the models of transformers do when they are given labels."""

import inspect
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from longstride._structure.autograd_graph import ancestors, reached_from
from longstride.train.data.base import IGNORED
from longstride.train.objective.dry_run.examples import Batch
from longstride.train.objective.dry_run.watcher import ClassLoss, Watcher
from longstride.train.objective.model_call import ModelCall, is_encoder_decoder, shifted
from longstride.train.support.errors import TrainingError
from longstride.train.support.trees import fields_of, tensors_of


def find_own_loss(
    model: nn.Module, batch: Batch, has_default_loss: bool, *, must_take_targets: bool = False
) -> ModelCall:
    """Return how to call the model.

    The model's own loss replaces the recipe's default loss. The model's penalties are added to any loss.

    Mostly a model's own loss is the cross-entropy of its logits, perhaps with a penalty. Then the trainer computes
    that cross-entropy itself, and passes labels only if the model needs them for something else.
    """
    inputs, targets = batch
    labelled = ModelCall(_way_to_pass_targets(model, inputs, targets))
    needs_labels = labelled.passes in ("labels", "keywords") and _decodes_labels(model, inputs)
    plain, watcher = labelled if needs_labels else ModelCall(), Watcher(targets)
    with torch.enable_grad():
        output = plain_output = plain.run(model, inputs, targets)
        if labelled.passes is not None and (has_default_loss or _scalars(plain_output)):
            # A model that cannot take these targets has no loss for them. The recipe's loss may still take them.
            with nullcontext() if must_take_targets else suppress(Exception), watcher:
                output = labelled.run(model, inputs, targets)
    own, logits = getattr(output, "loss", None), getattr(output, "logits", None)
    if not (isinstance(own, Tensor) and own.requires_grad and own.numel() == 1):
        _check_nothing_is_dropped(model, plain_output)
        return plain

    penalties = _penalties(own, output) if isinstance(logits, Tensor) else {}
    shifts = _shifts_labels(watcher.class_losses, targets) if has_default_loss else None
    passes = plain.passes if output is plain_output else labelled.passes
    call = ModelCall(passes, shifts, uses_own_loss=True, penalties=penalties)
    own = call.prediction(output).own_loss
    if has_default_loss and not _is_cross_entropy(own, logits, targets, watcher.class_losses, shifts):
        return call
    penalties_need_labels = not penalties.keys() <= _scalars(plain_output).keys()
    return ModelCall(passes if penalties_need_labels else plain.passes, shifts, penalties=penalties)


def keywords_of(model: nn.Module) -> set[str]:
    """A wrapper around one module, as from peft or `torch.compile`, is assumed to pass its keyword arguments on."""
    if isinstance(model, torch.jit.ScriptModule):
        return set()
    parameters, children = inspect.signature(model.forward).parameters, list(model.children())
    passes_on = len(children) == 1 and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return set(parameters) | (keywords_of(children[0]) if passes_on else set())


def _way_to_pass_targets(model: nn.Module, inputs: Any, targets: Any) -> Any:
    parameters = keywords_of(model)
    if "return_loss" in parameters:
        return "return_loss"
    if isinstance(targets, dict):
        return "keywords" if targets.keys() <= parameters else None
    if "labels" not in parameters or not isinstance(targets, Tensor):
        return None
    given = inputs.get("labels", targets) if isinstance(inputs, dict) else targets
    return "labels" if getattr(given, "shape", None) == targets.shape else None


def _decodes_labels(model: nn.Module, inputs: Any) -> bool:
    """Without labels, an encoder-decoder model fails, or feeds its decoder with the encoder's inputs."""
    given = inputs.keys() if isinstance(inputs, dict) else set()
    return is_encoder_decoder(model) and not given & {"labels", "decoder_input_ids", "decoder_inputs_embeds"}


def _scalars(output: Any) -> dict[str, Tensor]:
    """The differentiable numbers that an output has beside its `logits` and its `loss`."""
    fields = fields_of(output) if hasattr(output, "logits") else {}
    return {
        name: value
        for name, value in fields.items()
        if name != "loss" and isinstance(value, Tensor) and value.requires_grad and not value.ndim
    }


def _penalties(own: Tensor, output: Any) -> dict[str, float]:
    """The weight in `own` of each of the output's numbers that is not computed from the logits."""
    logits = output.logits.grad_fn
    scalars = {
        name: each for name, each in _scalars(output).items() if logits not in ancestors([each.grad_fn])
    }
    if not scalars:
        return {}
    weights = torch.autograd.grad(own, list(scalars.values()), allow_unused=True)
    return {name: weight.item() for name, weight in zip(scalars, weights, strict=True) if weight is not None}


def _shifts_labels(class_losses: list[ClassLoss], targets: Any) -> bool | None:
    if not (class_losses and isinstance(targets, Tensor) and targets.ndim == 2):
        return None
    seen, length = class_losses[0].targets.flatten(), targets.shape[1]
    if seen.numel() == targets.numel() and torch.equal(seen, targets.flatten().to(seen)):
        return False
    # A model shifts by dropping the first label, and may also add an ignored label at the end.
    last = targets[-1, 1:].to(seen)
    return torch.equal(seen[1 - length :], last) or torch.equal(seen[-length:-1], last) or None


def _is_cross_entropy(
    own: Any, logits: Any, targets: Any, calls: list[ClassLoss], shifts: bool | None
) -> bool:
    if len(calls) != 1 or not isinstance(logits, Tensor) or not isinstance(targets, Tensor):
        return False
    (seen,) = calls
    if seen.ignored != IGNORED or seen.class_weights is not None or logits.shape[:-1] != targets.shape:
        return False
    labels = shifted(targets) if shifts else targets.long()
    ours = torch.nn.functional.cross_entropy(logits.detach().flatten(0, -2).float(), labels.flatten())
    tolerance = max(1e-5, 2 * torch.finfo(own.dtype).eps)
    return torch.allclose(own.detach().float(), ours, rtol=tolerance, atol=1e-6, equal_nan=True)


def _check_nothing_is_dropped(model: nn.Module, output: Any) -> None:
    """If an output has `logits`, the loss gets only those. Any other trainable part of the output would be lost."""
    if not hasattr(output, "logits"):
        return
    way_out = "have the model return a tuple or a dict, and name a loss of your own that takes it"
    if scalars := _scalars(output):
        raise TrainingError(
            f"The model returns {min(scalars)} beside its logits, and no loss that says how much it weighs. To train "
            f"on it, {way_out}. To leave it out, detach it."
        )
    kept = tensors_of(ModelCall().prediction(output))
    dropped = reached_from(tensors_of(fields_of(output))) - reached_from(kept)
    if names := [name for name, param in model.named_parameters() if param in dropped]:
        raise TrainingError(
            f"{names[0]} serves only an output beside the model's logits, so the loss would never train it. To train "
            f"it, give the model's labels as a dict of targets, or {way_out}. To leave it out, freeze it."
        )
