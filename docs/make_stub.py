"""Builds the package's stub from the optimizers' signatures: `python docs/make_stub.py`.

An optimizer's class is made at run time from its function, so editors and type checkers see it only in the stub.
"""

import inspect
import re
import textwrap
from pathlib import Path

import longstride as ls

STUB = Path(ls.__file__).with_suffix(".pyi")
HEAD = """# Built from the optimizers' functions by `python docs/make_stub.py`. Do not edit.
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from longstride.optim.base import FusedOptimizer, LearningRate
"""
# These two are shown by their aliases. As in torch, `betas` and `weight_decay` may be tensors.
ALIASES, MAY_BE_TENSORS = {"params": "ParamsT", "lr": "LearningRate"}, ("betas", "weight_decay")


def argument(parameter: inspect.Parameter) -> str:
    name, kind, default = parameter.name, parameter.annotation, parameter.default
    text = getattr(kind, "__forward_arg__", None) or inspect.formatannotation(kind).replace(
        "collections.abc.", ""
    )
    text = ALIASES.get(name) or (
        text.replace("float", "float | torch.Tensor") if name in MAY_BE_TENSORS else text
    )
    shown = "" if default is parameter.empty else " = ..." if repr(default)[0] == "<" else f" = {default!r}"
    return f"{name}: {text.replace('typing.', '')}{shown}"


def class_of(kind: type) -> str:
    parameters = inspect.signature(kind).parameters.values()
    positional = [argument(each) for each in parameters if each.kind != each.KEYWORD_ONLY]
    keywords = [argument(each) for each in parameters if each.kind == each.KEYWORD_ONLY]
    unbroken = " ".join(f"{each},".replace(" ", "\0") for each in ["self", *positional, "*", *keywords])
    arguments = textwrap.fill(unbroken, 112, break_long_words=False, break_on_hyphens=False).replace(
        "\0", " "
    )
    docstring = (kind.__doc__ or "").partition("\nExample:")[0]
    body = f'"""{docstring}"""\n\ndef __init__(\n{textwrap.indent(arguments, "    ")}\n) -> None: ...\n'
    return f"class {kind.__name__}(FusedOptimizer):\n{textwrap.indent(body, '    ')}"


def stub() -> str:
    classes = {name: each for name in ls.__all__ if hasattr(each := getattr(ls, name), "function")}
    source = Path(ls.__file__).read_text(encoding="utf-8")
    imports = [line for line in re.findall(r"(?m)^from .*\n", source) if line.split()[-1] not in classes]
    names = textwrap.fill(f"__all__ = {ls.__all__!r}", 120, subsequent_indent="    ")
    return "\n".join(
        [HEAD + "".join(imports), f"__version__: str\n{names}\n", *map(class_of, classes.values())]
    )


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
