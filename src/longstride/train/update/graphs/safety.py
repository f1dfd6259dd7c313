"""The reasons why a CUDA graph would not compute what eager code does. Each is a phrase that follows "because"."""

import warnings
from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from longstride import _cuda_graphs
from longstride.train.distributed.strategies import Strategy
from longstride.train.objective.task import Task
from longstride.train.recipe.keys import Recipe
from longstride.train.support import seeding
from longstride.train.support.errors import TrainingError
from longstride.train.update.optimizer import class_of, fused_base

# cuDNN and atomic additions round differently each time, and 16-bit activations magnify the difference.
_DISAGREEMENT_ALLOWED = 0.02


def wants_graphs(recipe: Recipe, strategy: Strategy) -> bool:
    """Decide from the recipe alone, before anything is built."""
    insists = recipe.cuda_graphs is True
    if not recipe.cuda_graphs or not (insists or _cuda_graphs.has_graphs(strategy.cluster.device)):
        return False
    reason = _ruled_out(recipe, strategy)
    if reason is None and not insists:
        reason = _not_known_to_be_safe(recipe, strategy.cluster.world_size)
    if reason is not None:
        refuse(reason, insists=insists, is_main=strategy.cluster.is_main)
    return reason is None


def refuse(reason: str, *, insists: bool, is_main: bool) -> None:
    if insists:
        raise TrainingError(f"cuda_graphs = true, but updates cannot be replayed, because {reason}.")
    if is_main:
        warnings.warn(f"Updates run without CUDA graphs, because {reason}.", stacklevel=2)


def _ruled_out(recipe: Recipe, strategy: Strategy) -> str | None:
    device, has_ranks = strategy.cluster.device, strategy.cluster.world_size > 1
    reasons = {
        f"the device is {device.type}": not _cuda_graphs.has_graphs(device),
        strategy.rules_out_graphs: strategy.rules_out_graphs,
        "find_unused_parameters says that the passes may differ": has_ranks and recipe.find_unused_parameters,
        "an outside optimizer takes its learning rate from Python": fused_base(recipe.optimizer) is None,
        "noise_scale keeps its sums in Python": recipe.noise_scale,
        "activation_checkpointing saves the generator's state on the host": recipe.activation_checkpointing,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _not_known_to_be_safe(recipe: Recipe, world_size: int) -> str | None:
    advice = "Set cuda_graphs = true to use them, or false to silence this"
    own_code = {"model": recipe.model.name, "loss": recipe.loss.name}
    # torch wraps the step of each class for its hooks.
    if unwrap(class_of(recipe.optimizer).step) is not unwrap(fused_base(recipe.optimizer).step):
        own_code["optimizer"] = recipe.optimizer.name
    for kind, name in own_code.items():
        if ":" in name and not name.startswith(("torch.nn:", "torch.nn.functional:")):
            return f"a graph would freeze whatever the {kind} {name} decides in Python. {advice}"
    if world_size > 1:
        return f"they have not been run under DDP on several GPUs. {advice}"
    return None


def watch(work: Callable[[], None], what: str, task: Task, device: torch.device) -> str | None:
    """Run `work` eagerly, and see whether it does anything that a replay would leave out or could not do."""
    generators, attributes = seeding.generator_states(), _attributes(task)
    observed = _cuda_graphs.observe(work, device)
    if observed.has_waited:
        return f"{what} waits for the device, as item(), nonzero() and a copy from the host do"
    if seeding.generator_states() != generators:
        return f"{what} draws random numbers on the host"
    if changed := sorted(name for name, _ in _attributes(task).items() - attributes.items()):
        return f"{what} assigns to {changed[0]} in Python"
    # The graphs need memory in addition to the eager passes', and the check holds two copies of the gradients.
    gradients = sum(param.nbytes for param in task.parameters() if param.requires_grad)
    if (needed := 2 * (observed.bytes_borrowed + gradients)) > observed.bytes_free:
        return f"they need {needed / 2**30:.1f} GiB on the device, which has {observed.bytes_free / 2**30:.1f} free"
    return None


def _attributes(task: Task) -> dict[str, Any]:
    """The plain values that the model's and the loss's modules hold, and the addresses of their tensors."""
    modules = list(task.model.named_modules(prefix="model"))
    if task.loss_module is not None:
        modules += task.loss_module.named_modules(prefix="loss")
    values: dict[str, Any] = {}
    for prefix, module in modules:
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, value in [*vars(module).items(), *own]:
            if isinstance(value, Tensor) and value.layout == torch.strided:
                values[f"{prefix}.{name}"] = value.data_ptr()
            elif isinstance(value, int | float | str):
                values[f"{prefix}.{name}"] = repr(value)
    return values


def missing_gradient(task: Task) -> str | None:
    for name, param in task.trained().named_parameters():
        if param.requires_grad and param.grad is None:
            return f"{name} gets no gradient, and a graph would leave it out for good"
    return None


def differs(before: Sequence[Tensor], eager: Sequence[Tensor], replayed: Sequence[Tensor]) -> bool:
    """Whether a replay has changed tensors in another way than the eager pass did."""
    moved = apart = 0.0
    for start, wanted, got in zip(before, eager, replayed, strict=True):
        dtype = torch.promote_types(start.dtype, torch.float32)
        start, wanted, got = (each.to(dtype) for each in (start, wanted, got))
        change = torch.dist(start, wanted).item()
        if change < float("inf"):  # Under loss scaling, a gradient may have overflowed.
            moved, apart = moved + change**2, apart + torch.dist(got, wanted).item() ** 2
    return not apart <= _DISAGREEMENT_ALLOWED**2 * moved
