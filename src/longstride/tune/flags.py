"""The flags that a user gave, which belong in any command line that we suggest."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Flags(NamedTuple):
    overrides: Sequence[str] = ()
    data: Path | None = None

    def changed(self, changes: Mapping[str, Any]) -> str:
        """The flags for `longstride train` with some keys set anew, quoted for a shell."""
        kept = [each for each in self.overrides if each.partition("=")[0].strip() not in changes]
        words = [] if self.data is None else ["--data", str(self.data)]
        for each in [*kept, *(f"{key}={value}" for key, value in changes.items())]:
            words += ["--set", each]
        return shlex.join(words)
