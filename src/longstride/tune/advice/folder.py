"""What `advise` keeps in its folder as it goes: the record of its trials, and a folder for each whole run."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from longstride._search.ladder import Setting
from longstride._search.record import Record
from longstride._search.trial import Trial
from longstride.train.distributed.cluster import Cluster
from longstride.train.output.logs.console import say
from longstride.train.recipe.keys import Recipe
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import writing
from longstride.tune.sweep.inputs import Inputs

RECORD_FILE = "trials.json"


class AdviceFolder:
    """Every rank makes the same calls. Only rank 0 reads and writes the record."""

    def __init__(self, path: Path, recipe: Recipe, cluster: Cluster) -> None:
        self._path, self._recipe, self._cluster, self._inputs = path, recipe, cluster, Inputs()
        with cluster.fail_on_all_ranks():
            record: Any = self._open_record() if cluster.is_main else None
        self._record: Record = cluster.broadcast(record)

    def recorded(self, setting: Setting, needs_folder: bool) -> Trial[Setting] | None:
        """A whole run counts only while its folder is there."""
        trial = self._record.trials.get(setting)
        if trial is None or not needs_folder:
            return trial
        is_kept = trial.folder is not None and (self._path / trial.folder).exists()
        return trial if self._cluster.broadcast(is_kept) else None

    def add(self, trial: Trial[Setting]) -> None:
        self._record.trials[trial.setting] = trial
        with self._cluster.fail_on_all_ranks():
            if self._cluster.is_main:
                # The trial may have imported more of the user's files, for example inside a function.
                inputs = self._record.inputs
                inputs["imports"] = self._inputs.of_imports(self._recipe) | inputs["imports"]
                with writing(self._path / RECORD_FILE):
                    self._record.write(self._path / RECORD_FILE)

    def for_run(self, recipe: Recipe) -> Path:
        """No run of another recipe or of other inputs has this name, so no finished run is overwritten or mistaken."""
        digest = _digest([self._record.inputs["origin"], recipe.model_dump()])
        return self._path / self._cluster.broadcast(f"batch-{recipe.batch_sizes[0]}-{digest}")

    def _open_record(self) -> Record:
        path, inputs = self._path / RECORD_FILE, self._inputs.of(self._recipe)
        imports = inputs.pop("imports")
        digest = _digest([inputs, self._recipe.model_dump(), self._cluster.world_size, version("longstride")])
        if not path.exists():
            return Record({"digest": digest, "imports": imports, "origin": digest})
        try:
            record = Record.read(path)
        except (OSError, ValueError) as error:
            raise TrainingError(f"{error} Delete it, or give another --out.") from None
        then = record.inputs
        if then.get("digest") == digest and not self._inputs.edited_files(self._recipe, then["imports"]):
            return record
        say(
            f"The trials in {path} had another recipe, other data, other code or other ranks. They are not used."
        )
        return Record({"digest": digest, "imports": imports, "origin": _digest([digest, then])})


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:10]
