"""Runs the model, the loss and the metrics once, so that a mismatch shows now and not after an epoch."""

import warnings

import torch
from torch import nn

from longstride._messages import unknown
from longstride.train import objective
from longstride.train.data.batches import MicroBatch
from longstride.train.data.mixing import Mixer
from longstride.train.errors import TrainingError, describe
from longstride.train.recipe.keys import Recipe
from longstride.train.task import Task


@torch.no_grad()
def try_out(
    recipe: Recipe, task: Task, sample: MicroBatch, examples: int, device: torch.device
) -> Mixer | None:
    """Give `task` its metrics, and return the mixer if there is one. Both depend on what the outputs are."""
    model, mixer = task.model, None
    stage = f"The model {recipe.model.name} cannot take the data"
    try:
        model.eval()
        task.predict(sample.inputs)  # This also gives lazy layers their shapes.
        buffers = [buffer.clone() for buffer in model.buffers()]
        model.train()
        outputs = task.predict(sample.inputs)
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        task.measures |= objective.build_metrics(recipe.metrics, outputs, sample.targets)
        objective.move_to(device, *task.measures.values())
        for name in task.measures:
            measure = f"loss {recipe.loss.name}" if name == "loss" else f"metric {name}"
            stage = f"The {measure} cannot take the model's outputs"
            task.sum_of(name, outputs, sample.targets, torch.float32)
        if recipe.mixup or recipe.cutmix:
            mixer = Mixer(recipe, examples, sample, outputs)
            stage = f"The loss {recipe.loss.name} cannot take mixed targets, which are rows of probabilities"
            task.sum_of("loss", outputs, outputs.float().softmax(1), torch.float32)
    except TrainingError:
        raise
    except Exception as error:
        if "more than 1 value per channel" in str(error):
            raise TrainingError(
                "A micro-batch of this run would hold a single example, which batch norm cannot normalise. "
                'Change batch_size or micro_batch_size, or set last_batch = "drop".'
            ) from None
        raise TrainingError(f"{stage}: {describe(error)}") from error

    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise TrainingError(f"The model {recipe.model.name} has no parameters to train.")
    loss = task.measures["loss"]
    if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        warnings.warn(
            f"The parameters of the loss {recipe.loss.name} are neither trained nor saved. Move them into the "
            "model, or set their requires_grad to False.",
            stacklevel=2,
        )
    if recipe.target_accuracy is not None and "accuracy" not in task.measures:
        raise TrainingError(
            "target_accuracy needs an accuracy: class numbers as targets, or metrics.accuracy."
        )
    names = [*task.measures, *["perplexity"] * task.has_perplexity]
    names += [f"train_{name}" for name in names if recipe.eval_train]
    if recipe.best_metric not in (None, *names):
        raise TrainingError(unknown("best_metric", recipe.best_metric, names))
    return mixer
