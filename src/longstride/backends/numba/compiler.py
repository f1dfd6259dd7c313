"""Compiles functions through Numba, and keeps them in its cache on disk."""

import hashlib
import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba import types

from longstride.backends import batch, passes
from longstride.backends.numba import intrinsics, loops
from longstride.backends.passes import Pass, Variant
from longstride.backends.trace import Program

_programs: dict[str, tuple[Variant, Program]] = {}
_functions: dict[str, Any] = {}


def digest(*sources: object) -> str:
    """A name for code that depends on `sources`. Numba's own cache key covers only the function's file."""
    return hashlib.sha256(repr((sources, _shared_source())).encode()).hexdigest()[:24]


@cache
def _shared_source() -> str:
    return "".join(inspect.getsource(module) for module in (intrinsics, loops, batch, passes))


def compile_function(function: Callable[..., None], name: str) -> Any:
    """Compile a function of 64-bit integers to a C function, or load it from the cache."""
    if name not in _functions:
        # The name gives each function cache files of its own. Processes that add different functions to one
        # index at the same moment can leave it pointing at the wrong code.
        function.__qualname__ = f"{function.__name__}_{name}"
        signature = types.void(*[types.int64] * function.__code__.co_argcount)
        try:
            compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except Exception as error:
            # No folder is writable, or a cached file is damaged. Any other fault is raised again here.
            compiled = numba.cfunc(signature, error_model="numpy")(function)
            _warn_uncached(type(error).__name__)
        _functions.setdefault(name, compiled)
    return _functions[name]


@cache
def _warn_uncached(cause: str) -> None:
    warnings.warn(
        f"Numba's cache cannot be used ({cause}), so every process compiles longstride's kernels again. "
        "Set NUMBA_CACHE_DIR to an empty, writable folder.",
        stacklevel=2,
    )


@intrinsics.intrinsic(prefer_literal=True)
def _emit_loop(context: Any, name: Any, arguments: Any) -> Any:
    variant, program = _programs[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = [builder.extract_value(values[1], index) for index in range(arguments.count)]
        loops.emit(builder, variant, program, unpacked)
        return context.get_dummy_value()

    return types.void(name, arguments), generate


@cache
def compiled_pass(variant: Variant, run_pass: Pass) -> int:
    """The address of the kernel that `loops.emit` describes."""
    program = passes.trace(variant, run_pass)
    name = digest(variant.columns, program)
    _programs[name] = variant, program

    def kernel(
        row: int, numbers: int, control: int, sums: int, parts: int, scratch: int, start: int, stop: int
    ) -> None:
        _emit_loop(name, (row, numbers, control, sums, parts, scratch, start, stop))

    return compile_function(kernel, name).address
