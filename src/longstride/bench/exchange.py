"""What each strategy sends in an update of `longstride train`, and how long the update takes on a slow link."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch.distributed as dist

from longstride.bench import link, targets
from longstride.bench.language import random_tokens
from longstride.bench.session import Row, Session
from longstride.bench.timing import Runner, in_sequence
from longstride.train import loop
from longstride.train.recipe.keys import validate
from longstride.train.recipe_data import data_for
from longstride.train.run import build_run

MODEL = {"name": "gpt", "layers": 4, "width": 192, "heads": 3}
_MICRO_BATCHES, _SLOW_MEGABITS = 4, 100
_NOT_OBSERVED = "The case exchange counts bytes and slows the link only for CPU ranks on Linux."


def measure(session: Session) -> Iterator[Row]:
    """Every rank calls this. A micro-batch is one short sequence, so that the exchange sets the pace."""
    cluster = session.cluster
    assert cluster is not None
    with ExitStack() as stack:
        batch_size = _MICRO_BATCHES * cluster.world_size
        shared: dict[str, Any] = {"steps": 10_000, "batch_size": batch_size, "micro_batch_size": 1}
        shared |= {"device": session.device.type, "precision": "bfloat16", "cuda_graphs": False}
        shared |= {"model": MODEL, "optimizer": {"name": "adamw", "lr": 1e-4}}
        shared["data"] = stack.enter_context(
            random_tokens(250 * batch_size, sequence_length=16, vocab_size=256)
        )

        runners = {}
        for name, keys in targets.STRATEGIES.items():
            recipe = validate(shared | keys, name)
            run = build_run(recipe, data_for(recipe), cluster)
            updates = stack.enter_context(closing(loop.updates(run, is_logged=lambda _: False)))
            # An update is timed until the last rank has finished it.
            runners[name] = Runner(in_sequence(partial(next, updates), dist.barrier), dist.barrier)
        weights = sum(param.numel() for param in run.passes.task.parameters())

        case, timings = f"exchange on {cluster.world_size} ranks", session.time(runners)
        if session.device.type != "cpu" or not link.IS_OBSERVABLE:
            session.notes.add(_NOT_OBSERVED)
            yield from session.rows(case, targets.EXCHANGE, timings)
            return

        for name, runner in runners.items():
            before = link.bytes_sent()
            runner.step()
            timings[name]["bytes_per_weight"] = (link.bytes_sent() - before) / weights
        limits = targets.BYTES_PER_WEIGHT if cluster.world_size == 2 else {}
        for row in session.rows(case, targets.EXCHANGE, timings):
            yield row | ({"most_bytes_per_weight": limits[row["ours"]]} if row["ours"] in limits else {})

        with link.slowed(1e6 * _SLOW_MEGABITS):
            timings = session.time({name: runners[name] for name in targets.names_in(targets.SLOW_LINK)})
        yield from session.rows(f"{case}, at {_SLOW_MEGABITS} Mbit/s", targets.SLOW_LINK, timings)
