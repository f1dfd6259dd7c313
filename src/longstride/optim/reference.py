"""Compares a model with its reference model, and marks each group with how much wider its layers are."""

import math
from collections.abc import Sequence

from torch import nn
from torch.nn.parameter import is_lazy

from longstride._structure.groups import Group, split
from longstride._structure.heads import SHRUNK_BY
from longstride._structure.layers import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, owned_by
from longstride._structure.stages import is_only_stages
from longstride.integrations.deepspeed import shape_of, whole_shapes
from longstride.optim import widening
from longstride.optim.layouts import matrix_layouts
from longstride.optim.loading.migrations import without_wrappers
from longstride.optim.muon.stage import TRANSPOSED
from longstride.optim.widening import Widening


def with_widenings(groups: list[Group], model: nn.Module, reference: nn.Module | None) -> list[Group]:
    """Split the groups, so that the parameters of each group have the same `Widening`."""
    if reference is None:
        return groups
    if not isinstance(reference, nn.Module):
        raise TypeError(f"reference_model must be a torch.nn.Module, not {type(reference).__name__}.")
    reference_shapes = _reference_shapes(model, reference)
    with whole_shapes(model.parameters()):
        layouts = _layouts(model)
    declared, of_reference = map(_declared_std, (model, reference))
    head = next((module for module in model.modules() if hasattr(module, SHRUNK_BY)), nn.Identity())
    shrunk_by, in_head = getattr(head, SHRUNK_BY, 1.0), set(head.parameters())
    marks: dict[nn.Parameter, Group] = {}
    for param, reference_shape in reference_shapes.items():
        if shape_of(param) == reference_shape and (shrunk_by == 1 or param in in_head):
            continue
        layout = layouts.get(param)
        (outputs, inputs), (old_outputs, old_inputs) = (
            _fans(shape, layout) for shape in (shape_of(param), reference_shape)
        )
        growth = outputs / old_outputs, inputs / old_inputs
        std = declared / of_reference if declared and of_reference and param.ndim > 1 else growth[1] ** -0.5
        # A head's initial weights shrink as the root of its inputs, and so do the gradients of the layers before it.
        grad = growth[0] ** -0.5
        std, grad = (std * shrunk_by, grad) if param in in_head else (std, grad * shrunk_by)
        # Matrices that keep their proportions can share a group, whatever those proportions are.
        aspect = 1.0 if growth[0] == growth[1] or layout is None else old_outputs / old_inputs
        marks[param] = {widening.KEY: Widening(*growth, std, grad, aspect)}
    return [widening.with_placeholder(group) for group in split(groups, marks)]


def _reference_shapes(model: nn.Module, reference: nn.Module) -> dict[nn.Parameter, Sequence[int]]:
    own, theirs = (
        {without_wrappers(name): param for name, param in each.named_parameters(remove_duplicate=False)}
        for each in (model, reference)
    )
    unmatched = own.keys() - theirs.keys() if is_only_stages(model) else own.keys() ^ theirs.keys()
    for name in sorted(unmatched):
        owner = "the model" if name in own else "reference_model"
        raise ValueError(
            f"Only {owner} has the parameter {name}. reference_model must have the model's layers, and differ only "
            "in their widths."
        )
    for name, param in own.items():
        if is_lazy(param) or is_lazy(theirs[name]):
            raise ValueError(f"{name} has no shape yet. Run the model and reference_model once first.")
        shape, other = (tuple(shape_of(each)) for each in (param, theirs[name]))
        if shape != other and (len(shape) != len(other) or 0 in shape + other):
            raise ValueError(
                f"{name} has the shape {shape}, which cannot be compared with reference_model's {other}."
            )
    return {param: shape_of(theirs[name]) for name, param in own.items()}


def _layouts(model: nn.Module) -> dict[nn.Parameter, Group]:
    """Muon's matrices, and also depthwise filters and layers with a single output, which Muon leaves out."""
    plain: dict[nn.Parameter, Group] = {
        param: {TRANSPOSED: isinstance(module, TRANSPOSED_CONVOLUTIONS) and module.groups == 1}
        for module in model.modules()
        for name, param in owned_by(module)
        if isinstance(module, (nn.Linear, *CONVOLUTIONS)) and name == "weight" and param.ndim > 1
    }
    return plain | matrix_layouts(model)


def _fans(shape: Sequence[int], layout: Group | None) -> tuple[int, int]:
    """The outputs, and the inputs that are summed for each output. Vectors and tables sum nothing."""
    if layout is None:
        return math.prod(shape), 1
    rows, columns, *kernel = shape[-2:] if layout.get("flatten") is False else shape
    outputs, inputs = (columns, rows) if layout.get(TRANSPOSED) else (rows, columns)
    return outputs, inputs * math.prod(kernel)


def _declared_std(model: nn.Module) -> float | None:
    """The models of transformers draw their matrices with one standard deviation, at any width."""
    stds = (getattr(getattr(module, "config", None), "initializer_range", None) for module in model.modules())
    return next((std for std in stds if isinstance(std, float)), None)
