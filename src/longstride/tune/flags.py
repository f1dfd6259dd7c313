"""The flags that a user gave, which belong in any command line that we suggest."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Flags(NamedTuple):
    overrides: Sequence[str] = ()
    data: Path | None = None

    def changed(self, changes: Mapping[str, Any]) -> str:
        """The flags for `longstride train` with some keys set anew, quoted for a shell."""
        # A table that is set anew replaces every key in it.
        replaced = tuple(f"{key}." for key in changes)
        kept = [
            each for each in self.overrides if not f"{each.partition('=')[0].strip()}.".startswith(replaced)
        ]
        words = [] if self.data is None else ["--data", str(self.data)]
        for each in [*kept, *(as_override(key, value) for key, value in changes.items())]:
            words += ["--set", each]
        return shlex.join(words)


def as_override(key: str, value: Any) -> str:
    """What follows `--set`. Text stands as it is, and any other value as TOML."""
    return f"{key}={value if isinstance(value, str) else _on_one_line(value)}"


def _on_one_line(value: Any) -> str:
    """tomli-w spreads arrays and tables over several lines."""
    if isinstance(value, dict):
        quoted = {key if key.isidentifier() else json.dumps(key): item for key, item in value.items()}
        return "{" + ",".join(f"{key}={_on_one_line(item)}" for key, item in quoted.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_on_one_line, value)) + "]"
    if isinstance(value, float):
        return repr(value)  # TOML spells infinity as Python does, and JSON does not.
    return json.dumps("none" if value is None else value, ensure_ascii=False)
