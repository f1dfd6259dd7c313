"""Compiles functions through Numba, and keeps them in its cache on disk."""

import hashlib
import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.core.codegen import get_host_cpu_features

from longstride.backends import control, protocol
from longstride.backends.numba import intrinsics, loops
from longstride.rule import quantisation
from longstride.rule.passes import KernelSpec
from longstride.rule.trace import Program

_CONFIG: Any = numba.config

_programs: dict[str, tuple[KernelSpec, Program, loops.Tuning]] = {}
_functions: dict[str, Any] = {}


def obstacle() -> str | None:
    """Why nothing can be compiled, or None."""
    return "NUMBA_DISABLE_JIT is set" if _CONFIG.DISABLE_JIT else None


@cache
def processor_features() -> frozenset[str]:
    """The features of the processor that Numba compiles for, as LLVM writes them: "+avx2", "-avx512f"."""
    features = get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES
    return frozenset(features.split(","))


def digest(*sources: object) -> str:
    """A name for code that depends on `sources`. Numba's own cache key covers only the function's file."""
    return hashlib.sha256(repr((sources, _shared_source())).encode()).hexdigest()[:24]


@cache
def _shared_source() -> str:
    return "".join(map(inspect.getsource, (intrinsics, loops, quantisation, protocol, control)))


def compile_function(function: Callable[..., None], name: str) -> Any:
    """Compile a function of 64-bit integers to a C function, or load it from the cache."""
    if name not in _functions:
        # The name gives each function cache files of its own. Processes that add different functions to one
        # index at the same moment can leave it pointing at the wrong code.
        function.__qualname__ = f"{function.__name__}_{name}"
        signature = types.void(*[types.int64] * function.__code__.co_argcount)
        try:
            built = numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except Exception as error:
            # No folder is writable, or a cached file is damaged. Any other fault is raised again here.
            built = numba.cfunc(signature, error_model="numpy")(function)
            _warn_uncached(type(error).__name__)
        _functions.setdefault(name, built)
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
    spec, program, tuning = _programs[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = loops.QuantisedLoop if spec.has_blocks else loops.Loop
        loop = kind(builder, spec, program, unpack_tuple(builder, values[1]))
        if program.name == "finish":
            loop.store_scalars()
        else:
            loop.emit(tuning)

    return types.void(name, arguments), generate


@cache
def compiled(spec: KernelSpec, program: Program) -> int:
    """The address of the kernel that `loops.Loop` describes."""
    tuning = loops.tuning_for(processor_features())
    name = digest(spec[1:], program, tuning)
    _programs[name] = spec, program, tuning

    def kernel(
        row: int, numbers: int, control: int, totals: int, parts: int, scratch: int, start: int, stop: int
    ) -> None:
        _emit_loop(name, (row, numbers, control, totals, parts, scratch, start, stop))

    return compile_function(kernel, name).address
