"""The folder of a sharded checkpoint, which `torch.distributed.checkpoint` writes and reads.

In the checkpoint's own file, a placeholder stands for each tensor that is in the folder.
"""

import pickle
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from longstride import _torch
from longstride.train.output.checkpoint.placeholders import Keys, empty_on_host, map_entries, placeholder_for
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import writing

PREFIX = "shards-"
_INDEX = ".metadata"


class Record(TypedDict):
    """What a checkpoint's file says about its folder of shards."""

    folder: str
    checksums: dict[str, int]


def folder_of(path: Path, record: Record) -> Path:
    """The folder that goes with the checkpoint's file `path`."""
    return path.with_name(record["folder"])


def new_folder(checkpoints: Path, step: int) -> Path:
    """An update can be saved twice, and its first checkpoint must stay whole until the second checkpoint is."""
    folders = (checkpoints / f"{PREFIX}{step:08d}-{attempt}" for attempt in count(1))
    return next(folder for folder in folders if not folder.exists())


def split(contents: dict[str, Any]) -> tuple[dict[str, Any], dict[Keys, Tensor]]:
    """Copy a checkpoint's contents to the host. Return what goes into the file, and what goes into the folder."""
    sharded = {}

    def copy(keys: Keys, value: Any) -> Any:
        if isinstance(value, DTensor):
            # torch cannot save a pending sum over ranks.
            if any(each.is_partial() for each in value.placements):
                value = value.redistribute(placements=[Replicate()] * value.device_mesh.ndim)
            sharded[keys] = empty_on_host(value, value)
            _torch.local_shard(sharded[keys]).copy_(_torch.local_shard(value).detach())
            return placeholder_for(value)
        return (
            value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and not value.is_meta else value
        )

    return map_entries(copy, contents), sharded


def write(sharded: dict[Keys, Tensor], folder: Path, group: Any) -> Record:
    """Every rank of `group` calls this."""
    # Copying ahead is for tensors on a GPU, and would make this thread initialise the first GPU.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    with writing(folder), _first_cause():
        dcp.save(_by_path(sharded), storage_writer=writer, process_group=group)
    rank = dist.get_rank(group)
    own_files = list(folder.glob(f"__{rank}_*"))
    if rank == 0:
        own_files.append(folder / _INDEX)
    by_rank: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, {path.name: _checksum(path) for path in own_files}, group)
    return Record(
        folder=folder.name, checksums={name: value for each in by_rank for name, value in each.items()}
    )


def verify(path: Path, record: Record, advice: str = "", share: slice = slice(None)) -> None:
    """Check that all the files are there, and verify the checksums of a `share` of them."""
    folder, checksums = folder_of(path, record), record["checksums"]
    checked = sorted(checksums)[share]
    for name in checksums:
        if not (folder / name).is_file():
            problem = f"{folder / name} is missing. Every rank must see that folder"
        elif name in checked and _checksum(folder / name) != checksums[name]:
            problem = f"the checksum of {folder / name} is wrong"
        else:
            continue
        raise TrainingError(f"Cannot load {path}: {problem}. {advice}".rstrip())


def read(folder: Path, targets: dict[Keys, Tensor]) -> None:
    """Fill the targets. This rank reads only the shards that it holds, whichever ranks wrote them."""
    with _first_cause(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load(_by_path(targets), storage_reader=_Reader(folder), no_dist=True)


def _by_path(tensors: dict[Keys, Tensor]) -> dict[str, Tensor]:
    return {"/".join(map(str, keys)): tensor for keys, tensor in tensors.items()}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 24), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


@contextmanager
def _first_cause() -> Iterator[None]:
    """torch wraps the ranks' errors in an error that is not even an `Exception`."""
    try:
        yield
    except dcp.CheckpointException as error:
        (cause, _), *_ = error.failures.values()
        raise cause from None


class _Reader(dcp.FileSystemReader):
    """The folder's index is a pickle, and torch's own reader would run any code in it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / _INDEX).open("rb") as file:
            self._index = _IndexUnpickler(file).load()

    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Entries that are not tensors are pickles too, so their class is left out.
        records = {"Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"}
        records |= {"TensorStorageMetadata", "ChunkStorageMetadata", "_StorageInfo"}
        if not (
            (module.startswith("torch.distributed.checkpoint.") and name in records)
            or (module == "torch" and (name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)))
            or (module, name) == ("torch.serialization", "_get_layout")
            or (module.partition(".")[0] == "pathlib" and name == "PosixPath")
        ):
            raise TrainingError(
                f"The index of a checkpoint's shards would run {module}.{name}, so it is refused."
            )
        return super().find_class(module, name)
