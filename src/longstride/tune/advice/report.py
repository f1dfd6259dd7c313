"""The advice in its three forms: the values in `advice.json`, the printed words, and `advice.png`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longstride._search.ladder import TOO_CLOSE, winner
from longstride.train.output.logs.console import format_scores, json_safe
from longstride.tune import critical_batch, pictures
from longstride.tune.advice.plan import SearchPlan
from longstride.tune.advice.survey import SurveyResult

# A longer run is suggested only if it has at least this many times the recipe's examples.
_WORTH_LENGTHENING = 1.05
_LAST_HEADINGS = {
    "confirmed": "The flags of the whole run that beat the recipe's own settings:",
    "transferred": "The flags that beat the recipe's own settings on the reference model. The wide run is unconfirmed:",
    "kept": "No change beat the recipe's own settings in a whole run. The flags that keep them:",
    "untested": "No change was confirmed. The flags that keep the recipe's own settings:",
}


def describe_budget(plan: SearchPlan) -> str:
    if not plan.resizer.recipe.reference_model:
        return f"Trials on up to {plan.budget:.3g} times the run's {plan.run_examples:,} examples."
    return (
        f"Trials on the reference model, which has {plan.reference_share:.1%} of the model's weights, for up to "
        f"{plan.budget:.3g} times the run's compute."
    )


def as_values(plan: SearchPlan, found: SurveyResult, folder: Path) -> dict[str, Any]:
    resizer, given, runs, critical = plan.resizer, plan.given, found.whole_runs, found.critical
    if runs:
        setting = winner(*runs).setting
        outcome = (
            "kept" if winner(*runs) is runs[0] else "transferred" if setting.on_reference else "confirmed"
        )
    else:
        setting, outcome = resizer.own(plan.size if plan.is_size_given else plan.own_size), "untested"
    size, longer_flags = setting.batch_size, None
    longer = critical and (size + critical.size) / (plan.own_size + critical.size)
    if longer and longer >= _WORTH_LENGTHENING:
        # A tuned learning rate may be near the highest that is stable, and that falls as the run gets longer.
        lowered = setting if resizer.is_own(setting) else setting.with_lr(setting.lr / math.sqrt(longer))
        longer_flags = given.changed(resizer.changes(lowered, longer))
    small, updates = plan.pilot_run.batch_size, {plan.main_trial.batch_size: found.best.updates}
    if found.small_examples is not None:
        updates = {small: round(found.small_examples / small)} | updates
    trials = []
    for trial in found.trials:
        values = trial.setting._asdict() | {"updates": trial.updates, "status": trial.status}
        is_whole_run = values.pop("steps") == resizer.updates_at(trial.setting.batch_size)
        trials.append(values | {"is_whole_run": is_whole_run, "loss": trial.scores.get("loss")})
    return {
        "batch_size": size,
        "optimizer": setting.optimizer,
        "lr": setting.lr,
        "momentum": setting.momentum,
        "warmup": setting.warmup,
        "lr_is_inside_range": found.tuned[0].is_inside,
        "outcome": outcome,
        # Another batch size is a change too, so it needs a whole run unless the user asked for it.
        "flags": given.changed(resizer.changes(setting) if runs or plan.is_size_given else {}),
        "run": str(folder / str(winner(*runs).folder)) if runs else None,
        "scores": json_safe(winner(*runs).scores) if runs else None,
        "own_scores": json_safe(runs[0].scores) if runs else None,
        "unconfirmed_flags": None if runs else given.changed(resizer.changes(found.proposed)),
        "longer_flags": longer_flags,
        "knee": critical and critical.size,
        "knee_range": critical and [critical.low, critical.high],
        "useful_batch_sizes": critical and list(critical.useful_sizes),
        "updates_ratio": longer and longer * plan.own_size / size,
        "examples_ratio": longer,
        "trial_updates": updates,
        "knee_from_noise_scale": critical_batch.from_noise_scales(found.best),
        "noise_scales": [stretch._asdict() for stretch in found.best.noise_scales],
        "examples_trained": sum(trial.examples for trial in found.trials),
        "cost": found.cost,
        "trials": trials,
    }


def in_words(plan: SearchPlan, found: SurveyResult, advice: dict[str, Any]) -> Iterator[str]:
    """Yield the lines to print. The last line holds only the flags, so that a script can take them."""
    yield f"Measured, in {len(found.trials)} trials at the cost of {found.cost:.2g} runs:"
    yield from (f"- {line}" for line in _measured(plan, found))
    yield "Extrapolated:"
    yield from (f"- {line}" for line in _extrapolated(plan, found, advice))
    yield ""
    if advice["unconfirmed_flags"]:
        remedy = f"--budget {plan.budget_to_confirm:g} would test it."
        yield f"Not confirmed, and may diverge in a whole run: the trials' result. {remedy}"
        yield advice["unconfirmed_flags"]
    if advice["run"] and plan.confirms_on_reference:
        yield f"Only the reference model was trained. --budget {plan.budget_to_confirm:g} would confirm the wide run."
    elif advice["run"]:
        held_out = plan.holding_out.get("data.validation")
        remark = (
            f" It was trained without {held_out:,} examples, which were held out to score it."
            if held_out
            else ""
        )
        yield f"The finished run with these settings is in {advice['run']}.{remark}"
    if advice["longer_flags"]:
        yield f"Not confirmed, and may diverge: the longer run that should match batch {plan.own_size:,}."
        yield advice["longer_flags"]
    yield _LAST_HEADINGS[advice["outcome"]]
    yield advice["flags"]


def _measured(plan: SearchPlan, found: SurveyResult) -> Iterator[str]:
    for best, is_inside, *_ in found.tuned:
        if best.status != "finished":
            yield f"{best.setting.optimizer} diverged at every learning rate that was tried."
            continue
        neighbours = "A higher and a lower learning rate did worse."
        if not is_inside:
            neighbours = "The budget ran out before the best learning rate was found: raise --budget."
        yield f"The best trial of {best.updates:,} updates was {best.setting}: loss {best.loss:.4f}. {neighbours}"
    if len(found.tuned) > 1:
        first, second = (each.best for each in found.tuned[:2])
        is_close = second.loss - first.loss < TOO_CLOSE * abs(first.loss)
        doubt = f", but {second.setting.optimizer} is too close to tell them apart" if is_close else ""
        yield f"In these trials {first.setting.optimizer} has the lowest loss{doubt}."
    if needed := found.small_examples:
        yield (
            f"For that loss, batch {plan.pilot_run.batch_size:,} needs {needed / plan.run_examples:.0%} of a run's "
            f"examples. Batch {plan.main_trial.batch_size:,} took {found.best.examples / needed:.1f} times as many. "
            "Each had its best learning rate."
        )
    if found.best.noise_scales:
        yield f"The noise scale at the end of the best trial was {found.best.noise_scales[-1].value:,.0f}."
    for number, run in enumerate(found.whole_runs):
        whose = "with a change" if number else "with the recipe's own settings"
        whose = f"of the reference model {whose}" if run.setting.on_reference else whose
        ending = f"ended with validation {format_scores(run.scores)}" if run.scores else "diverged"
        yield f"A whole run of {run.setting.steps:,} updates {whose} ({run.setting}) {ending}."


def _extrapolated(plan: SearchPlan, found: SurveyResult, advice: dict[str, Any]) -> Iterator[str]:
    if found.critical is None:
        reason = f"because {found.why_no_estimate}. A larger --budget makes the trials longer."
        yield f"No critical batch size is given, and no longer run, {reason}"
        return
    size, (smallest, largest) = advice["batch_size"], found.critical.useful_sizes
    critical, low, high = found.critical
    yield (
        f"The whole run's critical batch size is near {critical:,.0f} ({low:,.0f} to {high:,.0f}), if it grows as the "
        f"square root of the run's duration. Useful batch sizes are then from {smallest:,} to {largest:,}."
    )
    if size > largest:
        yield f"Batch {size:,} is above that range: it saves few updates over batch {largest:,}."
    elif size < smallest:
        yield f"Batch {size:,} is below that range: a larger batch would cost few more examples."
    if size != plan.own_size:
        yield (
            f"To come as far as batch {plan.own_size:,} does at its best learning rate, batch {size:,} needs "
            f"{advice['examples_ratio']:.2f} times the examples, in {advice['updates_ratio']:.2f} times the updates."
        )


def draw(plan: SearchPlan, found: SurveyResult, advised_size: int, path: Path) -> None:
    """Plot the loss of the main trials against their learning rate, and the cost of each batch size if it is known."""
    lines: dict[str, pictures.Line] = {}
    main = plan.main_trial
    for trial in found.trials:
        name, size, steps, lr, warmup, momentum, on_reference = trial.setting
        if (size, steps, on_reference) == (main.batch_size, main.steps, main.on_reference):
            label = name + ("" if momentum is None else f", momentum {momentum:g}")
            label += "" if warmup is None else f", warm-up {warmup:.0%}"
            lines.setdefault(label, []).append((lr, trial.scores.get("loss")))
    figure = pictures.new_figure(panels=2 if found.critical else 1, height=4.8)
    left, best = figure.axes[0], found.best
    pictures.plot_scores(left, lines, higher_is_better=False)
    left.plot(best.setting.lr, best.loss, "ko", markersize=14, fillstyle="none", label="the best trial")
    left.set(xscale="log", xlabel="learning rate", ylabel="validation loss", xmargin=0.12, ymargin=0.12)
    left.set_title(f"Measured: batch {main.batch_size:,}, {best.updates:,} updates")
    if found.critical:
        pictures.plot_cost(figure.axes[1], found.critical, plan.own_size, advised_size)
    for axes in figure.axes:  # A legend below its plot covers no point.
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize="small", frameon=False)
    pictures.save(figure, path)
