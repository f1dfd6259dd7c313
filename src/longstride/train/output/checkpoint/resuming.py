"""Going on from a checkpoint: a run's own checkpoint, or with `--from` another run's.

Both load in the same way. They differ in what may have changed since the checkpoint was written.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from longstride.train.data.identity import DataIdentity
from longstride.train.distributed.cluster import Cluster
from longstride.train.output.checkpoint.contents import Checkpoint, Parts
from longstride.train.output.checkpoint.files import BEST, CHECKPOINTS, list_checkpoints
from longstride.train.output.progress import Progress
from longstride.train.output.weights import WEIGHTS_FILE
from longstride.train.recipe.changes import differences
from longstride.train.recipe.keys import Mark, Recipe, has_mark
from longstride.train.recipe.schedule import ScheduleFunction
from longstride.train.recipe.timeline import Timeline
from longstride.train.support.errors import TrainingError
from longstride.train.update.optimizer import class_of


@dataclass(frozen=True)
class StartingPoint:
    """A checkpoint that a run goes on from.

    Attributes:
        recipe: The recipe that the run goes on with.
        changes: For each key that differs from the checkpoint's recipe, a phrase that gives both values.
        progress: The progress that the run starts with.
        is_new_run: Whether the checkpoint is another run's.
    """

    checkpoint: Checkpoint
    recipe: Recipe
    changes: dict[str, str]
    progress: Progress
    is_new_run: bool

    def describe(self) -> str:
        verb = "Going on" if self.is_new_run else "Resuming"
        place = f"{verb} from {self.checkpoint.path} after update {self.progress.step:,}"
        return "; ".join([place, *self.changes.values()])

    def check_data(self, data: DataIdentity, timeline: Timeline, notes_on_data: str) -> str:
        """Refuse data that the run cannot go on over. Return a note for the user, which may be empty."""
        path, saved, step = self.checkpoint.path, self.checkpoint.data_state, self.progress.step
        # Under a user's own loss, such as a contrastive loss, the outputs may not stand for classes at all.
        has_own_loss = ":" in self.checkpoint.recipe.loss.name
        are_classes = not has_own_loss or self.checkpoint.has_dimension(len(saved["classes"]))
        difference = data.difference(saved, outputs_are_classes=are_classes)
        if not self.is_new_run and difference:
            raise TrainingError(
                f"{path} belongs to other data, so its run cannot be resumed. {difference} Restore the data, or go on "
                f"over the present data in a new run, with --from {path.parents[1]} and another --out. {notes_on_data}"
            )
        if difference:
            return f"{path} was trained on other data. This run reads its own from where update {step:,} lies in it."
        if self.is_new_run:
            _check_same_place(self.checkpoint.recipe, self.recipe, timeline, step)
        return ""

    def check_something_is_left(self, timeline: Timeline, schedule: ScheduleFunction) -> None:
        """A new run's duration and schedule count from the first run's start, which users easily overlook."""
        step, last_step = self.progress.step, self.recipe.last_step(timeline)
        if last_step <= step:
            raise TrainingError(
                f"{self.checkpoint.path} is from update {step:,}, and this run would end at {last_step:,}. Its "
                "duration counts from the first run's start: raise steps or epochs, and any max_steps."
            )
        if not any(map(schedule, range(step, last_step, -(-(last_step - step) // 1000)))):
            raise TrainingError(
                f"The schedule is read from update {step:,} on, where it has fallen to 0. For a cool-down, give "
                f"""--set 'schedule={{name="wsd", decay={timeline.total - step}}}'"""
            )

    def load_into(self, parts: Parts, cluster: Cluster) -> None:
        """Every rank calls this."""
        has_new_loss = any(key.startswith("loss.") for key in self.changes)
        self.checkpoint.load_into(parts, cluster, is_new_run=self.is_new_run, has_new_loss=has_new_loss)
        parts.progress.load_state_dict(self.progress.state_dict())


def find_starting_point(
    folder: Path, origin: Path | None, recipe: Recipe, cluster: Cluster
) -> StartingPoint | None:
    """Read the folder's last checkpoint. If the folder has none, read `origin`. Every rank calls this."""
    start = None
    with cluster.fail_on_all_ranks():
        if cluster.is_main:
            _check_folder(folder, origin)
            if paths := list_checkpoints(folder / CHECKPOINTS):
                start = _own(paths, recipe)
            elif origin is not None:
                start = _of_other_run(origin, recipe)
    sent = cluster.broadcast(start and replace(start, checkpoint=start.checkpoint.for_other_ranks()))
    # A rank's recipe may have its own paths.
    return start or (sent and replace(sent, recipe=_keeping_mean_of(sent.recipe, recipe)))


def _check_folder(folder: Path, origin: Path | None) -> None:
    if origin is not None and folder.resolve() in (origin.resolve(), *origin.resolve().parents[1:2]):
        raise TrainingError(
            f"--from starts a new run, and {folder} is the old run's folder. Give another --out."
        )
    if (folder / CHECKPOINTS).is_file():
        raise TrainingError(f"{folder / CHECKPOINTS} is a file. Move it, or give another --out.")
    if (folder / WEIGHTS_FILE).exists() and not list_checkpoints(folder / CHECKPOINTS):
        raise TrainingError(
            f"{folder} has a {WEIGHTS_FILE} but no checkpoint to resume from, and a new run would overwrite it. "
            "Give another --out."
        )


def _own(paths: list[Path], recipe: Recipe) -> StartingPoint:
    advice = f"Delete it to resume from {paths[-2].name}." if paths[:-1] else "Delete it to start again."
    checkpoint = Checkpoint.read(paths[-1], advice)
    recipe = _keeping_mean_of(checkpoint.recipe, recipe)
    changes = differences(checkpoint.recipe, recipe)
    if refused := [change for key, change in changes.items() if not has_mark(key, Mark.MAY_CHANGE)]:
        folder = checkpoint.path.parents[1]
        raise TrainingError(
            f"{folder} holds a run with a different recipe: {'; '.join(refused)}. Restore those values to resume "
            f"it, or give another --out. With --from {folder}, the new run goes on from the old run."
        )

    progress = checkpoint.progress
    if any(has_mark(key, Mark.CHANGES_SCORES) for key in changes):
        progress.scored_at = None
    # best.pt is from a later update if the later checkpoints are lost or deleted. Its score is still the best.
    if (best := Checkpoint.peek(checkpoint.path.with_name(BEST))) and best.progress.step > progress.step:
        progress.best_step, progress.best_score = best.progress.step, best.progress.best_score
    return StartingPoint(checkpoint, recipe, changes, progress, is_new_run=False)


def _keeping_mean_of(before: Recipe, recipe: Recipe) -> Recipe:
    """With `average_over = "auto"`, a resumed run keeps the mean that it began with."""
    is_auto = recipe.average_over == "auto"
    return recipe.model_copy(update={"average_over": before.average_over}) if is_auto else recipe


def _of_other_run(origin: Path, recipe: Recipe) -> StartingPoint:
    """`origin` is a checkpoint, or a run's folder for the last checkpoint in it."""
    if origin.is_dir():
        if not (paths := list_checkpoints(origin if origin.name == CHECKPOINTS else origin / CHECKPOINTS)):
            raise TrainingError(
                f"--from needs a checkpoint or a run's folder, and {origin} has no checkpoints."
            )
        origin = paths[-1]
    checkpoint = Checkpoint.read(origin, "--from takes a run's folder, or a file in its checkpoints.")
    before, saved = checkpoint.recipe, checkpoint.progress
    if class_of(before.optimizer) is not class_of(recipe.optimizer):
        raise TrainingError(
            f"{origin} holds the state of {before.optimizer.name}, which {recipe.optimizer.name} cannot continue. "
            f"To start from its weights alone, use --set init_weights={origin} in place of --from."
        )
    progress = Progress(step=saved.step, seconds=saved.seconds, backend=saved.backend)
    return StartingPoint(checkpoint, recipe, differences(before, recipe), progress, is_new_run=True)


def _check_same_place(before: Recipe, recipe: Recipe, timeline: Timeline, step: int) -> None:
    """The place in the data follows from the update's number, so all earlier batches must be as they were."""
    if before.seed != recipe.seed:
        raise TrainingError(
            f"The seed was {before.seed}, and it fixes the order of the data, so --from needs it unchanged."
        )
    old = before.timeline(timeline.count_examples)
    if old.place(step)[:2] != timeline.place(step)[:2]:
        stages = [[start, size] for start, size in old.stages if start < step]
        if (size := recipe.batch_sizes[-1]) != stages[-1][1]:
            stages.append([step, size])
        raise TrainingError(
            f"With this recipe's batches, update {step:,} lies elsewhere in the data than it did. Keep what came "
            f"before it: --set 'batch_size={stages}' --set last_batch={before.last_batch}"
        )
