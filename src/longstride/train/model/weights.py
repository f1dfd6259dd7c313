"""Giving a model trained weights, whose head may have another size or other classes."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from longstride._structure.blocks import is_in_a_list
from longstride._structure.heads import head_of
from longstride.train.data import Data
from longstride.train.data.files import first_few
from longstride.train.model import classes
from longstride.train.model.build import build_model
from longstride.train.recipe.keys import Table
from longstride.train.support.errors import TrainingError


def load_weights(
    model: nn.Module,
    path: Path,
    read: Callable[[Path, nn.Module], Any],
    saved_names: Sequence[str],
    class_names: Sequence[str],
    must_be_whole: bool,
) -> str:
    """Load the weights that `read` gets from a file. Return a note on what was left out, which may be empty.

    If the file's classes `saved_names` are known, each of the data's `class_names` gets the head's row of that name.
    With `must_be_whole`, a file that would leave a part of the head untrained is refused.
    """
    has_other_classes = bool(saved_names) and tuple(saved_names) != tuple(class_names)
    # Reading and loading overwrite the rows that new classes are to keep.
    own_head = classes.copy_head(model) if has_other_classes else {}
    weights = read(path, model)
    try:
        fitted, note = _with_own_head(weights, model)
        model.load_state_dict(fitted)
    except (RuntimeError, TypeError, AttributeError) as error:
        detail = " ".join(str(error).split())[:600]
        raise TrainingError(f"The weights in {path} do not fit the model: {detail}") from None
    if must_be_whole:
        rows = classes.rows_for(saved_names or class_names, class_names)
        if unknown := [name for name, row in zip(class_names, rows, strict=True) if row is None]:
            raise TrainingError(
                f"{path} was not trained on the classes {first_few(unknown)}, so it cannot be scored."
            )
        if note and not has_other_classes:
            raise TrainingError(f"{path} has another head than the model, so it cannot be scored. {note}")
    notes = [f"{path} has another head. {note}"] if note else []
    if has_other_classes:
        if matched := classes.match_rows(model, weights, saved_names, class_names, fresh=own_head):
            notes.append(f"{path} has other classes. {matched}")
    elif class_names and not saved_names and not note:
        notes.append(
            f"{path} does not name its classes. Its outputs are taken to be in the order of the data's."
        )
    return " ".join(notes)


def match_pretrained_head(table: Table, model: nn.Module, data: Data, saved_names: tuple[str, ...]) -> str:
    """Give each of the data's classes the pretrained head's row of that name. Return a note, which may be empty."""
    trained = classes.copy_head(model)
    if any(len(tensor) == len(saved_names) for tensor in trained.values()) or ":" in table.name:
        fresh = classes.untrained_head(model)
    elif any(row is not None for row in classes.rows_for(saved_names, data.class_names)):
        # The model's library has dropped the pretrained head, which has another size. Build the model with that head.
        options = {
            key: value for key, value in table.options.items() if key not in ("num_classes", "num_labels")
        }
        whole = build_model(
            Table(name=table.name, **options), replace(data, num_classes=len(saved_names)), None
        )
        fresh, trained = trained, classes.copy_head(whole)
    else:
        return ""
    note = classes.match_rows(model, trained, saved_names, data.class_names, fresh)
    return note and f"The pretrained model has other classes. {note}"


def _with_own_head(weights: Any, model: nn.Module) -> tuple[Any, str]:
    """`weights`, with the model's own head where the saved head does not fit. The caller refuses other misfits."""
    live, fitted = model.state_dict(keep_vars=True), copy(weights)
    # safetensors files hold a tied weight under only one of its names.
    by_tensor = {id(live[key]): value for key, value in weights.items() if key in live}
    fitted.update(
        {
            key: by_tensor[id(each)]
            for key, each in live.items()
            if key not in weights and id(each) in by_tensor
        }
    )

    head = head_of(model) if misfit(fitted, model) else ()
    fresh = [key for key in live if key in head and _shape(fitted.get(key)) != _shape(live[key])]
    if not fresh or not fitted.keys() & (live.keys() - fresh):
        return fitted, ""
    is_renamed = any(key not in fitted for key in fresh)
    unused = [key for key in fitted if key not in live and is_renamed and not is_in_a_list(model, key)]
    for key in unused:
        del fitted[key]
    fitted.update({key: live[key].detach() for key in fresh})
    note = f"Left as newly made: {', '.join(fresh)}."
    return fitted, note + (f" Not used: {', '.join(unused)}." if unused else "")


def _shape(value: Any) -> tuple[int, ...] | None:
    return None if value is None else tuple(getattr(value, "shape", ()))


def misfit(weights: dict[str, Any], model: nn.Module) -> str | None:
    """Describe the first difference in names or shapes, or return None."""
    old, new = ({key: _shape(value) for key, value in each.items()} for each in (weights, model.state_dict()))
    for key in old | new:
        if old.get(key) != new.get(key):
            return f"{key} is {old.get(key, 'absent')} in the file and {new.get(key, 'absent')} in the model"
    return None
