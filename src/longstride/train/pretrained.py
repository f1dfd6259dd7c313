"""The normalisation of images that a pretrained model expects."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from longstride._messages import unknown
from longstride.train import plugins
from longstride.train.data.normalization import Normalization
from longstride.train.errors import TrainingError
from longstride.train.recipe.keys import Table


def normalization_of(model: Table) -> Normalization | None:
    """That of the weights which a library's model will load; None if it loads none, or they state none."""
    library, _, name = model.name.partition(".")
    look_up = {"timm": _timm, "torchvision": _torchvision, "transformers": _transformers}.get(library.lower())
    if look_up is None or ":" in name:
        return None
    with plugins.building("model", model.name):
        found = look_up(name, model.options)
    return found and Normalization(tuple(map(float, found[0])), tuple(map(float, found[1])))


MeanAndStd = tuple[Sequence[float], Sequence[float]] | None


def _timm(name: str, options: dict[str, Any]) -> MeanAndStd:
    if not (options.get("pretrained") or options.get("checkpoint_path")):
        return None
    timm = plugins.require("timm", f"The model timm.{name}")
    if not timm.is_model(name):
        return None  # Building the model will say so.
    name = timm.models.get_deprecated_models().get(name, name)
    given = {key: options.get(key) for key in ("pretrained_cfg", "pretrained_cfg_overlay")}
    config = timm.models.resolve_pretrained_cfg(name, **given)
    return config.mean, config.std


def _torchvision(name: str, options: dict[str, Any]) -> MeanAndStd:
    from torchvision import models

    weights = options.get("weights") or ("IMAGENET1K_V1" if options.get("pretrained") else None)
    if weights is None or name.lower() not in models.list_models():
        return None
    known = models.get_model_weights(name).__members__
    if (key := str(weights).rpartition(".")[2]) not in known:
        raise TrainingError(unknown("model.weights", weights, known))
    transforms = known[key].transforms()
    return (transforms.mean, transforms.std) if hasattr(transforms, "mean") else None


def _transformers(name: str, options: dict[str, Any]) -> MeanAndStd:
    if options.get("pretrained") is None:
        return None
    transformers = plugins.require("transformers", f"The model transformers.{name}")
    with suppress(OSError, KeyError):  # The model comes without the settings of an image processor.
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(options["pretrained"])
        return (
            (settings["image_mean"], settings["image_std"])
            if settings.get("do_normalize", True)
            else ([0], [1])
        )
    return None
