"""The package's imports point one way, and each decision has one place, as `docs/architecture.md` says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import longstride as ls

ROOT = Path(ls.__file__).parent
TRAIN = ROOT / "train"
LAYERS = [
    ["_structure", "rule"],
    ["backends"],
    ["step"],
    ["optim"],
    ["ops", "advice"],
    ["train"],
    ["tune", "profiling"],
    ["bench"],
    ["cli"],
]
TRAINER_LAYERS = ["support", "recipe", "data", "model", "distributed", "objective", "update", "output"]
TRAINER_FILES = sorted([*TRAIN.rglob("*.py"), *(ROOT / "tune").rglob("*.py")])
# These know no optimizer, and serve the library and the trainer alike.
FOUNDATIONS = ("_cuda_graphs", "_launcher", "_messages", "_search", "_structure", "_torch")


def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_names(path):
    """The dotted names in the package that a file imports, also inside functions."""
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (parts[1:] for parts in names if parts[0] == "longstride")


def imported_files(path):
    for parts in imported_names(path):
        modules = [ROOT.joinpath(*parts), ROOT.joinpath(*parts[:-1])]
        options = [file for each in modules for file in (each.with_suffix(".py"), each / "__init__.py")]
        yield next(option for option in options if option.is_file())


def upward_imports(root, layers):
    """A file that lies in none of the layers is skipped."""
    heights = {name: height for height, names in enumerate(layers) for name in names}

    def height(path):
        return (
            heights.get(path.relative_to(root).parts[0].removesuffix(".py")) if root in path.parents else None
        )

    pairs = [(path, other) for path in root.rglob("*.py") for other in imported_files(path)]
    layered = [pair for pair in pairs if None not in map(height, pair)]
    assert len(layered) > 100
    return [(path, other) for path, other in layered if height(other) > height(path)]


def test_no_layer_imports_a_layer_above_it():
    assert upward_imports(ROOT, LAYERS) == []


def test_no_folder_of_the_trainer_imports_a_later_folder_or_the_files_at_the_top():
    loose = [path.stem for path in TRAIN.glob("*.py")]
    assert len(loose) <= 8
    assert {path.parent.name for path in TRAIN.glob("*/__init__.py")} == set(TRAINER_LAYERS)
    assert upward_imports(TRAIN, [*([name] for name in TRAINER_LAYERS), loose]) == []


@pytest.mark.parametrize(
    "folder", ["_search", "_structure", "rule", "backends", "step", "optim", "schedules", "train", "tune"]
)
def test_there_is_no_circle_of_imports(folder):
    graph = {path: set(imported_files(path)) for path in (ROOT / folder).rglob("*.py")}
    assert len(graph) > 1
    TopologicalSorter(graph).prepare()  # This raises for a circle, and names its files.


def test_the_trainer_uses_only_the_public_names_of_the_library():
    def is_allowed(parts):
        if not parts or parts[0] in (*FOUNDATIONS, "train", "tune"):
            return True
        owner = ls
        for name in parts:
            if name not in getattr(owner, "__all__", ()):
                return False
            owner = getattr(owner, name)
        return True

    assert not is_allowed(["optim", "base", "FusedOptimizer"])
    assert [
        (path, parts) for path in TRAINER_FILES for parts in imported_names(path) if not is_allowed(parts)
    ] == []


def test_the_foundations_import_only_each_other():
    files = [path for path in ROOT.rglob("*.py") if path.relative_to(ROOT).parts[0].startswith(FOUNDATIONS)]
    assert {parts[0] for path in files for parts in imported_names(path)} <= set(FOUNDATIONS)


def files_with_text(pattern):
    """The trainer's files that have a string literal which is exactly `pattern`."""
    return {
        path.relative_to(ROOT).as_posix()
        for path in TRAINER_FILES
        for node in ast.walk(tree_of(path))
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.fullmatch(pattern, node.value)
    }


def test_only_the_recipe_and_the_table_of_strategies_know_a_strategys_name():
    assert files_with_text("ddp|zero2|fsdp") == {
        "train/recipe/keys.py",
        "train/distributed/strategies/__init__.py",
    }


def test_only_one_file_and_the_migrations_know_a_checkpoints_keys():
    known = files_with_text("progress|average|skipped_outside|scaler|shards")
    assert known == {"train/output/checkpoint/contents.py", "train/output/checkpoint/migrations.py"}
