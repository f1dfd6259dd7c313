"""Finding what a recipe names, and calling it with the recipe's options."""

import importlib
import importlib.util
import inspect
import sys
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from longstride._messages import unknown
from longstride.train.errors import TrainingError, describe
from longstride.train.recipe.keys import Recipe


def find(kind: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Return the built-in function called `name`, or import the user's `module:function`."""
    if ":" in name:
        return _import_function(kind, name)
    if name.lower().replace("_", "-") not in built_in:
        raise TrainingError(unknown(kind, name, built_in) + " Or name your own as module:function.")
    return built_in[name.lower().replace("_", "-")]


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional package."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise TrainingError(f"{purpose} needs {package}: pip install {package} ({error}).") from None


@contextmanager
def building(kind: str, name: str) -> Iterator[None]:
    """Turn whatever a builder raises, mostly over a mistake in its options, into a message."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        # For the user's own code, the place stands in for the traceback.
        place = f" ({last.filename}, line {last.lineno})" if ":" in name else ""
        raise TrainingError(f"Cannot build the {kind} {name}: {describe(error)}{place}") from error


def arguments(
    function: Callable[..., Any], table: str, options: Mapping[str, Any], **offered: Any
) -> dict[str, Any]:
    """Check a table's options against a function, and add those of `offered` that it asks for."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for key in options:
        if key not in named and not takes_any:
            raise TrainingError(unknown_option(table, key, [name for name in named if name not in offered]))
    given = {key: value for key, value in offered.items() if key in named and value is not None}
    given |= _check_types(function, table, options)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given:
            flag = ", or give --data" if (table, name) == ("data", "path") else ""
            raise TrainingError(f"The key {table}.{name} is missing. Add it to the recipe{flag}.")
    return given


def unknown_option(table: str, key: str, choices: list[str]) -> str:
    if key in Recipe.model_fields:
        return f"{key} is not an option of [{table}]. Move it to the top of the recipe, above every table."
    return unknown(f"[{table}] option", key, choices) + ("" if choices else " It takes no options here.")


def _check_types(function: Callable[..., Any], table: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Hold the options of our own builders to their annotations. Other people's may be only hints."""
    checked = dict(options)
    if not getattr(function, "__module__", "").startswith("longstride.train."):
        return checked
    hints = typing.get_type_hints(function, include_extras=True)
    for key, value in options.items():
        try:
            checked[key] = TypeAdapter(hints[key]).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "must")
            raise TrainingError(f"{table}.{key} is {value!r}, but {reason}.") from None
    return checked


def _import_function(kind: str, name: str) -> Callable[..., Any]:
    module_name, _, attribute = name.rpartition(":")
    folder, file = Path.cwd(), None
    if module_name.endswith(".py"):
        file = Path(module_name).resolve()
        folder, module_name = file.parent, Path(module_name).stem
    # `python -m longstride` has the working folder on the path; the console script does not.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name) if file is None else _import_file(module_name, file)
    except (ImportError, ValueError, TypeError, SyntaxError, FileNotFoundError) as error:
        raise TrainingError(
            f"Cannot import the {kind} {name!r}: {error}. Looked in {folder} and among installed packages."
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise TrainingError(unknown(f"function in {module_name}:", attribute, public))
    return function


def _import_file(name: str, file: Path) -> ModuleType:
    """Import this very file, also where another module, such as another folder's, has taken its name."""
    found = None if "." in name else importlib.util.find_spec(name)
    if found is not None and found.origin is not None and Path(found.origin).resolve() == file:
        return importlib.import_module(name)
    name = f"{name}@{file}".replace(".", "_")
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
