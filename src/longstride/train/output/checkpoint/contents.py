"""What a checkpoint holds, and how its parts get into the file and out of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from longstride import NoiseScale
from longstride.train.data.identity import DataIdentity
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.tensors import broadcast_into
from longstride.train.model.weights import misfit
from longstride.train.output.checkpoint import checks, frozen, migrations, shards
from longstride.train.output.checkpoint.placeholders import (
    Keys,
    empty_on_host,
    is_large,
    map_entries,
    placeholder_for,
)
from longstride.train.output.progress import Progress
from longstride.train.recipe.keys import Recipe, validate
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import load_lazily, read_tensors
from longstride.train.update.average import WeightAverage
from longstride.train.update.updater import Updater

ONE_FILE, SHARDED, FROZEN_APART = 1, 2, 3  # The format versions.
_REQUIRED = {"recipe", "progress", "train_examples", "model", "average", "optimizer", "scaler"}
_DATA_KEYS = {*DataIdentity.KEYS, *migrations.FORMER_DATA_KEYS}
_LARGE = ("model", "average", "optimizer")


class Parts(NamedTuple):
    """All that has state in a run. Only rank 0 has `data`."""

    recipe: Recipe
    progress: Progress
    data: DataIdentity | None
    model: nn.Module
    average: WeightAverage | None
    loss: nn.Module | None
    updater: Updater
    noise: NoiseScale | None

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's contents. Its tensors are the live tensors, sharded as they are now."""

        def state_of(part: Any) -> dict[str, Any]:
            return {} if part is None else dict(part.state_dict())

        return {
            "format_version": ONE_FILE,
            "recipe": self.recipe.model_dump(),
            "progress": state_of(self.progress),
            **state_of(self.data),
            "model": state_of(self.model),
            "average": state_of(self.average),
            "loss": state_of(self.loss),
            "optimizer": state_of(self.updater),
            "skipped_outside": self.updater.skipped_outside,
            "scaler": state_of(self.updater.scaler),
            "noise": state_of(self.noise),
        }

    def frozen_tensors(self, contents: dict[str, Any]) -> dict[str, dict[str, Tensor]]:
        """Pick the frozen weights out of this run's `state_dict`, part by part."""
        names = frozen.names_in({"model": self.model, "loss": self.loss})
        if names and self.average is not None:
            names["average"] = names["model"]
        return {part: {name: contents[part][name] for name in names[part]} for part in names}

    def labelled_tensors(self, buffers: tuple[str, ...]) -> dict[str, Tensor]:
        """The parameters, their averages, the optimizer's state, and the buffers whose names end in `buffers`."""

        def tensors_of(module: nn.Module | None, prefix: str = "") -> dict[str, Tensor]:
            if module is None:
                return {}
            chosen = {name: each for name, each in module.named_buffers(prefix) if name.endswith(buffers)}
            return dict(module.named_parameters(prefix)) | chosen

        weights = tensors_of(self.model) | tensors_of(self.loss, "loss")
        average = tensors_of(None if self.average is None else self.average.module)
        return checks.labelled(weights, average, self.updater.state_dict())


def with_shards(contents: dict[str, Any], record: shards.Record) -> dict[str, Any]:
    """Turn contents that have placeholders for their sharded tensors into format 2."""
    return contents | {"format_version": max(SHARDED, contents["format_version"]), "shards": record}


def without_frozen(contents: dict[str, Any], record: frozen.Record) -> dict[str, Any]:
    """Put placeholders in the place of the weights that the record's file holds. That gives format 3."""
    emptied = {
        part: contents[part] | {name: placeholder_for(contents[part][name]) for name in names}
        for part, names in record["digests"].items()
    }
    return contents | emptied | {"format_version": FROZEN_APART, "frozen": record}


def file_of_frozen(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The contents of a file of frozen weights. Like a checkpoint, that file may have a folder of shards."""
    return {"format_version": FROZEN_APART, "tensors": tensors}


def needed_by(path: Path) -> set[Path]:
    """The file of frozen weights, and the folder of shards, that a file names. A damaged file names nothing."""
    needed = set()
    with suppress(Exception):  # A damaged file can raise anything.
        saved = load_lazily(path)
        if "shards" in saved:
            needed.add(shards.folder_of(path, saved["shards"]))
        if "frozen" in saved:
            needed.add(path.with_name(saved["frozen"]["file"]))
    return needed


def is_checkpoint(saved: Any) -> bool:
    """Tell a checkpoint from a model's `state_dict`."""
    return isinstance(saved, dict) and isinstance(saved.get("format_version"), int)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's file that has been read and migrated. `advice` says what to do if it turns out to be damaged."""

    path: Path
    _contents: dict[str, Any]
    advice: str = ""
    _frozen_shards: shards.Record | None = field(default=None, kw_only=True)

    @classmethod
    def read(cls, path: Path, advice: str) -> Self:
        return cls.from_contents(path, read_tensors(path, advice), advice).with_frozen_weights()

    @classmethod
    def peek(cls, path: Path) -> Self | None:
        """Open a file without reading or verifying its tensors. Return None unless it is a readable checkpoint."""
        with suppress(Exception):  # A damaged file can raise anything.
            return cls.from_contents(path, load_lazily(path))
        return None

    @classmethod
    def from_contents(cls, path: Path, saved: Any, advice: str = "") -> Self:
        if is_checkpoint(saved) and (version := saved["format_version"]) > FROZEN_APART:
            raise TrainingError(
                f"{path} has format version {version}, and this longstride reads up to {FROZEN_APART}. "
                "Upgrade longstride."
            )
        if not is_checkpoint(saved) or not saved.keys() >= _REQUIRED:
            raise TrainingError(f"{path} is not a checkpoint of longstride train. {advice}".rstrip())
        return cls(path, migrations.upgraded(saved), advice)

    def with_frozen_weights(self) -> Self:
        """Read the file of frozen weights, if the checkpoint has such a file."""
        if (record := self._contents.get("frozen")) is None:
            return self
        advice = f"{self.path.name} needs that file, which holds its frozen weights."
        saved = read_tensors(self.path.with_name(record["file"]), advice)
        filled = {
            part: self._contents[part] | {name: saved["tensors"][digest] for name, digest in digests.items()}
            for part, digests in record["digests"].items()
        }
        return replace(self, _contents=self._contents | filled, _frozen_shards=saved.get("shards"))

    @cached_property
    def recipe(self) -> Recipe:
        """Validating the saved recipe again gives it the defaults of any keys that were added since."""
        return validate(self._contents["recipe"], str(self.path))

    @property
    def progress(self) -> Progress:
        return Progress(**self._contents["progress"])

    @property
    def data_state(self) -> dict[str, Any]:
        """The `state_dict` of the data's identity."""
        return {key: self._contents[key] for key in self._contents.keys() & _DATA_KEYS}

    @property
    def is_migrated(self) -> bool:
        """Whether release 0.2.0 or an earlier release wrote the checkpoint."""
        return self.loss_state is None

    @property
    def loss_state(self) -> dict[str, Any] | None:
        """None if the checkpoint is from a release that did not save the loss."""
        return self._contents["loss"]

    @property
    def shards_folder(self) -> Path | None:
        return shards.folder_of(self.path, self._contents["shards"]) if "shards" in self._contents else None

    def has_dimension(self, size: int) -> bool:
        """Whether any of the model's tensors has a dimension of this size."""
        return any(size in getattr(tensor, "shape", ()) for tensor in self._contents["model"].values())

    def for_other_ranks(self) -> Self:
        """A copy that is small enough to broadcast. Rank 0 keeps the large tensors, and sends them one at a time."""
        if self.shards_folder is not None:
            return self
        large = {part: self._contents[part] for part in _LARGE}
        emptied = map_entries(lambda _, value: placeholder_for(value) if is_large(value) else value, large)
        return replace(self, _contents=self._contents | emptied)

    def evaluated_weights(self, model: nn.Module) -> dict[str, Any]:
        """The weight average, or the weights if the run had no average. Shards may be read into `model`'s memory."""
        part = "average" if self._contents["average"] else "model"
        self._verify_shards()
        return self._read_weights(part, model, Cluster(torch.device("cpu")))

    def load_into(self, parts: Parts, cluster: Cluster, *, is_new_run: bool, has_new_loss: bool) -> None:
        """Give all parts their state, except the progress. Every rank calls this.

        Args:
            is_new_run: Whether the optimizer keeps its own options, and a loss that does not fit starts afresh.
            has_new_loss: Whether the loss keeps its own buffers, such as class weights.
        """
        saved = self._contents
        # The recipe can be unchanged while the code that it names has changed.
        if problem := misfit(saved["model"], parts.model):
            raise TrainingError(f"{self.path} does not fit the model: {problem}.")
        if self.shards_folder is not None:
            with cluster.fail_on_all_ranks():
                self._verify_shards(slice(cluster.rank, None, cluster.world_size))

        restarts_loss = not self._load_loss(parts.loss, is_new_run, has_new_loss)
        parts.model.load_state_dict(self._read_weights("model", parts.model, cluster))
        if parts.average is not None:
            parts.average.load_state_dict(self._read_weights("average", parts.average.module, cluster))
        self._load_optimizer(
            parts.updater, cluster, keeps_own_options=is_new_run, restarts_loss=restarts_loss
        )
        for part, state in ((parts.updater.scaler, saved["scaler"]), (parts.noise, saved["noise"])):
            if part is not None and state:
                part.load_state_dict(state)

        if self.shards_folder is None and cluster.world_size > 1:
            wanted, got = (checks.labelled(*map(each.get, _LARGE)) for each in (saved, parts.state_dict()))
            checks.check_ranks_have_loaded(wanted, got, cluster)

    def _verify_shards(self, share: slice = slice(None)) -> None:
        if self.shards_folder is not None:
            shards.verify(self.path, self._contents["shards"], self.advice, share)
        # Every checkpoint of the run needs these shards, so the error must not advise an earlier checkpoint.
        if self._frozen_shards is not None:
            shards.verify(self.path, self._frozen_shards, share=share)

    def _load_optimizer(self, updater: Updater, cluster: Cluster, **choices: bool) -> None:
        def memory_for(keys: Keys, saved: Tensor) -> Tensor:
            # The keys of a parameter's state are "state", the parameter's name and the tensor's name.
            return empty_on_host(saved, updater.parameters.get(keys[1]) if len(keys) > 1 else None)

        state = self._read("optimizer", cluster, memory_for)
        updater.skipped_outside = self._contents["skipped_outside"]
        with cluster.fail_on_all_ranks():
            try:
                updater.load_state_dict(state, **choices)
            except (ValueError, KeyError) as error:
                raise TrainingError(f"The optimizer's state in {self.path} does not fit: {error}") from None

    def _load_loss(self, loss: nn.Module | None, is_new_run: bool, has_new_loss: bool) -> bool:
        """Return whether the loss has been given its saved parameters."""
        if loss is None or (state := self.loss_state) is None:
            return False
        if problem := misfit(state, loss):
            if is_new_run:
                return False
            raise TrainingError(f"{self.path} does not fit the loss: {problem}.")
        loss.load_state_dict(state_of_parameters(state, loss) if has_new_loss else state, strict=False)
        return True

    def _read_weights(self, part: str, model: nn.Module, cluster: Cluster) -> dict[str, Any]:
        """The model's own memory is used wherever it fits, so that no rank holds the weights twice."""
        live = model.state_dict()

        def memory_for(keys: Keys, saved: Tensor) -> Tensor:
            fits = getattr(live.get(keys[0]), "shape", None) == saved.shape
            return live[keys[0]] if fits else empty_on_host(saved, None)

        return self._read(part, cluster, memory_for)

    def _read(
        self, part: str, cluster: Cluster, memory_for: Callable[[Keys, Tensor], Tensor]
    ) -> dict[str, Any]:
        """Return a part of the checkpoint. A tensor that must be fetched goes into the memory from `memory_for`."""
        folder, from_shards = self.shards_folder, {}
        from_frozen: dict[Keys, Tensor] = {}
        digests = self._contents["frozen"]["digests"].get(part, {}) if "frozen" in self._contents else {}

        def fetch(keys: Keys, value: Any) -> Any:
            if folder is not None and isinstance(value, Tensor) and value.is_meta:
                value = memory_for(keys, value)
                if keys[0] in digests:
                    from_frozen["tensors", digests[keys[0]]] = value
                else:
                    from_shards[(part, *keys)] = value
            elif is_large(value) and cluster.world_size > 1:
                broadcast_into(target := memory_for(keys, value), value, cluster)
                return target
            return value

        state = map_entries(fetch, self._contents[part])
        if folder is not None:
            with cluster.fail_on_all_ranks():
                shards.read(folder, from_shards)
                if self._frozen_shards is not None:
                    shards.read(shards.folder_of(self.path, self._frozen_shards), from_frozen)
        return state


def state_of_parameters(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    return {name: state[name] for name, _ in module.named_parameters()}
