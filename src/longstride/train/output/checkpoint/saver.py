"""Writing a run's checkpoints."""

import os
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from longstride.train.distributed.strategies import Strategy
from longstride.train.distributed.tensors import gather_to_host
from longstride.train.output.checkpoint import checks, files, frozen, shards
from longstride.train.output.checkpoint.contents import Parts, file_of_frozen, with_shards, without_frozen
from longstride.train.support.errors import TrainingError
from longstride.train.support.storage import write_tensors, write_text, writing
from longstride.train.support.trees import map_tensors
from longstride.train.update.average import STATISTICS


class Saver:
    """Every rank has a saver and makes the same calls. Shards are written in the background, and one file at once.

    `dcp.async_save` would write only the shards. Their checksums and the checkpoint's file must follow them at once.

    Attributes:
        note: What the user should know about the choice between shards and one file.
    """

    def __init__(self, parts: Parts, strategy: Strategy, folder: Path) -> None:
        self.folder, self.note = folder, ""
        self._parts, self._cluster, self._checkpoints = parts, strategy.cluster, folder / files.CHECKPOINTS
        self._under_way: Future[None] | None = None
        self._frozen: set[str] = set()  # The digests of the weights in the file of frozen weights.
        self._thread, self._group = ThreadPoolExecutor(1, "longstride-checkpoint"), None
        if not (strategy.shards_weights and parts.recipe.sharded_checkpoints):
            return
        if self._do_all_ranks_see_folder():
            # The thread's collectives need their own group, or they would mix with the collectives of training.
            self._group = dist.new_group(
                backend="gloo", timeout=timedelta(seconds=parts.recipe.timeout_seconds)
            )
        elif parts.recipe.sharded_checkpoints is True:
            raise TrainingError(f"sharded_checkpoints = true, but not every rank sees the folder {folder}.")
        else:
            self.note = "Not every rank sees that folder, so rank 0 gathers each checkpoint into its memory."

    def save(self) -> None:
        """Write a checkpoint, and remove the oldest. The new checkpoint is certain to be on disk only after `wait`."""
        parts, cluster = self._parts, self._cluster
        step, is_best = parts.progress.step, parts.progress.is_best
        self.wait()
        # Other buffers may be infinite by design, as an attention mask is.
        checks.check_finite_on_all_ranks(parts.labelled_tensors(buffers=STATISTICS), step, cluster)
        if cluster.world_size > 1:  # Each rank has its own batch-norm statistics, so no buffers are compared.
            checks.check_replicas_agree(parts.labelled_tensors(buffers=()), step, cluster)
        contents = self._with_frozen_weights_apart(parts.state_dict())
        self._write(contents, lambda written: self._write_file(written, step, is_best))

    def _write(self, contents: dict[str, Any], write_file: Callable[[dict[str, Any]], None]) -> None:
        """Gather the sharded tensors or write them to a new folder, and then have rank 0 call `write_file`."""
        cluster = self._cluster

        def finish(written: dict[str, Any]) -> None:
            if cluster.is_main:
                with writing(self._checkpoints):
                    self._checkpoints.mkdir(exist_ok=True)
                    write_file(written)

        if self._group is None:
            contents = map_tensors(partial(gather_to_host, cluster=cluster), contents)
            with cluster.fail_on_all_ranks():
                finish(contents)
            return
        contents, sharded = shards.split(contents)
        folder = cluster.broadcast(shards.new_folder(self._checkpoints, self._parts.progress.step))
        self._under_way = self._thread.submit(
            lambda: finish(with_shards(contents, shards.write(sharded, folder, self._group)))
        )

    def _with_frozen_weights_apart(self, contents: dict[str, Any]) -> dict[str, Any]:
        """Write the file of frozen weights if it is missing, and leave those weights out of `contents`."""
        if not (tensors := self._parts.frozen_tensors(contents)):
            return contents
        digests = frozen.digests_of(tensors, self._cluster)
        by_digest = {digests[part][name]: each for part in tensors for name, each in tensors[part].items()}

        def path_for(stored: set[str]) -> Path:
            return self._checkpoints / frozen.file_name(stored, is_sharded=self._group is not None)

        if not self._cluster.broadcast(path_for(self._frozen).exists()):
            self._frozen = set(by_digest)
            if not self._cluster.broadcast((path := path_for(self._frozen)).exists()):
                self._write(file_of_frozen(by_digest), partial(write_tensors, path))
                self.wait()
        unchanged = {
            part: {name: digest for name, digest in each.items() if digest in self._frozen}
            for part, each in digests.items()
        }
        return without_frozen(contents, frozen.Record(file=path_for(self._frozen).name, digests=unchanged))

    def wait(self) -> None:
        """Return once the last checkpoint is on disk, or raise on every rank if it could not be written."""
        if self._under_way is not None:
            under_way, self._under_way = self._under_way, None
            with self._cluster.fail_on_all_ranks():
                under_way.result()

    def close(self) -> None:
        """Let a save that is under way finish, even if training has failed."""
        self._thread.shutdown()
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def _write_file(self, contents: dict[str, Any], step: int, is_best: bool) -> None:
        # best.pt goes first. After a kill between the two files, this update is run and saved again.
        if is_best:
            write_tensors(self._checkpoints / files.BEST, contents)
        write_tensors(self._checkpoints / files.name_of(step), contents)
        files.remove_old(self._checkpoints, self._parts.recipe.keep_checkpoints)

    def _do_all_ranks_see_folder(self) -> bool:
        cluster = self._cluster
        probe = self.folder / f".probe-{cluster.broadcast(uuid.uuid4().hex)}"
        with cluster.fail_on_all_ranks():
            if cluster.is_main:
                write_text(probe, "")
        is_shared = all(cluster.gather(os.path.exists(probe)))
        if cluster.is_main:
            probe.unlink()
        return is_shared
