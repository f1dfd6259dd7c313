"""Builds the model that a recipe names: a built-in model, a library's, or the user's own."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from longstride._messages import unknown
from longstride._structure.heads import SHRUNK_BY, head_of, output_layers
from longstride.train.data import Data
from longstride.train.model import special_tokens
from longstride.train.model.classifiers import lenet, mlp, resnet9
from longstride.train.model.gpt import gpt
from longstride.train.model.pretrained import library_of
from longstride.train.recipe.keys import Recipe, Table
from longstride.train.recipe.options import arguments_for, unknown_option
from longstride.train.support import plugins
from longstride.train.support.devices import on_host
from longstride.train.support.errors import TrainingError

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "lenet": lenet, "resnet9": resnet9, "gpt": gpt}


def build_model(table: Table, data: Data, inputs: Any, *, on_meta: bool = False) -> nn.Module:
    """Build a recipe's model for its data. `inputs` is a sample batch."""
    library, name = library_of(table)
    # The user's own function builds its model on whatever default device the user has set.
    device = torch.device("meta") if on_meta else nullcontext() if library == "own" else on_host()
    if library in _LIBRARIES:
        with plugins.building("model", table.name), device:
            return _LIBRARIES[library](name, table.options, data)
    if ":" not in table.name and "." in table.name:
        raise TrainingError(unknown("model library", library, _LIBRARIES))
    if ":" not in table.name and table.name not in BUILT_IN:
        raise TrainingError(
            unknown("model", table.name, BUILT_IN)
            + f" Or name a library's, such as torchvision.{table.name}, or your own as module:function."
        )
    function = plugins.find("model", table.name, BUILT_IN)
    offered = {
        "input_shape": tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None,
        "num_classes": data.num_classes,
        "vocab_size": data.vocab_size,
    }
    with plugins.building("model", table.name), device:
        model = function(**arguments_for(function, "model", table.options, **offered))
    if not isinstance(model, nn.Module):
        raise TrainingError(f"{table.name} must return a torch.nn.Module, not {type(model).__name__}.")
    special_tokens.adopt_special_tokens(model, data)
    return model


def build_reference_model(recipe: Recipe, data: Data, inputs: Any) -> nn.Module | None:
    if (table := recipe.reference_table) is None:
        return None
    try:
        return build_model(table, data, inputs)
    except TrainingError as error:
        raise TrainingError(f"Cannot build the model with the options in reference_model. {error}") from None


def shrink_head(table: Table, model: nn.Module, reference: nn.Module | None) -> None:
    """Make a built-in model's head start in inverse proportion to its width, as μP does.

    With torch's larger initial weights, an equal change of the features would move a wide model's logits further. Any
    other model is left as it is, because its head may be trained, or may be small already.
    """
    if reference is None or table.name not in BUILT_IN:
        return
    head, narrow = (
        [layer for layer in each.modules() if isinstance(layer, nn.Linear)][-1:]
        for each in (model, reference)
    )
    for layer, other in zip(head, narrow, strict=False):
        factor = (other.in_features / layer.in_features) ** 0.5
        layer.weight.detach().mul_(factor)
        setattr(layer, SHRUNK_BY, factor)


def _torchvision(name: str, options: dict[str, Any], data: Data) -> nn.Module:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise TrainingError(unknown("torchvision model", name, models.list_models()))
    options = _without_none(num_classes=data.num_classes) | options
    if not (options.get("weights") or options.get("pretrained")):
        return models.get_model(name, **options)
    # torchvision loads its weights only into a model with their own classes, so the heads are replaced afterwards.
    classes = options.pop("num_classes", None)
    model = models.get_model(name, **options)
    heads = output_layers(model) if classes is not None else []
    for path, layer in list(model.named_modules()):
        if layer in heads and isinstance(layer, nn.Linear) and layer.out_features != classes:
            model.set_submodule(path, nn.Linear(layer.in_features, classes))
        elif layer in heads and isinstance(layer, nn.Conv2d) and layer.out_channels != classes:
            model.set_submodule(path, nn.Conv2d(layer.in_channels, classes, layer.kernel_size))  # type: ignore[arg-type]
    return model


def _timm(name: str, options: dict[str, Any], data: Data) -> nn.Module:
    timm = plugins.require("timm", f"The model timm.{name}")
    if not timm.is_model(name):
        raise TrainingError(unknown("timm model", name, timm.list_models()))
    return timm.create_model(name, **_without_none(num_classes=data.num_classes) | options)


def _transformers(name: str, options: dict[str, Any], data: Data) -> nn.Module:
    transformers = plugins.require("transformers", f"The model transformers.{name}")
    model_class: Any = getattr(transformers, name, None)
    is_auto = name.startswith("AutoModel") and model_class is not None
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    if not (is_auto or is_model):
        choices = [key for key in dir(transformers) if "For" in key]
        raise TrainingError(unknown("transformers model class", name, choices))
    pretrained = options.pop("pretrained", None)
    if not is_auto:
        defaults = model_class.config_class()
    elif pretrained is not None:
        defaults = transformers.AutoConfig.from_pretrained(pretrained)
    elif (model_type := options.pop("model_type", None)) in transformers.CONFIG_MAPPING:
        defaults = transformers.AutoConfig.for_model(model_type)
    else:
        message = f'{name} needs model.pretrained, or a model.model_type such as "llama".'
        if model_type is not None:
            message = f"{unknown('model.model_type', model_type, transformers.CONFIG_MAPPING)} {message}"
        raise TrainingError(message)
    # A configuration accepts any key, so a misspelt key would silently build the default model.
    for key in options:
        if not hasattr(defaults, key) and key != "attn_implementation":
            raise TrainingError(unknown_option("model", key, [*defaults.to_dict(), "pretrained"]))

    options = _without_none(num_labels=data.num_classes) | options
    from_config = model_class.from_config if is_auto else model_class
    if pretrained is None:
        model = from_config(config := _new_config(defaults, options, data))
        lacks_padding = data.text and getattr(config, "pad_token_id", 0) is None
        if lacks_padding and special_tokens.counts_positions_from_padding(model):
            raise TrainingError(
                f"{name} numbers its positions from its padding token on, and the data has no padding token. Set "
                "model.pad_token_id to a small token that does not occur in the data."
            )
        return model
    if torch.empty(0).is_meta:  # Only the shapes are wanted.
        return from_config(type(defaults).from_pretrained(pretrained, **options)).float()
    return _load_pretrained(model_class, pretrained, options)


def _new_config(defaults: Any, options: dict[str, Any], data: Data) -> Any:
    """The configuration of an untrained model, with the data's vocabulary and special tokens."""
    from_data = _without_none(vocab_size=data.vocab_size) | special_tokens.special_tokens_for(defaults, data)
    config = type(defaults)(**from_data | options)
    # A model of text and images has a separate configuration for its text.
    if data.text and (text_config := config.get_text_config()) is not config:
        text_defaults = defaults.get_text_config()
        for key, token in special_tokens.special_tokens_for(text_defaults, data).items():
            if getattr(text_config, key, None) == getattr(text_defaults, key):
                setattr(text_config, key, token)
    return config


def _load_pretrained(model_class: Any, source: str, options: dict[str, Any]) -> nn.Module:
    """Only the head may have other shapes than the saved weights have."""
    model, report = model_class.from_pretrained(
        source, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    resized = {key for key, *_ in report["mismatched_keys"]}
    if resized and (misfits := sorted(resized - head_of(model))):
        raise TrainingError(f"The weights of {source} do not fit the model: {misfits[0]} has another shape.")
    return model


def _without_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


# Each builder takes a model's name in its library, the recipe's options and the data.
_LIBRARIES = {"torchvision": _torchvision, "timm": _timm, "transformers": _transformers}
