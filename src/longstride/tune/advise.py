"""`longstride advise`: from short runs to a batch size, a rate and a warm-up."""

import json
import math
from pathlib import Path
from typing import Any

from longstride.train.data import count_examples, load_data
from longstride.train.errors import TrainingError
from longstride.train.folder import remove_outdated
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe.schedule import base_rate, build_schedule, parameters_of, warmup_steps
from longstride.train.recipe.units import Timeline, canonical_length
from longstride.train.report.reporter import say
from longstride.train.storage import write_text
from longstride.tune import pictures, probe, runner
from longstride.tune.flags import Flags
from longstride.tune.grid import with_validation
from longstride.tune.knee import updates_ratio
from longstride.tune.survey import Survey, scaled_rate, survey

_SHORT_RUN_SHARE, _SHORT_RUN_UPDATES = 0.1, (60, 2000)
# A quarter of the knee takes 25% more examples than the fewest, and four times it 25% more updates.
_USEFUL_FACTOR = 4
_WARMUP_UPDATES, _WARMUP_SHARES = 50, (0.05, 0.3)


def advise(
    recipe: Recipe,
    out: Path | None = None,
    *,
    name: str = "run",
    given: Flags,
    batch_size: int | None = None,
    length: str | None = None,
    nproc: int = 1,
) -> dict[str, Any]:
    """Measure, print the advice, and return what `advice.json` holds. `given` made `recipe`."""
    if recipe.optimizer.lr is None:
        raise TrainingError(
            'advise scales optimizer.lr, which this recipe lacks. Write its rates as "0.1 lr".'
        )
    data = load_data(recipe.data)
    for note in data.notes:
        say(note)
    count = len(data.train)
    del data
    timeline = recipe.timeline(lambda: count).steady
    build_schedule(recipe, timeline)
    if batch_size is not None and batch_size > (available := timeline.count_examples()):
        raise TrainingError(f"--batch-size is {batch_size:,}, but there are {available:,} training examples.")
    steps = _short_length(timeline, length)
    # Only a target accuracy is ever evaluated, and that must not be on the test set.
    short = with_validation(recipe) if recipe.target_accuracy else recipe
    examples = timeline.count_examples() if short is recipe else count_examples(short.data)
    own_size = min(timeline.batch_size, examples)

    with runner.study_folder(out, f"{name}-advice") as folder:
        remove_outdated(folder, "advice.json", "advice.png")
        found = survey(short, own_size, examples, steps, nproc)
        knee = found.knee
        size = batch_size or min(2 ** max(0, round(math.log2(knee))), examples)
        changes = _changes(recipe, timeline, own_size, size, knee)
        advice: dict[str, Any] = {
            "knee": knee,
            "knee_range": [found.low, found.high],
            "knee_from_noise_scale": found.noise_knee,
            "useful_batch_sizes": [math.ceil(knee / _USEFUL_FACTOR), math.ceil(knee * _USEFUL_FACTOR)],
            "batch_size": size,
            "updates_ratio": updates_ratio(knee, size, own_size),
            "examples_ratio": (size + knee) / (own_size + knee),
            "flags": given.changed(changes),
            "trial_updates": found.updates,
            "noise_scales": [stretch._asdict() for stretch in found.first.stretches],
            "examples_trained": found.examples,
        }
        write_text(folder / "advice.json", json.dumps(advice, indent=1) + "\n")
        pictures.draw_advice(found, size, folder / "advice.png")
    say("\n".join(["", *_in_words(advice, found, folder), advice["flags"]]))
    return advice


def _short_length(timeline: Timeline, length: str | None) -> int:
    if length is None:
        fewest, most = _SHORT_RUN_UPDATES
        return min(max(round(_SHORT_RUN_SHARE * timeline.total), fewest), most)
    try:
        steps = timeline.updates(canonical_length(length))
    except ValueError as error:
        raise TrainingError(f"--length is {length!r}, but {error}.") from None
    if steps < 2 * probe.FEWEST_UPDATES:
        raise TrainingError(
            f"--length is {steps} updates, and advise needs {2 * probe.FEWEST_UPDATES} or more."
        )
    return steps


def _changes(recipe: Recipe, timeline: Timeline, own_size: int, size: int, knee: float) -> dict[str, Any]:
    """The keys that take the recipe to another batch size."""
    rate = scaled_rate(recipe, base_rate(recipe) or 0, own_size, size, knee)
    changes: dict[str, Any] = {"batch_size": size, "optimizer.lr": f"{rate:.3g}"}
    if recipe.reference_batch_size is not None:
        changes["reference_batch_size"] = size
    if not any("warm" in key for key in parameters_of(recipe)):
        total = recipe.model_copy(update={"batch_size": size}).timeline(timeline.count_examples).total
        least, most = _WARMUP_SHARES
        needed = min(max(_WARMUP_UPDATES / total, least), most)
        changes["schedule.warmup"] = f"{max(warmup_steps(recipe, timeline) / timeline.total, needed):.0%}"
    return changes


def _in_words(advice: dict[str, Any], found: Survey, folder: Path) -> list[str]:
    smallest, largest = advice["useful_batch_sizes"]
    stretches = found.first.stretches
    if len(found.updates) == 2:
        basis = "if the trial runs' counts of updates are within a quarter of the truth"
    else:
        basis = "since no second batch size reached the same loss, and it rests on the noise scale alone"
    if found.noise_knee is None:
        noise = f"There is no noise scale: {found.first.no_noise or 'the parts of a batch do not differ'}."
    else:
        noise = (
            f"The noise scale went from {stretches[0].value:,.0f} to {stretches[-1].value:,.0f}, which alone "
            f"would put the knee at {found.noise_knee:,.0f}."
        )
    own_warmup = "" if "schedule.warmup=" in advice["flags"] else " The schedule keeps its own warm-up."
    return [
        f"The knee is near a batch of {found.knee:,.0f}, and the useful range is {smallest:,} to {largest:,}.",
        "Below that range a larger batch costs few more examples; above it, it saves few updates.",
        f"Uncertainty: the knee is between {found.low:,.0f} and {found.high:,.0f}, {basis}.",
        noise,
        "The noise scale grows during training, so a full run can use a larger batch than short ones show.",
        "",
        f"To come as far as at batch {found.first.batch_size:,}, batch {advice['batch_size']:,} should take "
        f"{advice['updates_ratio']:.2f} times the updates and {advice['examples_ratio']:.2f} times the examples.",
        f"The plot is {folder / 'advice.png'}.",
        f"If the recipe's rate suits its own batch, start from these and tune with longstride sweep.{own_warmup}",
    ]
