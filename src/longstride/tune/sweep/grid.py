"""From `--over KEY=A,B,C` to the recipes of a sweep."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from longstride.train.recipe.durations import NUMBER
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import base_lr, build_schedule
from longstride.train.recipe_data import count_examples, is_tokenized
from longstride.train.support.errors import TrainingError
from longstride.train.update.optimizer import check_optimizer
from longstride.tune.flags import Flags, with_data_keys

MULTIPLE = re.compile(rf"({NUMBER})\s*+x", re.IGNORECASE)
"""A value such as `2x`, which means twice the recipe's own value."""

_MOST_RUNS = 10_000
_STRING_OR_CHARACTER = re.compile(r""""(?:\\.|[^"\\])*+"?|'[^']*'|.""", re.DOTALL)
# These keys say how the best run is chosen.
_CRITERIA = ("target_accuracy", "best_metric", "best_mode")


class GridPoint(NamedTuple):
    """One run of a sweep. `source` is the recipe's name or path. `typed` has the swept values as they were typed."""

    source: str
    typed: dict[str, str]
    recipe: Recipe

    @property
    def name(self) -> str:
        return Path(self.source).stem

    @property
    def folder(self) -> str:
        """The name depends only on the values, so a grid can be widened or reordered and keep its finished runs."""
        name = ",".join([self.name, *(f"{key}={value}" for key, value in sorted(self.typed.items()))])
        safe = re.sub(r"[^a-z0-9_.,=+-]", "_", name.lower())[:150]
        digest = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=4).hexdigest()
        return name if safe == name else f"{safe}-{digest}"

    def effective(self, key: str) -> Any:
        """Return a key's value in the run. For the learning rate, that is the value after any `lr_scaling`."""
        return base_lr(self.recipe) if key == "optimizer.lr" else value_of(self.recipe, key)

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.typed.items())])


class Grid(NamedTuple):
    """The recipes' names or paths, the values of each swept key, and the flags that apply to every run.

    `defaults` has values for keys that neither a recipe nor a flag sets.
    """

    sources: Sequence[str]
    axes: dict[str, list[str]]
    given: Flags
    defaults: Mapping[str, str] = {}

    def points(self) -> list[GridPoint]:
        """Return every combination, checked as far as that is possible without building a model."""
        if len({Path(source).stem for source in self.sources}) < len(self.sources):
            raise TrainingError(f"Two recipes have one name, in {', '.join(self.sources)}. Rename one.")
        if (count := len(self.sources) * math.prod(map(len, self.axes.values()))) > _MOST_RUNS:
            raise TrainingError(f"This sweep has {count:,} runs, and the limit is {_MOST_RUNS:,}.")
        combinations = [dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values())]
        points = [self._point(source, typed) for source in self.sources for typed in combinations]
        _check(points)
        return points

    def _point(self, source: str, typed: dict[str, str]) -> GridPoint:
        overrides = []
        for key, value in typed.items():
            if multiple := MULTIPLE.fullmatch(value):
                if not is_number(own := value_of(self.given.load(source), key)):
                    raise TrainingError(
                        f"{key}={value} multiplies the recipe's {own!r}, which is not a number."
                    )
                value = f"{own * float(multiple[1]):.12g}"
            overrides.append(f"{key}={value}")
        recipe = self.given.load(source, overrides)
        unset = {key: value for key, value in self.defaults.items() if key not in recipe.model_fields_set}
        recipe = recipe.model_copy(update=unset)
        if recipe.data.validation is None:  # A choice is never made on the test set.
            recipe = with_data_keys(recipe, validation="10%")
        return GridPoint(source, typed, recipe)


def parse_axes(options: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        if not key or not all(values := _split_at_outer_commas(text)):
            raise TrainingError(f"--over takes KEY=A,B,C, such as optimizer.lr=0.01,0.03, not {option!r}.")
        if key in axes:
            raise TrainingError(f"--over has {key} twice. Give all of its values in one list.")
        if key in ("data.validation", *_CRITERIA):
            raise TrainingError(
                f"Runs that differ in {key} cannot be compared. Give it one value, with --set."
            )
        axes[key] = values
    return axes


def check_mixtures_are_comparable(points: Sequence[GridPoint], by: str | None) -> None:
    """A mixture's plain score follows its weights, so it would favour the run that has most of the easiest source."""
    first_of_contest: dict[tuple[str, str | None], GridPoint] = {}
    for point in points:
        first = first_of_contest.setdefault((point.name, by and point.typed[by]), point)
        recipe = point.recipe
        is_chosen_by_a_source = "/" in (recipe.best_metric or "") and recipe.target_accuracy is None
        if _source_weights(recipe) != _source_weights(first.recipe) and not is_chosen_by_a_source:
            raise TrainingError(
                f"{first} and {point} weight the scores of their sources differently, so their plain scores cannot "
                "be compared. Choose by the score of one source, as with --set best_metric=NAME/loss."
            )


def _source_weights(recipe: Recipe) -> dict[str, Any]:
    sources = value_of(recipe, "data.sources")
    if not isinstance(sources, dict):
        return {}
    return {name: each.get("weight", 1) if isinstance(each, dict) else 1 for name, each in sources.items()}


def data_key(recipe: Recipe) -> str:
    """Recipes with the same key have the same examples."""
    return repr((recipe.data, recipe.model, recipe.init_weights) if is_tokenized(recipe) else recipe.data)


def value_of(recipe: Recipe, key: str) -> Any:
    table: Any = recipe.model_dump()
    for part in key.split("."):
        table = table.get(part) if isinstance(table, dict) else None
    return table


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _split_at_outer_commas(text: str) -> list[str]:
    """Commas inside brackets or quotes belong to a value."""
    values, depth = [""], 0
    for token in _STRING_OR_CHARACTER.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _check(points: Sequence[GridPoint]) -> None:
    seen: dict[tuple[str, str], GridPoint] = {}
    counters: dict[str, Callable[[], int]] = {}  # Each data set is counted at most once.
    for point in points:
        recipe = point.recipe
        if (first := seen.setdefault((point.source, recipe.model_dump_json()), point)) is not point:
            raise TrainingError(f"{first} and {point} are the same run. Leave one out.")
        for key in _CRITERIA:
            if getattr(recipe, key) != getattr(points[0].recipe, key):
                raise TrainingError(f"These recipes differ in {key}. Give them one value, with --set.")
        counter = counters.setdefault(data_key(recipe), cache(partial(count_examples, recipe)))
        try:
            check_optimizer(recipe.optimizer, build_schedule(recipe, recipe.timeline(counter)))
        except TrainingError as error:
            raise TrainingError(f"{point}: {error}") from None
