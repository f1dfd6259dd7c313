"""What the files beside some weights say about them: the classes of the head, and the tokenizer."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longstride.train.model.weight_files import INDEX

DESCRIPTION, FOR_TRANSFORMERS = "weights.json", "transformers-model"


class Description(NamedTuple):
    """A field is empty if it is not known."""

    classes: tuple[str, ...] = ()
    """The names of the outputs, in their order."""
    tokenizer: str | None = None
    """The name or folder of the tokenizer."""
    vocabulary: str | None = None
    """The tokenizer's `vocabulary_digest`."""


def of_files(path: Path) -> Description:
    """Describe weights that lie in a run's folder, or in a folder of transformers or timm."""
    if path.name in ("weights.pt", FOR_TRANSFORMERS):
        return of_run(path.parent)
    if path.name not in ("model.safetensors", INDEX, "pytorch_model.bin"):
        return Description()
    if path.parent.name == FOR_TRANSFORMERS and any(found := of_run(path.parents[1])):
        return found
    config = _json(path.with_name("config.json"))
    # timm lists its classes under the second key.
    return Description(names_in(config.get("id2label")) or tuple(config.get("label_names") or ()))


def names_in(id2label: Any) -> tuple[str, ...]:
    """Return the class names in a configuration of transformers. Placeholders such as "LABEL_0" are no names."""
    by_number = {int(number): str(name) for number, name in (id2label or {}).items()}
    names = tuple(by_number.get(number, f"LABEL_{number}") for number in range(len(by_number)))
    return () if all(name == f"LABEL_{number}" for number, name in enumerate(names)) else names


def of_run(folder: Path) -> Description:
    described = _json(folder / DESCRIPTION)
    preprocessing = described.get("preprocessing") or {}
    tokenizer = preprocessing.get("tokenizer")
    # Prefer the exported copy of the tokenizer, which moves with the run's folder.
    if (folder / FOR_TRANSFORMERS / "tokenizer_config.json").is_file():
        tokenizer = str(folder / FOR_TRANSFORMERS)
    return Description(
        tuple(described.get("classes") or ()), tokenizer, preprocessing.get("vocabulary_digest")
    )


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}
