"""The commands and their flags. A command imports the trainer only when it runs, so that `--help` is quick."""

import io
import sys
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option, Typer

from longstride import _launcher
from longstride._messages import printable, unknown
from longstride.bench.command import bench
from longstride.train.recipe.file import bundled, load_recipe
from longstride.train.support.errors import Interrupted, TrainingError
from longstride.tune.flags import Flags

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _in_home(text: str) -> Path:
    """A shell does not expand the tilde in `--out=~/runs`."""
    return Path(text).expanduser()


RecipeArgument = Annotated[str, Argument(metavar="RECIPE", help="A bundled name, or a TOML file.")]
RecipesArgument = Annotated[list[str], Argument(metavar="RECIPE...", help="Bundled names or TOML files.")]
OutOption = Annotated[
    Path | None,
    Option(metavar="DIR", parser=_in_home, help="The folder to write to; by default a new one in runs/."),
]
DataOption = Annotated[Path | None, Option(metavar="DIR", help="The data set's folder.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key, such as optimizer.lr=0.01. Repeatable."),
]


@app.callback(invoke_without_command=True)
def _options(shows_version: Annotated[bool, Option("--version", help="Show the version.")] = False) -> None:
    """Large-batch training for PyTorch."""
    if shows_version:
        print(f"longstride {version('longstride')}")
        raise Exit


@app.command()
def train(
    recipe: RecipeArgument,
    out: OutOption = None,
    data: DataOption = None,
    nproc: Annotated[int, Option(metavar="N", help="Processes to start on this node.")] = 1,
    overrides: SetOption = None,
    progress: Annotated[bool, Option(help="Show progress while training.")] = True,
    origin: Annotated[
        Path | None,
        Option("--from", metavar="CHECKPOINT", parser=_in_home, help="Go on from another run, with changes."),
    ] = None,
) -> None:
    """Train a recipe. Run again with the same --out, it resumes."""
    from longstride.train import main

    loaded = Flags(overrides or [], data).load(recipe)
    main.train(loaded, out, name=Path(recipe).stem, nproc=nproc, show_progress=progress, origin=origin)


@app.command("eval")
def evaluate(
    recipe: RecipeArgument,
    weights: Annotated[
        Path,
        Option(
            metavar="FILE", parser=_in_home, help="Weights, a checkpoint, or a folder of a run or a model."
        ),
    ],
    data: DataOption = None,
    nproc: Annotated[int, Option(metavar="N", min=1, help="Processes to start on this node.")] = 1,
    overrides: SetOption = None,
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", parser=_in_home, help="Also write the scores.")
    ] = None,
) -> None:
    """Score weights on a recipe's test set, and train nothing."""
    from longstride.train import main

    main.score(Flags(overrides or [], data).load(recipe), weights, nproc=nproc, json_file=json_file)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to print.")] = None,
) -> None:
    """List the bundled recipes, or print one to copy."""
    texts = bundled()
    if name is None:
        for each in texts:
            print(f"{each:<{max(map(len, texts))}}  {load_recipe(each).description}")
    elif name.lower() in texts:
        print(texts[name.lower()], end="")
    else:
        raise TrainingError(unknown("recipe", name, texts))


@app.command()
def schedule(
    names: RecipesArgument,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also write a PNG, SVG or PDF.")] = None,
    data: DataOption = None,
    overrides: SetOption = None,
) -> None:
    """Show the learning rates of recipes, without training."""
    from longstride.train.recipe import preview
    from longstride.train.recipe_data import count_examples

    given = Flags(overrides or [], data)
    runs = [preview.SchedulePreview(name, given.load(name), count_examples) for name in names]
    if plot is not None:
        preview.save_plot(runs, plot)
    print(preview.draw(runs))


@app.command()
def sweep(
    names: RecipesArgument,
    over: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="Values to try; 2x is twice the recipe's. Repeatable."),
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="KEY", help="Choose the best for each value of this; by default batch_size."),
    ] = None,
    jobs: Annotated[int, Option(metavar="N", min=1, help="How many runs at a time.")] = 1,
    out: OutOption = None,
    data: DataOption = None,
    overrides: SetOption = None,
    widen: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Add values of this key until no best is at an end. Repeatable."),
    ] = None,
) -> None:
    """Try every combination of values, and choose on a validation split. It resumes, as train does."""
    from longstride.tune.sweep import command
    from longstride.tune.sweep.grid import Grid, parse_axes

    grid = Grid(names, parse_axes(over or []), Flags(overrides or [], data))
    command.sweep(grid, out, by, jobs, widen or [])


@app.command()
def advise(
    recipe: RecipeArgument,
    batch_size: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The batch size to advise on; by default near the critical size."),
    ] = None,
    budget: Annotated[
        float | None,
        Option(metavar="RUNS", help="The most to spend, in whole runs; by default 4."),
    ] = None,
    optimizers: Annotated[
        str | None, Option(metavar="A,B,C", help="Choose among these, such as adamw,lamb,muon.")
    ] = None,
    length: Annotated[
        str | None, Option("--length", metavar="LENGTH", help="Of the pilot runs: 500, 2epochs or 10%.")
    ] = None,
    nproc: Annotated[int, Option(metavar="N", min=1, help="Processes to start on this node.")] = 1,
    out: OutOption = None,
    data: DataOption = None,
    overrides: SetOption = None,
) -> None:
    """Find the optimizer's settings for a batch size, and confirm them with a whole run."""
    from longstride.tune.advice import command, plan

    given = Flags(overrides or [], data)
    command.advise(plan.SearchPlan(recipe, given, batch_size, budget, optimizers, length, nproc), out)


@app.command()
def profile(
    recipe: RecipeArgument,
    nproc: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="Processes to start on this node; with --ranks, the ranks of a node."
        ),
    ] = None,
    ranks: Annotated[
        int | None, Option(metavar="N", min=1, help="Run one rank of a pretended job of so many ranks.")
    ] = None,
    out: OutOption = None,
    data: DataOption = None,
    overrides: SetOption = None,
) -> None:
    """Show where the time and the memory of an update go, and what to change first."""
    from longstride.profiling import command

    command.profile(Flags(overrides or [], data).load(recipe), out, Path(recipe).stem, nproc, ranks)


app.command()(bench)


def run(arguments: list[str] | None = None) -> None:
    """Run the command. An error that the user can put right is shown as one message, without a traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A console in a legacy encoding must not end a run.
    # While training, a ValueError comes from a user's code or from a bug, and needs its traceback.
    trains = not {"train", "eval", "sweep", "advise", "profile"}.isdisjoint(arguments[:1])
    expected = (TrainingError, OSError) if trains else (TrainingError, OSError, ValueError)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="longstride")
    except Interrupted as error:
        _exit(str(error), 128 + error.signal_number)
    except expected as error:
        _exit(f"Error: {error}", 1)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(printable(f"Warning: {message}"), file=sys.stderr)


def _exit(message: str, status: int) -> NoReturn:
    with suppress(OSError):  # The message may be about the launcher's variables themselves.
        if placement := _launcher.placement():
            message = f"[rank {placement.rank}] {message}"
    sys.stderr.write(printable(message) + "\n")
    sys.exit(status)
