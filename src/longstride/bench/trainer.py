"""The throughput of `longstride train`, against the loop that an expert would write for the same job.

The images are random, and have the shapes of the real ones.
"""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import harmonic_mean, median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longstride import _cuda_graphs, schedules
from longstride.bench import targets
from longstride.bench.session import Row, Session
from longstride.bench.timing import Runner
from longstride.train.data import Data
from longstride.train.data.batches import Splitter
from longstride.train.data.fetching import Fetcher
from longstride.train.data.vision.byte_images import ByteImages
from longstride.train.data.vision.normalization import Normalization
from longstride.train.main import train
from longstride.train.model.build import build_model
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe_data import data_for
from longstride.train.support.trees import map_tensors
from longstride.train.update.optimizer import build_optimizer

_FASHION = ["data.count=60000", "data.shape=[1,28,28]"]
_CIFAR = ["data.count=50000", "data.shape=[3,32,32]", "data.augment=true"]
_IMAGENET = ["data.count=1024", "data.shape=[3,224,224]", "data.classes=1000"]
# The published learning rates are for a far larger batch.
_SMALL_BATCH = ["batch_size=32", "schedule=constant", "optimizer.lr=0.1"]
# Each job is a bundled recipe with its `--set` flags. The second half of a run is timed. By then a GPU has captured
# every kind of batch.
JOBS = {
    "cpu": {"fashion-sgd": ("fashion-sgd", ["max_steps=400", *_FASHION])},
    "cuda": {
        "fashion-lamb": ("fashion-lamb", ["max_steps=180", *_FASHION]),
        "cifar10": ("cifar10", ["max_steps=400", *_CIFAR]),
        "resnet50 at batch 32": ("resnet50-lars-8k", ["max_steps=100", *_SMALL_BATCH, *_IMAGENET]),
    },
}


def random_images(count: int, shape: Sequence[int], classes: int = 10, augment: bool = False) -> Data:
    pixels, labels = torch.randint(256, (count, *shape), dtype=torch.uint8), torch.randint(classes, (count,))
    scale = Normalization((0.5,), (0.3,))
    plain, test = (ByteImages.normalized_by(pixels[:end], labels[:end], scale) for end in (count, 32))
    return Data(replace(plain, augment=augment), test, plain, classes)


def measure(session: Session) -> Iterator[Row]:
    device = session.device
    for name, (source, overrides) in JOBS[device.type].items():
        recipe = _recipe(source, [*overrides, f"device={device.type}"])
        loop_throughput = partial(_loop_throughput, recipe, device)
        with _cuda_graphs.own_stream(device):
            contenders = {targets.COMMAND: partial(_command_throughput, recipe)}
            contenders[targets.EAGER_LOOP] = partial(loop_throughput, _bare_update(recipe, device))
            if _cuda_graphs.has_graphs(device):
                update = _bare_update(recipe, device)
                loop_throughput(update)  # A capture needs a warm-up.
                contenders[targets.GRAPH_LOOP] = partial(
                    loop_throughput, _cuda_graphs.Pool(device).capture(update)
                )
            samples = [{key: run() for key, run in contenders.items()} for _ in range(session.rounds)]
        timings = {}
        for key in contenders:
            throughput = median(each[key] for each in samples)
            timings[key] = {"ms": 1e3 * recipe.batch_sizes[0] / throughput, "examples_per_s": throughput}
        yield from session.rows(f"training {name}", targets.TRAINER, timings)
    if device.type == "cpu":
        yield from _augmenting(session)


def _recipe(source: str, overrides: Sequence[str]) -> Recipe:
    unset = [f"{key}=none" for key in ("eval_every", "checkpoint_every", "mlperf_log", "target_accuracy")]
    return load_recipe(source, [f"data={__name__}:random_images", *unset, *overrides])


def logged_updates(recipe: Recipe, folder: Path) -> list[dict[str, Any]]:
    """Train, and return the log's rows of updates. Their throughput includes the time for loading and logging."""
    train(recipe, folder, show_progress=False)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "lr" in row]


def _command_throughput(recipe: Recipe) -> float:
    """Examples per second, as the run logs them. A run always logs its last update."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        rows = logged_updates(recipe, Path(folder))
    return harmonic_mean([row["examples_per_second"] for row in rows if row["step"] > rows[-1]["step"] / 2])


def _loop_throughput(recipe: Recipe, device: torch.device, update: Callable[[], None]) -> float:
    def run(updates: int) -> float:
        for _ in range(updates):
            update()
        torch.get_device_module(device).synchronize(device)
        return perf_counter()

    updates = int(recipe.max_steps or 0) // 2
    start = run(3)
    return updates * recipe.batch_sizes[0] / (run(updates) - start)


def _bare_update(recipe: Recipe, device: torch.device) -> Callable[[], None]:
    """An update with the recipe's model and optimizer. The data and its augmentation are on the device."""
    data = data_for(recipe)
    assert isinstance(data.train, ByteImages)
    examples = map_tensors(lambda tensor: tensor.to(device), data.train)
    ready = None if examples.augment else (examples.images / 255 - examples.mean) / examples.std
    model: Any = build_model(recipe.model, data, data.train.images[:2])
    model.to(device, memory_format=torch.channels_last)
    optimizer = build_optimizer(recipe.optimizer, model, schedules.constant(1e-3))
    size = min(recipe.batch_sizes[0], recipe.micro_batch_size or recipe.batch_sizes[0])
    passes = recipe.batch_sizes[0] // size
    choices = torch.from_numpy(examples.draw(np.random.RandomState(0), len(examples))).to(device)
    torch.backends.cudnn.benchmark = True

    def fetch() -> tuple[Tensor, Tensor]:
        indices = torch.randint(len(examples), (size,), device=device)
        if ready is not None:
            return ready[indices], examples.labels[indices]
        return examples.batch(indices, choices[:, indices])

    def update() -> None:
        optimizer.zero_grad()
        for _ in range(passes):
            images, labels = fetch()
            with torch.autocast("cuda", torch.bfloat16) if device.type == "cuda" else nullcontext():
                outputs = model(images.to(memory_format=torch.channels_last))
                loss = functional.cross_entropy(outputs, labels) / passes
            loss.backward()
        optimizer.step()

    return update


class _OneAtATime:
    """The same augmentation, in the usual form of a data set."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __len__(self) -> int:
        return len(self._plain)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self._plain[index]
        top, left = torch.randint(9, (2,)).tolist()
        image = functional.pad(image, [4] * 4, mode="reflect")[:, top : top + 32, left : left + 32]
        image = image.flip(-1) if torch.rand(()) < 0.5 else image
        top, left = torch.randint(25, (2,)).tolist()
        image[:, top : top + 8, left : left + 8] = 0
        return image, label


def _augmenting(session: Session) -> Iterator[Row]:
    data, size = random_images(50_000, [3, 32, 32], augment=True), 512
    batches = np.random.RandomState(0).permutation(len(data.train))[: 90 * size].reshape(-1, size)
    specs = itertools.cycle(spec for batch in batches for spec in Splitter(0, 1, size).split(batch, 0))
    ours, peer = targets.names_in(targets.AUGMENTING)
    at_once, one_at_a_time = Fetcher(data.train, 0), Fetcher(_OneAtATime(data.unaugmented), 0)
    runners = {ours: Runner(lambda: at_once.fetch(next(specs)))}
    runners[peer] = Runner(lambda: one_at_a_time.fetch(next(specs)))
    timings = session.time(runners, times=4)
    for timing in timings.values():
        timing["examples_per_s"] = 1e3 * size / timing["ms"]
    return session.rows("augmenting CIFAR-10", targets.AUGMENTING, timings)
