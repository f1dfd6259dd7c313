"""Putting a model into the state in which it trains."""

from collections.abc import Iterator

from torch import nn

_HAD_CACHE = "_had_cache_before_training"


def frozen_parts(model: nn.Module) -> list[str]:
    """The names of the modules that stay in evaluation mode while the rest of the model trains.

    A pretrained model arrives in evaluation mode as a whole, so that mode alone does not make a part frozen. The
    part must also have weights, of which none is trained. Batch norm and layers without weights, such as dropout,
    also stay in evaluation mode if the layers around them are in training mode, since somebody has picked them out.
    """
    has_adapters = any(hasattr(module, "peft_config") for module in model.modules())

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        trained = [each for each in module.children() if _is_trained(each) and not _has_statistics(each)]
        picks_out = module.training and all(each.training for each in trained)
        for name, child in module.named_children():
            is_layer = _has_statistics(child) or not list(child.children())
            is_frozen = bool(list(child.parameters())) and not _is_trained(child)
            # peft freezes all of a pretrained model, and still means its dropout to be on.
            if has_adapters and not (picks_out or is_layer):
                is_frozen = False
            if not child.training and (is_frozen or (is_layer and picks_out)):
                yield from (
                    path for path, each in child.named_modules(prefix=prefix + name) if not each.training
                )
            else:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def _is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _has_statistics(module: nn.Module) -> bool:
    return hasattr(module, "running_mean")


def turn_off_caches(model: nn.Module) -> None:
    """With its cache of keys and values on, transformers ignores the boundaries between packed documents."""
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
            config.use_cache = False  # type: ignore[union-attr]
            vars(module)[_HAD_CACHE] = True


def turn_on_caches(model: nn.Module) -> None:
    """Undo `turn_off_caches` in a model or in a copy of it, so that the exported model generates at full speed."""
    for module in model.modules():
        if vars(module).pop(_HAD_CACHE, False):
            module.config.use_cache = True  # type: ignore[union-attr]
