"""What a sweep's runs depend on besides their recipes, so that a kept result is never one from other inputs."""

import hashlib
import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from longstride.train import plugins
from longstride.train.data import fingerprint, load_data
from longstride.train.errors import TrainingError
from longstride.train.recipe.keys import Recipe
from longstride.train.report.reporter import say

_EXAMPLES_COMPARED = 4096


class Inputs:
    """Describes the inputs of recipes, and reads each data set and file only once."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    def of(self, recipe: Recipe) -> dict[str, Any]:
        # The test set counts too, as the chosen runs are scored on it.
        whole = recipe.data.model_copy(update={"validation": None})
        if repr(whole) not in self._digests:
            data = load_data(whole)
            for note in data.notes:  # The runs themselves print nothing.
                say(note)
            self._digests[repr(whole)] = fingerprint(data, _EXAMPLES_COMPARED, fetch=True)
        names = [
            recipe.data.name,
            recipe.model.name,
            recipe.loss.name,
            recipe.optimizer.name,
            *recipe.metrics.values(),
        ]
        return {
            "data": self._digests[repr(whole)],
            "init_weights": recipe.init_weights and self._of_file(Path(recipe.init_weights).expanduser()),
            "code": {name: self._of_code(name) for name in names if ":" in name},
        }

    def _of_code(self, name: str) -> str | None:
        with suppress(TypeError):  # A compiled function, or an object, has no file to look at.
            return self._of_file(Path(inspect.getfile(inspect.unwrap(plugins.find("function", name, {})))))
        return None

    def _of_file(self, path: Path) -> str | None:
        """None if it cannot be read. A run that needs it will say why."""
        if str(path) not in self._digests:
            with suppress(OSError), path.open("rb") as file:
                self._digests[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._digests.get(str(path))


def check_unchanged(runs: Sequence[tuple[Path, dict[str, Any], dict[str, Any]]]) -> None:
    """Given each run's folder, its inputs then and its inputs now, refuse to keep a run from other inputs."""
    edited = set()
    for out, then, now in runs:
        for key, what in (("data", "on other data"), ("init_weights", "from other init_weights")):
            if now[key] is not None and then.get(key) != now[key]:
                raise TrainingError(f"{out} holds a run {what}. Restore that input, or give another --out.")
        edited |= {name for name, digest in now["code"].items() if then.get("code", {}).get(name) != digest}
    # Only a warning, since most edits to a file, such as adding a model to sweep over, change no earlier run.
    if edited:
        warnings.warn(
            f"The file of {', '.join(sorted(edited))} has changed since some of these runs began. They are "
            "kept: give another --out if the change affects them.",
            stacklevel=2,
        )
