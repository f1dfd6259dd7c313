"""Builds api.md from the public docstrings: `python docs/make_api.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import longstride as ls
from longstride.advice import Advice, Trial
from longstride.integrations import transformers
from longstride.noise import Estimate
from longstride.optim.base import FusedOptimizer

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

Built from the docstrings by `python docs/make_api.py`. Anything that is not listed here is private.
"""
WIDTH = 120
# Markdown would read a line that starts with one of these words as a list, a quotation or a heading.
_SPACE_BEFORE_MARKER = re.compile(r" (?=(?:[-+*>]|#+|\d+[.)]) )")
_SECTIONS = re.compile(r"^(Args|Attributes|Returns|Raises|Example|Paper):\n((?:\n*    .*\n?)+)", re.MULTILINE)


def signature(name: str, function: Any) -> str:
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return textwrap.fill(f"{name}{inspect.Signature(shown)}", 110, subsequent_indent="    ")


def wrapped(paragraph: str, indent: str = "") -> str:
    """The paragraph in lines of at most `WIDTH` columns. Every line but the first starts with `indent`."""
    protected = _SPACE_BEFORE_MARKER.sub("\N{NO-BREAK SPACE}", " ".join(paragraph.split()))
    lines = textwrap.fill(
        protected, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return lines.replace("\N{NO-BREAK SPACE}", " ") + "\n"


def section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n"
    if title in ("Returns", "Paper"):
        return wrapped(f"{title}: {body}")
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?! )", body))
    return f"{title}:\n\n" + "".join(wrapped(f"- `{name}`: {text}", "  ") for name, _, text in items)


def prose(thing: Any) -> str:
    return _SECTIONS.sub(section, (inspect.getdoc(thing) or "") + "\n").strip()


def members(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        is_property = isinstance(member, property)
        # torch copies `step` into each optimizer's class when it first builds one.
        is_hidden = name.startswith("_") or (name == "step" and FusedOptimizer in owner.__mro__[1:])
        if not is_hidden and (is_property or inspect.isfunction(member)) and member.__doc__:
            yield f"**`.{name if is_property else signature(name, member)}`**\n\n{prose(member)}\n"


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}\n"
    if not inspect.isabstract(thing):
        yield f"```text\n{signature(name, thing)}\n```\n"
    yield prose(thing) + "\n"
    if inspect.isclass(thing):
        yield from members(thing)


def module_entries(prefix: str, module: Any) -> Iterator[str]:
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield f"## {prefix}.{name}\n\n{prose(thing)}\n"
            yield from module_entries(f"{prefix}.{name}", thing)
        else:
            yield from entry(f"{prefix}.{name}", thing)


def page() -> str:
    public = {name: getattr(ls, name) for name in ls.__all__}
    parts = [HEAD, "## ls\n"]
    for name, thing in public.items():
        if not inspect.ismodule(thing):
            parts += entry(f"ls.{name}", thing)
    parts += ["### The estimate of a NoiseScale\n", prose(Estimate) + "\n"]
    parts += ["### A trial of ls.advise\n", prose(Trial) + "\n", "### The advice\n", prose(Advice) + "\n"]
    parts += ["### Every optimizer\n", *members(FusedOptimizer)]
    for name, thing in public.items():
        if inspect.ismodule(thing):
            parts += [f"## ls.{name}\n\n{prose(thing)}\n", *module_entries(f"ls.{name}", thing)]
    parts += [
        f"## {transformers.__name__}\n\n{prose(transformers)}\n",
        *module_entries(transformers.__name__, transformers),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
