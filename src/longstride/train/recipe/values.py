"""The kinds of value that a recipe's keys take, as pydantic types that accept what people write."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from longstride.train.recipe.durations import NUMBER, canonical_duration, count_tokens, parse_duration


def fold(value: Any) -> Any:
    """Ignore the case of a name, and any space around it."""
    return value.strip().lower() if isinstance(value, str) else value


def plain_value(value: Any) -> Any:
    """Read quoted numbers, booleans and "none" as what they spell, at any depth."""
    if isinstance(value, dict):
        return {key: plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if not isinstance(value, str):
        return value
    text = fold(value)
    if re.fullmatch(NUMBER, text):
        return float(text) if "." in text or "e" in text else int(text)
    return {"true": True, "false": False, "none": None}.get(text, value)


def requirement(problem: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors to follow "but", as in "must be greater than 0"."""
    message: str = problem["msg"].removeprefix("Value error, ")
    return re.sub(r"^Input should", "must", message).partition(", unable to")[0]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return plain_value(value)


def _count(value: Any) -> int:
    try:
        return TypeAdapter(Count).validate_python(value)
    except ValidationError as error:
        raise ValueError(requirement(error.errors()[0])) from None


def _positive_duration(value: Any) -> int | str:
    duration = canonical_duration(value)
    amount, _ = parse_duration(duration)
    if amount == 0:
        raise ValueError("must be more than 0")
    return duration


def _updates_or_tokens(value: Any) -> int | str:
    return _count(value) if count_tokens(value) is None else _positive_duration(value)


def _examples_or_share(value: Any) -> int | str:
    amount, unit = parse_duration(value)
    if (unit == "%" and 0 < amount < 100) or (unit == "updates" and amount >= 1 and amount.is_integer()):
        return canonical_duration(value)
    raise ValueError('must be a number of examples, or a share below 100% such as "10%"')


def _size_or_stages(value: Any) -> int | list[list[int | str]]:
    if not isinstance(value, list):
        return _count(value)
    example = 'such as [[0, 512], ["5 epochs", 2048]]'
    if not value or not all(isinstance(stage, list) and len(stage) == 2 for stage in value):
        raise ValueError(f"must be a number, or a list of [start, size] pairs {example}")
    try:
        stages: list[list[int | str]] = [[canonical_duration(start), _count(size)] for start, size in value]
    except ValueError:
        raise ValueError(f"each stage must be a duration and a whole number above 0, {example}") from None
    first_start, _ = parse_duration(stages[0][0])
    if first_start != 0:
        raise ValueError(f"its first stage must start at 0, {example}")
    return int(stages[0][1]) if len(stages) == 1 else [[0, stages[0][1]], *stages[1:]]


def _precision(value: Any) -> Any:
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(str(fold(value)), fold(value))


def _count_or_node(value: Any) -> int | str:
    if fold(value) == "node":
        return "node"
    try:
        return _count(value)
    except ValueError:
        raise ValueError('must be a whole number above 0, or "node"') from None


def _auto_or_bool(value: Any) -> Any:
    value = plain_value(fold(value))
    if value != "auto" and not isinstance(value, bool):
        raise ValueError('must be "auto", true or false')
    return value


Folded = BeforeValidator(fold)
Integer = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=1, lt=2**53)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Interval = Annotated[int | str, BeforeValidator(_positive_duration)]
UpdatesOrTokens = Annotated[int | str, BeforeValidator(_updates_or_tokens)]
ExamplesOrShare = Annotated[int | str, BeforeValidator(_examples_or_share)]
SizeOrStages = Annotated[int | list[list[Any]], BeforeValidator(_size_or_stages)]
Precision = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_precision)]
ReduceDtype = Annotated[Literal["float32", "bfloat16"], BeforeValidator(_precision)]
CountOrNode = Annotated[int | str, BeforeValidator(_count_or_node)]
AutoOrBool = Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_bool)]
Verbatim = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
"""A name that is never read as a number. `--set` cannot tell that `2024` is the name of a folder."""
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
