"""What a checkpoint records about its data, and how other data differs from that record."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from longstride.train.data import own_examples
from longstride.train.data.base import Data
from longstride.train.data.fingerprint import fingerprint, whole_digest
from longstride.train.data.text.windows import Windows
from longstride.train.support.errors import TrainingError

_EXAMPLES_IN_RELEASED_FINGERPRINT = 64


class DataIdentity:
    """The data's part of a checkpoint. Making it reads a sample of the data, and seeds the host's generators."""

    KEYS = ("train_examples", "data_digest", "own_examples", "classes", "normalization", "text")

    def __init__(self, data: Data) -> None:
        self._data, self._digest, self._own_examples = data, whole_digest(data), own_examples.summarize(data)

    def state_dict(self) -> dict[str, Any]:
        data = self._data
        return {
            "train_examples": len(data.train),
            "data_digest": self._digest,
            "own_examples": self._own_examples,
            "classes": list(data.class_names),
            "normalization": data.normalization and [list(part) for part in data.normalization],
            "text": _text_state(data),
        }

    def difference(self, saved: Mapping[str, Any], *, outputs_are_classes: bool) -> str | None:
        """Say in a sentence how the data differs from the `saved` state, or return None if it is the same.

        Raises:
            TrainingError: If the model's outputs are classes, and would now stand for other classes.
        """
        before, now = saved["train_examples"], len(self._data.train)
        is_same = before == now and self._has_same_examples(saved)
        if outputs_are_classes:
            _check_classes(saved["classes"], self._data.class_names, is_same)
        if is_same:
            return None
        difference = "The examples are not the same as when it was written."
        if before != now:
            difference = f"It was trained on {before:,} examples, but the data now has {now:,}."
        if "data_digest" not in saved and (faults := _misreadings_of_release(saved, self._data)):
            cause = f"longstride 0.2.0 read them wrongly: it {', and '.join(faults)}"
            difference += f" If the files are unchanged, the cause is that {cause}."
        return difference

    def _has_same_examples(self, saved: Mapping[str, Any]) -> bool:
        if "data_digest" in saved:
            is_same = saved["data_digest"] == self._digest
            return is_same and not own_examples.differ(saved["own_examples"], self._own_examples)
        if saved["data_fingerprint"] is None:  # 0.1.0 recorded only the number of examples.
            return True
        data = self._data
        # 0.2.0's fingerprint covers only the tokens that its evaluations read.
        if isinstance(data.unaugmented, Windows) and isinstance(data.test, Windows) and saved["text"]:
            most = max(1, saved["text"]["first_eval_tokens"] // data.test.length)
            train, test = (replace(each, most_evaluated=most) for each in (data.unaugmented, data.test))
            data = replace(data, unaugmented=train, test=test)
        return bool(saved["data_fingerprint"] == fingerprint(data, _EXAMPLES_IN_RELEASED_FINGERPRINT))


def _text_state(data: Data) -> dict[str, Any]:
    if data.text is None:
        return {}
    tokenizer = data.text.tokenizer
    return {
        "objective": data.preprocessing["objective"],
        "tokenizer": tokenizer and tokenizer.name,
        "vocabulary": tokenizer and tokenizer.vocabulary_digest,
        "vocab_size": data.vocab_size,
        "first_eval_tokens": data.text.first_eval_tokens,
        "keeps_model_padding": data.text.keeps_model_padding,
        "reads_files_as_released": data.text.reads_files_as_released,
    }


def _check_classes(before: Sequence[str], now: Sequence[str], has_same_examples: bool) -> None:
    """The rows of the head, and their optimizer state, belong to the classes that they were trained on."""
    # Classes may be added at the end, or dropped from the end.
    changed = [number for number, (old, new) in enumerate(zip(before, now, strict=False)) if old != new]
    are_new_names = len(before) == len(now) and not any(now[number] in before for number in changed)
    if changed and not (are_new_names and has_same_examples):  # Renaming a class changes nothing.
        raise TrainingError(
            f"The checkpoint was trained on other classes: class {changed[0]} was {before[changed[0]]!r} and is "
            f"now {now[changed[0]]!r}. Neither a resume nor --from can go on with its head. Restore the data, or "
            "start a new run with init_weights set to the checkpoint, which matches the classes by name."
        )


def _misreadings_of_release(saved: Mapping[str, Any], data: Data) -> list[str]:
    """List what 0.2.0 did wrongly with such text, and what would therefore make unchanged files differ."""
    if data.text is None or not saved["text"]:
        return []
    faults, tokenizer, objective = [], data.text.tokenizer, data.preprocessing["objective"]
    if saved["text"]["objective"] == "masked" and objective == "causal":
        faults.append("trained a causal model on BERT's masked objective")
    if tokenizer is not None and tokenizer.loaded is not None:
        if not saved["text"]["had_named_tokenizer"] and not tokenizer.name.endswith("vocab.txt"):
            faults.append(f"fed the model bytes or a vocab.txt, and not the tokens of {tokenizer.name}")
        elif objective == "masked":
            faults.append("left out the line breaks")
        elif tokenizer.start_of_document:
            faults.append("gave the documents no start token")
        else:
            faults.append("changed the tokens at the places where it cut the text")
    # If the tokens are the same, only another choice of files can change the number of examples.
    if not faults and data.text.held_out_files and saved["train_examples"] != len(data.train):
        faults.append(f"trained on the held-out {data.text.held_out_files}")
    return faults
