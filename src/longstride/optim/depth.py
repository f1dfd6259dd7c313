"""How deep in a model each parameter lies, for rates that fall towards its input."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

DEPTH = "layer_decay_depth"
"""The key that marks a group of `layer_decay`. An optimizer applies such a group's `lr_scale` to any rate."""

_LISTS = (nn.Sequential, nn.ModuleList)
# What the stages of a convolutional network call their own lists of blocks.
_STAGE_LISTS = ("layers", "blocks")


def depths_of(model: nn.Module) -> dict[int, int]:
    """By each parameter's id: 0 for the stem and the embeddings, one more for each block, and the most for the head."""
    numbers = _timms_numbers(model) or {
        id(param): number
        for number, block in reversed(list(enumerate(blocks_in(model), start=1)))
        for param in block.parameters()
    }
    if not numbers:
        raise ValueError(
            "layer_decay needs a model whose blocks are in an nn.Sequential or nn.ModuleList, and this one has "
            "none. Make the groups yourself, each with its own lr."
        )
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    depths, last, head = {}, -1, max(numbers.values()) + 1
    for name, param in model.named_parameters():
        if id(param) in numbers:
            depths[id(param)] = last = numbers[id(param)]
        elif id(param) in tables:
            depths[id(param)] = 0
        elif "final" in name:  # Some models make their last norm before their blocks.
            depths[id(param)] = head
        else:  # What lies between two blocks goes with the later one.
            depths[id(param)] = last + 1
    in_use = {depth: rank for rank, depth in enumerate(sorted(set(depths.values())))}
    return {key: in_use[depth] for key, depth in depths.items()}


def _timms_numbers(model: nn.Module) -> dict[int, int]:
    """A model of timm says what its layers are. Its head is in none of them."""
    backbone: Any = next((each for each in model.modules() if hasattr(each, "group_matcher")), None)
    if backbone is None:
        return {}
    from timm.models import group_parameters

    numbers = group_parameters(backbone, backbone.group_matcher(coarse=False), reverse=True)
    return {id(param): numbers[name] + 1 for name, param in backbone.named_parameters() if name in numbers}


def blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The items of a model's lists of layers, with its stages taken apart."""
    if not isinstance(module, _LISTS):
        for child in module.children():
            yield from blocks_in(child)
        return
    blocks: list[nn.Module] = []
    for item in filter(_has_weights, module):
        is_stage = isinstance(item, _LISTS) and any(_is_composite(each) for each in item)
        if is_stage or any(isinstance(getattr(item, name, None), _LISTS) for name in _STAGE_LISTS):
            blocks += blocks_in(item)
        elif blocks and all(param.ndim <= 1 for param in item.parameters()):
            blocks[-1] = nn.ModuleList([blocks[-1], item])  # A norm goes with the layer before it.
        else:
            blocks.append(item)
    yield from blocks


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_composite(module: nn.Module) -> bool:
    return any(map(_has_weights, module.children()))


def with_layer_decay(
    groups: Sequence[dict[str, Any]], model: nn.Module, decay: float
) -> list[dict[str, Any]]:
    """Split groups by depth. The head's come first, since a scheduler takes the first group's rate as the base."""
    depths = depths_of(model)
    top = max(depths.values())
    parts = [
        part | {DEPTH: depth, "lr_scale": part.get("lr_scale", 1.0) * decay ** (top - depth)}
        for group in groups
        for depth, part in split(group, depths).items()
    ]
    return sorted(parts, key=lambda part: -part[DEPTH])


def split(group: dict[str, Any], kinds: Mapping[int, Any]) -> dict[Any, dict[str, Any]]:
    """A group like `group` for each kind among its parameters. `kinds` is by their ids, and may leave some out."""
    parts: dict[Any, dict[str, Any]] = {}
    for name, param in zip(group["param_names"], group["params"], strict=True):
        part = parts.setdefault(kinds.get(id(param)), group | {"params": [], "param_names": []})
        part["params"].append(param)
        part["param_names"].append(name)
    return parts
