"""`longstride advise`: an optimizer's settings for a batch size, confirmed by whole runs."""

from functools import partial
from pathlib import Path
from typing import Any

from longstride.train.distributed.joining import join_ranks
from longstride.train.distributed.launch import launch
from longstride.train.output.folder import remove_outdated
from longstride.train.output.logs.console import say
from longstride.tune.advice import report
from longstride.tune.advice.folder import AdviceFolder
from longstride.tune.advice.plan import SearchPlan
from longstride.tune.advice.runner import TrialRunner
from longstride.tune.advice.survey import SurveyResult, survey
from longstride.tune.folder import command_folder, write_json


def advise(plan: SearchPlan, out: Path | None = None) -> dict[str, Any]:
    """Run the trials, print the advice, and return what `advice.json` holds."""
    with command_folder(out, f"{plan.name}-advice") as folder:
        remove_outdated(folder, "advice.json", "advice.png")
        say(f"{report.describe_budget(plan)} Writing to {folder}")
        run_trials = partial(_run_trials, plan, folder)
        found = launch(run_trials, plan.nproc) if plan.nproc > 1 else run_trials()
        advice = report.as_values(plan, found, folder)
        write_json(folder / "advice.json", advice)
        report.draw(plan, found, advice["batch_size"], folder / "advice.png")
    say("\n".join(["", *report.in_words(plan, found, advice)]))
    return advice


def _run_trials(plan: SearchPlan, folder: Path) -> SurveyResult:
    """Every rank calls this."""
    recipe = plan.resizer.recipe
    with join_ranks(recipe.device, recipe.timeout_seconds) as cluster:
        return survey(plan, TrialRunner(plan, cluster, AdviceFolder(folder, recipe, cluster)))
