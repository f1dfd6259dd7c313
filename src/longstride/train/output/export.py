"""What a finished run leaves beside `weights.pt`, so that the weights can be used without the trainer."""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from longstride.train.data import Data
from longstride.train.model.description import DESCRIPTION, FOR_TRANSFORMERS
from longstride.train.recipe.keys import Recipe
from longstride.train.support.errors import TrainingError, describe
from longstride.train.support.storage import PARTIAL, write_text, writing

ADAPTER = "peft-adapter"
_PILLOW_FILTERS = {"bilinear": 2, "bicubic": 3}


def describe_weights(recipe: Recipe, data: Data, folder: Path) -> None:
    normalization = {} if data.normalization is None else data.normalization._asdict()
    tokenizer = data.text and data.text.tokenizer
    vocabulary = {"vocabulary_digest": tokenizer.vocabulary_digest} if tokenizer else {}
    description = {
        "model": recipe.model.model_dump(),
        "classes": data.class_names or None,
        "vocab_size": data.vocab_size,
        "preprocessing": data.preprocessing | normalization | vocabulary,
    }
    write_text(folder / DESCRIPTION, json.dumps(description, indent=1, default=str) + "\n")


def remove_folders(folder: Path) -> None:
    """Remove the folders that an earlier end of the run has exported."""
    for name in (FOR_TRANSFORMERS, ADAPTER):
        for path in (folder / name, folder / (name + PARTIAL)):
            if path.exists():
                with writing(path):
                    shutil.rmtree(path)


def save_for_transformers(model: Any, weights: dict[str, Any], data: Data, folder: Path) -> None:
    """Write the folder that `from_pretrained` opens. `weights` are the model's, on the host."""
    with _exporting(folder / FOR_TRANSFORMERS, data, "transformers cannot save the model") as partial:
        _rebuilt(model, weights, data).save_pretrained(partial)


def has_adapter(model: nn.Module) -> bool:
    """Whether peft wraps the model, or transformers has added an adapter to it."""
    return bool(getattr(model, "peft_config", None)) and hasattr(model, "save_pretrained")


def save_adapter(model: Any, weights: dict[str, Any], trained: nn.Module, data: Data, folder: Path) -> None:
    """Write the folder that peft opens. `model` may be the weight average of the model that was `trained`."""
    with _exporting(folder / ADAPTER, data, "peft cannot save the adapter") as partial:
        # peft's own weights have their adapter's name in their path.
        for name, param in trained.named_parameters():
            if param.requires_grad and model.peft_config.keys().isdisjoint(name.split(".")):
                raise ValueError(
                    f"{name} was trained, and is no part of the adapter. List it in modules_to_save."
                )
        model.save_pretrained(partial, state_dict=dict(weights))


@contextmanager
def _exporting(target: Path, data: Data, failure: str) -> Iterator[Path]:
    """Write a folder whole or not at all, with the tokenizer or the image processor of the data."""
    remove_folders(target.parent)
    partial = target.with_name(target.name + PARTIAL)
    try:
        with writing(partial):
            yield partial
            if data.text and data.text.tokenizer and data.text.tokenizer.loaded is not None:
                data.text.tokenizer.loaded.save_pretrained(partial)
            if data.normalization is not None:
                write_text(
                    partial / "preprocessor_config.json", json.dumps(_image_processor(data), indent=1) + "\n"
                )
            partial.rename(target)
    except TrainingError:
        raise
    except Exception as error:
        # A user's code may have changed the model, so that its configuration no longer describes it.
        remove_folders(target.parent)
        cause = " ".join(describe(error).split())[:300]
        warnings.warn(f"The weights are in weights.pt, but {failure}: {cause}", stacklevel=2)


def _rebuilt(model: Any, weights: dict[str, Any], data: Data) -> Any:
    """A plain model with these weights. The live model may be in shards, and of a class that FSDP2 has made."""
    config = deepcopy(model.config)
    if data.class_names and len(data.class_names) <= config.num_labels:
        # Outputs beyond the data's classes no longer stand for the classes of a pretrained head.
        unused = (f"LABEL_{number}" for number in range(len(data.class_names), config.num_labels))
        config.id2label = dict(enumerate([*data.class_names, *unused]))
        config.label2id = {name: number for number, name in config.id2label.items()}
    with torch.device("meta"):
        plain = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))(config)
    # A tied weight is one tensor again, so that transformers stores it once.
    owners: dict[int, str] = {}
    tied = {
        name: owners.setdefault(id(each), name) for name, each in model.state_dict(keep_vars=True).items()
    }
    plain.load_state_dict({name: weights[owner] for name, owner in tied.items()}, assign=True)
    plain.tie_weights()
    if getattr(model, "generation_config", None) is not None:
        plain.generation_config = deepcopy(model.generation_config)
    if data.text is not None:
        _name_special_tokens(plain, data.text.special_tokens)
    return plain


def _name_special_tokens(model: Any, tokens: dict[str, int | None]) -> None:
    """Generation must stop at the token that ended the documents in training."""
    generation = getattr(model, "generation_config", None)
    end, padding = tokens.get("eos_token_id"), tokens.get("pad_token_id")
    for config in filter(None, (model.config, generation)):
        # In training the model had no padding token if the tokenizer pads with a token of the data.
        if getattr(config, "pad_token_id", None) is None and padding is not None:
            config.pad_token_id = padding
    if generation is not None and end is not None:
        ends = generation.eos_token_id
        ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
        if end not in ends:
            generation.eos_token_id = [end, *ends] if ends else end


def _image_processor(data: Data) -> dict[str, Any]:
    """BiT's image processor prepares an image as our evaluation does, and suits any model."""
    assert data.normalization is not None
    steps, (mean, std) = data.preprocessing, data.normalization
    settings: dict[str, Any] = {
        "image_processor_type": "BitImageProcessor",
        "image_mean": mean,
        "image_std": std,
    }
    settings |= {"rescale_factor": 1 / steps["white"], "do_convert_rgb": len(mean) == 3}
    if "central_crop" not in steps:
        return settings | {"do_resize": False, "do_center_crop": False}
    return settings | {
        "size": {"shortest_edge": steps["shorter_side"]},
        "resample": _PILLOW_FILTERS[steps["interpolation"]],
        "crop_size": dict.fromkeys(("height", "width"), steps["central_crop"]),
    }
