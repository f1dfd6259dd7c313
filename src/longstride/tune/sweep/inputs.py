"""The record of what each run of a sweep depended on, so that a kept result never comes from other inputs."""

import hashlib
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from longstride.train.data.catalog import load_data
from longstride.train.data.fingerprint import fingerprint, whole_digest
from longstride.train.model.weight_files import files_of
from longstride.train.output.logs.console import say
from longstride.train.recipe.changes import differences
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe.keys import Mark, Recipe, has_mark
from longstride.train.recipe_data import data_for, is_tokenized
from longstride.train.support import plugins
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import writing
from longstride.tune.flags import with_data_keys
from longstride.tune.folder import read_json, write_json
from longstride.tune.sweep import migration
from longstride.tune.sweep.grid import data_key
from longstride.tune.sweep.migration import FORMAT_VERSION, INPUTS_FILE

_EXAMPLES_COMPARED = 4096
_CHANGED_INPUTS = {
    "data": "on other data",
    "data_digest": "on other data",
    "init_weights": "from other init_weights",
    "pretrained": "from other pretrained weights",
}
# These modules may lie outside the folders of installed packages, but are not the user's. torch generates one of
# them in a temporary folder.
_NOT_OWN = {
    *("longstride", "torch", "_remote_module_non_scriptable"),
    *("__main__", "__mp_main__", "sitecustomize", "usercustomize"),
}


class Inputs:
    """Writes and checks the `inputs.json` of runs. It reads each data set and each file only once."""

    def __init__(self) -> None:
        self._data: dict[str, dict[str, str]] = {}
        self._files: dict[Path, str | None] = {}

    def of(self, recipe: Recipe) -> dict[str, Any]:
        """Return what `inputs.json` holds for a run that starts now."""
        return {
            "format_version": FORMAT_VERSION,
            **self._of_data(recipe),
            "init_weights": recipe.init_weights and self._of_weights(Path(recipe.init_weights).expanduser()),
            "pretrained": self._of_pretrained(recipe),
            "code": {name: self._of_function(name) for name in _function_names(recipe)},
            "imports": self.of_imports(recipe),
        }

    @contextmanager
    def record(self, out: Path, recipe: Recipe) -> Iterator[None]:
        """Record the inputs of the run that trains inside this block, unless it resumes and so has its record."""
        path = out / INPUTS_FILE
        if not _has_progress(out):
            with writing(out):
                out.mkdir(exist_ok=True)
            write_json(path, self.of(recipe))
        try:
            yield
        finally:
            # The run may have imported more of the user's files, for example inside a function.
            if path.exists():
                record = read_json(path)
                write_json(path, record | {"imports": self.of_imports(recipe) | record.get("imports", {})})

    def check_can_keep(self, out: Path, recipe: Recipe) -> None:
        """Refuse to keep or resume a run in `out` that had another recipe or other inputs."""
        now = self.of(recipe)
        if (out / "resolved.toml").exists():
            changes = differences(load_recipe(out / "resolved.toml"), recipe)
            allowed = {key for key in changes if has_mark(key, Mark.SAME_RESULT)} - migration.unrecorded_keys(
                out
            )
            if refused := "; ".join(change for key, change in changes.items() if key not in allowed):
                raise TrainingError(
                    f"{out} holds a run with a different recipe: {refused}. Restore those values, or give another "
                    "--out."
                )
        if not (_has_progress(out) and (out / INPUTS_FILE).exists()):
            return
        then = read_json(out / INPUTS_FILE)
        for key, what in _CHANGED_INPUTS.items():
            if now[key] is not None and then.get(key, now[key]) != now[key]:
                hint = migration.hint_on_other_data(out, recipe) if key == "data" else ""
                raise TrainingError(
                    f"{out} holds a run {what}.{hint} Restore that input, or give another --out."
                )
        edited = self.edited_files(recipe, then.get("imports", {}))
        named = [name for name, digest in now["code"].items() if then["code"].get(name) != digest]
        if changed := ", ".join(edited or (f"the file of {name}" for name in named)):
            raise TrainingError(
                f"{out} holds a run of other code: {changed} changed after that run began. Restore the code, delete "
                "that folder to train the run again, or give another --out."
            )

    def edited_files(self, recipe: Recipe, imports: dict[str, str | None]) -> list[str]:
        """Given an earlier record's `imports`, return those of the files that have changed since."""
        folder = _folder_of_own_code(recipe) or Path()
        imported = {(folder / path).resolve(): digest for path, digest in imports.items()}
        return [str(path) for path, digest in imported.items() if self._of_file(path) != digest]

    def check_code_is_as_imported(self) -> None:
        """Call this before starting processes, which would import the user's files anew."""
        for path in sorted(_own_files() & self._files.keys()):
            if _digest(path) != self._files[path]:
                raise TrainingError(
                    f"{path} changed while the sweep was running, and further runs would use other code than the "
                    "finished runs did. Restore it and run again with the same --out, or give another --out."
                )

    def _of_data(self, recipe: Recipe) -> dict[str, str]:
        # The test split counts too, because the chosen runs are scored on it.
        whole = with_data_keys(recipe, validation=None)
        if (key := data_key(whole)) not in self._data:
            # Images are described without the model's normalisation, so that all models share one reading.
            data = data_for(whole) if is_tokenized(whole) else load_data(whole.data)
            for note in data.notes:  # The runs do not print these.
                say(note)
            # The first digest reads a sample of the examples, and the second digest covers every file.
            sample = fingerprint(data, _EXAMPLES_COMPARED, fetch=True)
            self._data[key] = {"data": sample, "data_digest": whole_digest(data)}
        return self._data[key]

    def _of_weights(self, path: Path) -> str | None:
        return ",".join(filter(None, map(self._of_file, files_of(path)))) or None

    def _of_pretrained(self, recipe: Recipe) -> dict[str, str | None] | None:
        """These two options of a library's model may name a local file or folder of weights."""
        for value in map(recipe.model.options.get, ("pretrained", "checkpoint_path")):
            if isinstance(value, str) and os.path.exists(path := Path(value).expanduser()):
                files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
                return {file.name: self._of_file(file) for file in files if file.is_file()}
        return None

    def of_imports(self, recipe: Recipe) -> dict[str, str | None]:
        """Describe the user's files that have been imported so far. Paths are relative, so that a project may move."""
        folder = _folder_of_own_code(recipe)
        files = sorted(_own_files()) if folder else []
        return {os.path.relpath(path, folder): self._of_file(path) for path in files}

    def _of_function(self, name: str) -> str | None:
        with suppress(TypeError):  # A compiled function, or an object, has no source file.
            file = inspect.getfile(inspect.unwrap(plugins.find("function", name, {})))
            return self._of_file(Path(file).resolve())
        return None

    def _of_file(self, path: Path) -> str | None:
        if path not in self._files:
            self._files[path] = _digest(path)
        return self._files[path]


def _has_progress(out: Path) -> bool:
    """False for a run that would start afresh. For example, it may have failed on a bug that has since been fixed."""
    return any(any(out.glob(pattern)) for pattern in ("result.json", "diverged.json", "checkpoints/*.pt"))


def _digest(path: Path) -> str | None:
    """Return None if the file cannot be read. A run that needs the file will report why."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _function_names(recipe: Recipe) -> list[str]:
    """Return the `module:function` names on which a run's result depends."""
    names = [recipe.data.name, recipe.model.name, recipe.loss.name, recipe.optimizer.name]
    return [name for name in [*names, *recipe.metrics.values()] if ":" in name]


def _folder_of_own_code(recipe: Recipe) -> Path | None:
    """Return the folder of the first user's file that the recipe names. None if it names only installed code."""
    files = []
    for name in _function_names(recipe):
        plugins.find("function", name, {})
        module = name.rpartition(":")[0]
        files.append(module if module.endswith(".py") else sys.modules[module].__file__)
    paths = [Path(file).resolve() for file in files if file]
    return next((path.parent for path in paths if path in _own_files()), None)


def _own_files() -> set[Path]:
    """Return the files that this process has imported, apart from those of Python and of installed packages."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    prefixes = tuple(folder + os.sep for folder in installed)
    paths = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _NOT_OWN and issubclass(type(module), ModuleType):
            # Asking a lazy module for any attribute in the usual way would load it.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and not file.startswith(prefixes) and os.path.isfile(file):
                paths.add(Path(file).resolve())
    return paths
