"""Brings another version of longstride into this process, so that it can take turns with this one."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

_NAME = "longstride_baseline"


def load(folder: Path, scratch: Path) -> ModuleType:
    """Import the package in `folder`, by way of a copy in `scratch` that has another name."""
    for path in (folder / "longstride").rglob("*.py"):
        copy = scratch / _NAME / path.relative_to(folder / "longstride")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(re.sub(rb"\blongstride(?=\.\S| import)", _NAME.encode(), path.read_bytes()))
    sys.path.append(str(scratch))
    return importlib.import_module(_NAME)
