"""Calls the user's function for each trial that is not in the record, and makes all ranks agree on its result."""

import gc
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from longstride._search import rules
from longstride._search.ladder import Setting
from longstride._search.record import Record
from longstride._search.trial import Trial as Result
from longstride._values import as_number
from longstride.advice.values import Arguments, Trial


class BatchTooLarge(Exception):
    """A batch size, which is the argument, has run out of memory, and no batch as large has been trained."""


class Runner:
    """`own` is the whole run with the user's own settings. Only rank 0 reads and writes the record."""

    def __init__(self, function: Callable[[Trial], Any], given: Arguments, path: Path | None) -> None:
        self._function, self._given, self._path = function, given, path
        self.own = Setting("", given.batch_size, given.examples // given.batch_size, given.lr)
        self._is_distributed = dist.is_available() and dist.is_initialized()
        self._is_main = not self._is_distributed or dist.get_rank() == 0
        opened: Record | Exception | None = None
        try:
            opened = self._open_record() if self._is_main else None
        except (OSError, ValueError) as error:
            opened = error
        if isinstance(opened := self._from_all_ranks(opened)[0], Exception):
            raise opened
        self._record: Record = opened

    def trial_of(self, setting: Setting) -> Trial:
        given, (_, size, steps, lr, warmup, momentum, _) = self._given, setting
        is_full_length = (size, steps) == (self.own.batch_size, self.own.steps)
        beta2, decay, average = given.beta2, given.weight_decay, given.weight_average
        if warmup is None:
            warmup, momentum, name = given.warmup, given.momentum, f"batch-{size}-own"
        else:
            name = f"batch-{size}-steps-{steps}-lr-{lr:g}-warmup-{warmup:g}"
            name += "" if momentum is None else f"-momentum-{momentum:g}"
            growth = given.examples / given.reference_batch_size / steps
            beta2 = beta2 and rules.beta2(beta2, growth)
            decay = decay and rules.weight_decay(decay, given.lr, lr, growth)
            average = average and rules.average_decay(average, growth)
        return Trial(
            size, steps, round(warmup * steps), lr, momentum, beta2, decay, average, is_full_length, name
        )

    def run(self, setting: Setting, leader: Result | None) -> Result[Setting]:
        """The function reports no progress, so no trial is dropped for being behind the `leader`."""
        results = self._record.trials
        if setting in results:
            return results[setting]
        result = Result(setting, updates=setting.steps, examples=setting.steps * setting.batch_size)
        losses = self._from_all_ranks(self._loss_of(self.trial_of(setting)))
        if None in losses:
            if all(each.batch_size < setting.batch_size for each in results):
                raise BatchTooLarge(setting.batch_size)
            # The record leaves this trial out, so that a later search tries it again.
            result.status = "out of memory"
            return result
        if math.isfinite(loss := sum(losses) / len(losses)):
            result.status, result.scores = "finished", {"loss": loss}
        results[setting] = result
        if self._path is not None and self._is_main:
            self._record.write(self._path)
        return result

    def _loss_of(self, trial: Trial) -> float | None:
        """None if the trial has run out of memory."""
        try:
            returned = self._function(trial)
        except FloatingPointError:
            return math.inf
        except (MemoryError, RuntimeError) as error:
            # torch's allocator for the CPU raises a plain RuntimeError.
            if not isinstance(
                error, MemoryError | torch.OutOfMemoryError
            ) and "DefaultCPUAllocator" not in str(error):
                raise
        else:
            if (loss := as_number(returned)) is None:
                raise TypeError(f"run must return the validation loss as one number, not {returned!r}.")
            return loss
        # This is outside the handler, whose traceback holds the trial's model.
        gc.collect()
        torch.cuda.empty_cache()
        return None

    def _open_record(self) -> Record:
        # A search with another budget can use the trials that it shares with the recorded search.
        inputs = {name: value for name, value in self._given._asdict().items() if name != "budget"}
        if self._path is None:
            return Record(inputs)
        record = Record.read(self._path) if self._path.exists() else Record(inputs)
        for name, value in inputs.items():
            if record.inputs.get(name) != value:
                raise ValueError(
                    f"{self._path} is the record of a search with {name}={record.inputs.get(name)}, not {value}. "
                    "Give another file as record."
                )
        # A file that cannot be written is found now, and not after the first trial.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        record.write(self._path)
        return record

    def _from_all_ranks(self, value: Any) -> list[Any]:
        if not self._is_distributed:
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values
