"""Finds the file that a path of weights stands for, and reads safetensors, which may be in shards."""

import json
from pathlib import Path
from typing import Any

from longstride.train.support import plugins
from longstride.train.support.errors import TrainingError

_INDEX_SUFFIX = ".safetensors.index.json"
INDEX = f"model{_INDEX_SUFFIX}"
# A run's folder, and the folders of transformers and timm, in the order in which transformers looks.
_IN_A_FOLDER = ("weights.pt", "model.safetensors", INDEX, "pytorch_model.bin")


def file_in(path: Path) -> Path:
    """Return the file of weights in a folder, or else `path` itself."""
    if not path.is_dir():
        return path
    if found := [path / name for name in _IN_A_FOLDER if (path / name).is_file()]:
        return found[0]
    if (path / "adapter_config.json").exists():
        raise TrainingError(
            f"{path} holds only an adapter. Give the weights.pt of its run, which has all the weights."
        )
    raise TrainingError(
        f"{path} is a folder, and has none of {', '.join(_IN_A_FOLDER)}. Give the path of a file."
    )


def is_safetensors(path: Path) -> bool:
    return path.name.endswith((".safetensors", _INDEX_SUFFIX))


def files_of(path: Path) -> list[Path]:
    """The files that hold the tensors of these weights."""
    path = file_in(path)
    return sorted(set(_shard_of_each_tensor(path).values())) if path.name.endswith(_INDEX_SUFFIX) else [path]


def read_safetensors(path: Path) -> dict[str, Any]:
    """`path` is a file of tensors, or the index of several such files."""
    if not path.name.endswith(_INDEX_SUFFIX):
        return _read_file(path)
    shard_of = _shard_of_each_tensor(path)
    shards = {shard: _read_file(shard) for shard in sorted(set(shard_of.values()))}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise TrainingError(
                f"Cannot load {path}: it lists {name} in {shard.name}, which lacks that tensor."
            )
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def _shard_of_each_tensor(index: Path) -> dict[str, Path]:
    try:
        return {
            name: index.with_name(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()
        }
    except OSError as error:
        raise TrainingError(f"Cannot load {index}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise TrainingError(
            f'Cannot load {index}: it must be JSON whose "weight_map" names a file beside it for each tensor.'
        ) from None


def _read_file(path: Path) -> dict[str, Any]:
    safetensors = plugins.require("safetensors", f"Reading {path}")
    try:
        return dict(plugins.require("safetensors.torch", f"Reading {path}").load_file(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise TrainingError(f"Cannot load {path}: {error}.") from None
