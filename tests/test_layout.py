"""The package's imports point one way, as `docs/architecture.md` says."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import longstride as ls

ROOT = Path(ls.__file__).parent
LAYERS = [["rule"], ["backends"], ["step"], ["optim"], ["ops"], ["train", "bench"], ["tune"], ["cli"]]


def imports(path):
    """The files of the package that one imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "longstride":
            module = ROOT.parent.joinpath(*node.module.split("."))
            for alias in node.names:
                inner = module / alias.name
                options = [inner.with_suffix(".py"), inner / "__init__.py"]
                options += [module.with_suffix(".py"), module / "__init__.py"]
                yield next(option for option in options if option.is_file())


def test_no_layer_imports_one_above_it():
    heights = {name: height for height, names in enumerate(LAYERS) for name in names}

    def height(path):
        return heights.get(path.relative_to(ROOT).parts[0].removesuffix(".py"))

    pairs = [(path, other) for path in ROOT.rglob("*.py") for other in imports(path)]
    layered = [pair for pair in pairs if None not in map(height, pair)]
    assert len(layered) > 100
    assert [(path, other) for path, other in layered if height(other) > height(path)] == []


def test_the_library_has_no_circle_of_imports():
    folders = ("rule", "backends", "step", "optim", "schedules")
    graph = {path: set(imports(path)) for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()
