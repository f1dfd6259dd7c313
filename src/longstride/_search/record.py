"""The file of finished trials, from which an interrupted search goes on.

The search's choices depend only on the trials' results. So a new search with the same inputs asks for the same
trials again, and takes them from the record until it comes to the trial that was interrupted.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from longstride._search.ladder import Setting
from longstride._search.trial import NoiseStretch, Trial

_FORMAT_VERSION = 1


@dataclass
class Record:
    """`inputs` has plain values that tell one search from another."""

    inputs: dict[str, Any]
    trials: dict[Setting, Trial[Setting]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises ValueError if the file is not a record."""
        try:
            saved = json.loads(path.read_bytes())
            if saved["format_version"] != _FORMAT_VERSION:
                raise ValueError(f"its format is version {saved['format_version']!r}")
            trials = [_trial(**values) for values in saved["trials"]]
            return cls(dict(saved["inputs"]), {trial.setting: trial for trial in trials})
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{path} is not a record of a search that this release can read: {error}."
            ) from None

    def write(self, path: Path) -> None:
        """If this is interrupted, the file stays as it was."""
        trials = [asdict(trial) | {"setting": trial.setting._asdict()} for trial in self.trials.values()]
        partial = path.with_name(f"{path.name}.partial")
        with partial.open("w") as file:
            json.dump({"format_version": _FORMAT_VERSION, "inputs": self.inputs, "trials": trials}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _trial(setting: dict[str, Any], noise_scales: list[Any], **values: Any) -> Trial[Setting]:
    return Trial(Setting(**setting), noise_scales=[NoiseStretch(*each) for each in noise_scales], **values)
