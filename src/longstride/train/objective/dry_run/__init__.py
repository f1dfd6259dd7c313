"""Runs the model, the loss and the metrics on a few examples before training, to fill in the task's `Objective`.

Each question has a module. `own_loss`: does the model compute a loss itself? `head`: can the loss do without the
logits? `labels`: must the targets be shifted? `coupling`: is the loss a weighted mean over micro-batches? `joining`:
if not, where can micro-batches be joined? `padded`: can examples of unequal length share a micro-batch?

A mismatch between the model, the data and the loss also shows here, before the run has written anything.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parameter import is_lazy

from longstride._messages import unknown
from longstride._structure.autograd_graph import reached_from
from longstride._structure.observed_heads import observe_output_layers
from longstride.train.data import Data
from longstride.train.data.batches import MicroBatch, Splitter
from longstride.train.data.padding import Padding
from longstride.train.data.vision.mixing import Mixer
from longstride.train.model import modes
from longstride.train.model.buffers import keeping_buffers
from longstride.train.objective import losses
from longstride.train.objective.averaging import OverTargets, are_whole_numbers
from longstride.train.objective.dry_run import coupling, joining, padded
from longstride.train.objective.dry_run.examples import Batch, may_have_ignored_targets, pick_examples
from longstride.train.objective.dry_run.head import find_call_and_head
from longstride.train.objective.dry_run.labels import align_labels
from longstride.train.objective.dry_run.watcher import Watcher
from longstride.train.objective.join_point import copied
from longstride.train.objective.model_call import Prediction
from longstride.train.objective.task import Task
from longstride.train.recipe.keys import Recipe
from longstride.train.support.errors import TrainingError, describe
from longstride.train.support.seeding import generator_states
from longstride.train.support.trees import map_tensors, tensors_of

# A metric that gives one number for a batch gets whole global batches, unless their outputs are larger than this.
_MOST_BYTES_FOR_METRICS = 1 << 30


class Findings(NamedTuple):
    """What the dry run has found, beside the task's objective.

    Attributes:
        decides_in_python: Whether a forward pass reads values or draws numbers on the host, and so may skip blocks.
        notes: What the user should know.
    """

    mixer: Mixer | None
    padding: Padding | None
    decides_in_python: bool
    notes: list[str]


@torch.no_grad()
def dry_run(
    recipe: Recipe, task: Task, data: Data, sample: MicroBatch, device: torch.device, splitter: Splitter
) -> Findings:
    """Fill in `task.objective`.

    Args:
        sample: The smallest micro-batch that the run will have, or else two examples.
        splitter: How the run divides its batches among ranks and micro-batches.
    """
    objective, batches = task.objective, (sample, pick_examples(data, recipe.seed))
    sample, examples = map_tensors(lambda tensor: tensor.to(device), batches)
    is_causal_text, may_ignore = data.sequence_length is not None, may_have_ignored_targets(data)
    is_split = splitter.divides(max(recipe.batch_sizes))
    objective.measures |= losses.build_metrics(recipe.metrics)
    task.move_objective_to(device)

    cannot_take_data = _explaining(f"The model {recipe.model.name} cannot take the data")
    with cannot_take_data, _trying_out(task, sample[:2], recipe.activation_checkpointing):
        objective.call, head = find_call_and_head(
            task, sample[:2], recipe, may_ignore, splitter.micro_batch_size
        )
        if head is not None and head.in_evaluation:  # A user's own metric has to be tried on the logits.
            task.use_head(head)
        prediction, decides_in_python = _observe_model(task, sample[:2])
        _set_up_measures(task, prediction.outputs, sample.targets, recipe.average_over, may_ignore)
        with _explaining(f"The loss {recipe.loss.name} or a metric cannot take the model's outputs"):
            is_shifted = align_labels(task.eval(), examples, is_causal_text)
        batch_metrics = _try_measures(task.train(), recipe.loss.name, prediction, sample.targets)
        mixer = None
        if recipe.mixup or recipe.cutmix:
            mixer = Mixer(recipe, len(data.train), sample, prediction.outputs)
            _try_mixed_targets(task, recipe.loss.name, prediction)

        if recipe.coupled_loss is not False:
            coupling.settle(task, examples, recipe, may_ignore)
            bytes_each = sum(each.nbytes for each in tensors_of(prediction)) / len(sample.spec.indices)
            fits = max(recipe.batch_sizes) * bytes_each <= _MOST_BYTES_FOR_METRICS
            if objective.is_coupled and is_split:
                joining.check_can_be_joined(task, examples)
            elif not objective.is_coupled and batch_metrics and fits:
                # A metric such as the F1 score couples examples too. Joining for a metric costs no second pass.
                objective.join_point, _ = joining.join_at_output(task, examples)
                if objective.join_point.layouts:
                    objective.on_whole_batches = batch_metrics
        padding = padded.checked(data, task, device)
    task.use_head(head)
    task.move_objective_to(device)

    by_tokens = is_causal_text or {"tokens": True, "auto": is_shifted, "examples": False}[recipe.average_over]
    is_plain = objective.loss.is_plain_cross_entropy and not objective.call.uses_own_loss
    objective.has_perplexity = is_plain and by_tokens and "perplexity" not in recipe.metrics
    _check_keys(recipe, task, data)
    notes = []
    if padding is not None and padding.lengths_differ and splitter.micro_batch_size > 1:
        padding.check_is_possible()
        notes.append(
            "The examples differ in their lengths, so each micro-batch is padded to its longest example."
        )
    if is_shifted:
        notes.append("The targets are labels as transformers has them: each position predicts the next one.")
    if objective.call.uses_own_loss:
        notes.append("The loss is the model's own.")
    if objective.is_coupled and is_split:
        notes.append(
            "The loss is computed on whole global batches, as it may couple examples. Several micro-batches then take "
            "a second forward pass each. coupled_loss = false keeps the loss within each micro-batch."
        )
    return Findings(mixer, padding, decides_in_python, notes)


@torch.no_grad()
def try_forward_passes(recipe: Recipe, task: Task, sample: MicroBatch, device: torch.device) -> None:
    """See that the model still runs in both modes, after it has been sharded."""
    batch = map_tensors(lambda tensor: tensor.to(device), sample[:2])
    with _explaining(f"The model {recipe.model.name} cannot take the data"), _trying_out(task, batch, False):
        for training in (False, True):
            task.train(training).predict(*copied(batch))


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    """Turn an exception into a message that starts with `problem`."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:
        if "more than 1 value per channel" in str(error):
            raise TrainingError(
                "A micro-batch of this run would hold a single example, which batch norm cannot normalise. "
                'Change batch_size or micro_batch_size, or set last_batch = "drop".'
            ) from None
        raise TrainingError(f"{problem}: {describe(error)}") from error


@contextmanager
def _trying_out(task: Task, sample: Batch, saves_memory: bool) -> Iterator[None]:
    """Run the model without changing its buffers, and without compiling any parts that the user has compiled."""
    # The blocks do not yet recompute their activations, which may not all fit. So autograd saves only single numbers.
    sparing = saved_tensors_hooks(
        lambda each: each.detach() if each.numel() == 1 else None, lambda kept: kept
    )
    with torch.compiler.set_stance("force_eager"), sparing if saves_memory else nullcontext():
        if any(map(is_lazy, [*task.model.parameters(), *task.model.buffers()])):
            task.eval().predict(*copied(sample))  # This gives lazy layers their shapes.
        with keeping_buffers(task):
            yield


def _observe_model(task: Task, sample: Batch) -> tuple[Prediction, bool]:
    """Learn which of the model's parts are teachers, and which layers are its heads.

    Returns a prediction in training mode, and `decides_in_python`.
    """

    def predict(training: bool = True) -> Prediction:
        return task.train(training).predict(*copied(sample))

    task.frozen_parts += modes.teachers(task, task.arrived_in_evaluation, predict)
    observe_output_layers(task.model, predict)
    predict(training=False)
    # Only Python's and NumPy's generators count, because on a CPU dropout draws from torch's.
    generators = generator_states()[1:]
    with Watcher() as watcher:
        prediction = predict()
    return prediction, watcher.reads_values or generator_states()[1:] != generators


def _set_up_measures(task: Task, outputs: Any, targets: Any, average_over: str, may_ignore: bool) -> None:
    """Add the accuracy if the targets are class numbers, and give each measure the averaging that the recipe wants."""
    objective, is_counted = task.objective, are_whole_numbers(targets)
    if average_over == "tokens" and not is_counted:
        raise TrainingError('average_over = "tokens" needs targets that are one tensor of whole numbers.')
    has_scores = is_counted and isinstance(outputs, Tensor) and outputs.shape[:-1] == targets.shape
    if has_scores and outputs.shape[-1] > 1:
        first = {"loss": objective.loss, "accuracy": losses.Measure(losses.accuracy)}
        objective.measures = first | objective.measures
    # If no target is ignored, the mean over examples is also the mean over tokens.
    is_regression = objective.loss.without_options is losses.mean_squared_error
    if is_counted and may_ignore and average_over != "examples" and not is_regression:
        for measure in objective.measures.values():
            measure.averaging = OverTargets(targets[0].numel())


def _try_measures(task: Task, loss_name: str, prediction: Prediction, targets: Any) -> frozenset[str]:
    """Compute the loss and each metric once. Returns the names of the metrics that give one number for a batch."""
    if prediction.skips_head:
        with _explaining(f"The loss {loss_name} cannot take the model's outputs"):
            task.score(task.objective.measures, prediction, targets)
        return frozenset()
    batch_metrics = set()
    for name, measure in task.objective.measures.items():
        if name == "loss" and task.objective.call.uses_own_loss:
            continue
        subject = f"The loss {loss_name}" if name == "loss" else f"The metric {name}"
        with _explaining(f"{subject} cannot take the model's outputs"), torch.enable_grad(), task.autocast():
            values = measure.values(prediction.outputs, given := measure.targets_from(targets))
            measure.averaging.weighted_sum(values.float(), given)
        if name != "loss" and not values.ndim:
            batch_metrics.add(name)
        if name == "loss" and not reached_from([values]) <= set(task.parameters()):
            raise TrainingError(
                f"The loss {loss_name} uses a tensor that requires a gradient, and that the trainer could neither "
                "train nor save. Make the loss a torch.nn.Module with that tensor as a parameter, or freeze it."
            )
    return frozenset(batch_metrics)


def _try_mixed_targets(task: Task, loss_name: str, prediction: Prediction) -> None:
    problem = f"The loss {loss_name} cannot take mixed targets, which are rows of probabilities"
    if task.objective.call.passes is not None:
        raise TrainingError(f"{problem}, since the model needs class numbers as its labels.")
    with _explaining(problem):
        task.training_loss(prediction, prediction.outputs.float().softmax(1))


def _check_keys(recipe: Recipe, task: Task, data: Data) -> None:
    """Refuse the recipe's keys that this objective cannot serve."""
    scores = [*task.objective.measures, *(["perplexity"] if task.objective.has_perplexity else [])]
    if not any(parameter.requires_grad for parameter in task.parameters()):
        raise TrainingError(f"The model {recipe.model.name} has no parameters to train.")
    if recipe.target_accuracy is not None and "accuracy" not in scores:
        raise TrainingError(
            "target_accuracy needs an accuracy: class numbers as targets, or metrics.accuracy."
        )
    if recipe.noise_scale and task.objective.is_coupled:
        raise TrainingError(
            "noise_scale compares the gradients of single examples, and a loss that couples examples has none. Set "
            "noise_scale = false, or coupled_loss = false."
        )
    prefixes = [*(f"{name}/" for name in data.test_sets if name), *(["train_"] if recipe.eval_train else [])]
    scores += [prefix + name for prefix in prefixes for name in scores]
    if recipe.best_metric not in (None, *scores):
        raise TrainingError(unknown("best_metric", recipe.best_metric, scores))
