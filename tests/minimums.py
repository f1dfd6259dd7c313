"""Prints the oldest release of each dependency that pyproject.toml allows, as requirements for pip."""

import re
import tomllib
from pathlib import Path


def minimums():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["train"]
    return dict(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups() for requirement in requirements)


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in minimums().items()))
