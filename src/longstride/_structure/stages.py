"""A model may be one stage of a pipeline. The last layer of an early stage looks like a head, but is none."""

from collections.abc import Collection, Iterable
from weakref import WeakSet

from torch import nn

from longstride import _torch
from longstride._structure.layers import parameters_in

# The layers that were last taken for heads only because no other layer seemed to read their results.
_guessed: WeakSet[nn.Module] = WeakSet()


def stages_in(model: nn.Module) -> dict[nn.Module, bool]:
    """This rank's stages of any pipeline, and for each whether a later stage follows.

    A stage is any live `PipelineStage` of torch, or any `PipelineModule` of DeepSpeed in `model`.
    """
    found = {stage.submod: not stage.is_last for stage in _torch.pipeline_stages()}
    for module in model.modules():
        index, count = (getattr(module, name, None) for name in ("stage_id", "num_stages"))
        if hasattr(module, "topology") and isinstance(index, int) and isinstance(count, int) and count > 1:
            found[module] = index < count - 1
    return found


def in_early_stages(model: nn.Module) -> set[nn.Module]:
    return {module for stage, is_early in stages_in(model).items() if is_early for module in stage.modules()}


def is_only_stages(model: nn.Module) -> bool:
    """Whether the model is only this rank's part of a pipeline."""
    staged = parameters_in(stages_in(model))
    return bool(staged) and staged.issuperset(model.parameters())


def refuse_traced(model: nn.Module) -> None:
    """`torch.distributed.pipelining.pipeline` replaces every layer with a graph, whatever kind of layer it was."""
    if any(type(module).__name__ == "InterpreterModule" for module in model.modules()):
        raise ValueError(
            "This model has been traced, so its norms and embeddings cannot be told from its other layers. Make the "
            "groups from the original model, which has the same parameters, and keep those of this rank's stages."
        )


def note_guessed_heads(layers: Iterable[nn.Module], guessed: Collection[nn.Module]) -> None:
    _guessed.difference_update(layers)
    _guessed.update(guessed)


def refuse_mistaken_heads(params: set[nn.Parameter]) -> None:
    """Raise if groups were made for a stage before its `PipelineStage`, which would have shown that it has no head."""
    mistaken = {layer for layer in _guessed if not params.isdisjoint(layer.parameters())}
    for stage in _torch.pipeline_stages() if mistaken else ():
        for name, module in () if stage.is_last else stage.submod.named_modules():
            if module in mistaken:
                raise ValueError(
                    f"The parameter groups take the layer {name!r} for the model's head, but it is in stage "
                    f"{stage.stage_index} of a pipeline. Make the PipelineStage before the groups."
                )
