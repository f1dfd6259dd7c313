"""The speed and the peak memory of `longstride train` on language models, against loops that make all the logits.

A process's peak memory never falls, so each contender trains in a process of its own. The tokens are random.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib.util import find_spec
from io import StringIO
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from longstride import schedules
from longstride.bench import targets
from longstride.bench.session import Row, Session
from longstride.bench.timing import Timing
from longstride.bench.trainer import logged_updates
from longstride.profiling.measuring import peak_flops
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.launch import run_processes
from longstride.train.distributed.memory import PeakMemory
from longstride.train.model.build import build_model
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe.keys import Recipe, validate
from longstride.train.recipe_data import data_for
from longstride.train.update.optimizer import build_optimizer

_GPT = {"name": "gpt", "layers": 2, "width": 128, "heads": 2}
_LLAMA = {"name": "transformers.AutoModelForCausalLM", "model_type": "llama", "num_hidden_layers": 2}
_LLAMA |= {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2}
_SMALL = {"steps": 4, "batch_size": 16, "data": {"sequence_length": 512, "vocab_size": 50_304}}
# These are the defaults of transformers' Trainer.
_SMALL["optimizer"] = {"name": "adamw", "lr": 5e-5, "weight_decay": 0.0, "max_grad_norm": 1.0}
_LARGE = {"steps": 20, "batch_size": 128, "data": {"sequence_length": 1024, "vocab_size": 50_304}}
_LARGE |= load_recipe("gpt-124m", []).model_dump(
    include={"model", "optimizer", "micro_batch_size", "compile"}, exclude_unset=True
)

# Each job has its recipe's keys, and its comparison. The second half of a run is timed.
JOBS: dict[str, dict[str, tuple[dict[str, Any], targets.Comparison]]] = {
    "cpu": {
        "gpt of width 128": (_SMALL | {"model": _GPT}, targets.AGAINST_ALL_LOGITS),
        "Llama of width 128": (_SMALL | {"model": _LLAMA}, targets.AGAINST_TRAINER),
    },
    "cuda": {"gpt-124m": (_LARGE, targets.AGAINST_ALL_LOGITS)},
}


@contextmanager
def random_tokens(sequences: int, sequence_length: int, vocab_size: int) -> Iterator[dict[str, Any]]:
    """Write token files, and yield a recipe's table of data for them."""
    with tempfile.TemporaryDirectory() as folder:
        for split, count in (("train", sequences), ("val", 1)):
            tokens = np.random.default_rng(0).integers(vocab_size, size=count * sequence_length + 1)
            tokens.astype("<u2").tofile(Path(folder, f"{split}.bin"))
        yield {"name": "tokens", "path": folder, "sequence_length": sequence_length, "vocab_size": vocab_size}


def measure(session: Session) -> Iterator[Row]:
    device = session.device.type
    for name, (keys, comparison) in JOBS[device].items():
        (peer,) = comparison.peers
        if peer == targets.TRANSFORMERS_TRAINER and not all(map(find_spec, ("transformers", "accelerate"))):
            session.notes.add(f"Left out {peer}: it needs transformers and accelerate.")
            continue
        with random_tokens(keys["steps"] * keys["batch_size"], **keys["data"]) as data:
            quiet = {"log_every": 1, "eval_every": "none", "checkpoint_every": "none"}
            recipe = validate(keys | quiet | {"data": data, "device": device}, name)
            timings = {
                each: run_processes(partial(_time, _CONTENDERS[each], recipe), [{}], "Benchmark process")
                for each in (comparison.ours, peer)
            }
        limit = (
            targets.MOST_GIB_ON_CPU if device == "cpu" else targets.SHARE_OF_GIB_ON_GPU * timings[peer]["gib"]
        )
        for row in session.rows(f"training {name}", [comparison], timings):
            yield row | {"most_gib": limit}


def _time(contender: Callable[[Recipe, Path], list[float]], recipe: Recipe) -> Timing:
    """A contender trains in the given folder, and returns the seconds of each update."""
    memory = PeakMemory(Cluster(torch.device(recipe.device)))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        seconds = contender(recipe, Path(folder))
        result = Path(folder, "result.json")  # The command resets torch's peak, and keeps the peak itself.
        gib = json.loads(result.read_text())["peak_memory_gib"] if result.exists() else memory.gather_gib()
    each = median(seconds[len(seconds) // 2 :])
    tokens_per_s = recipe.batch_sizes[0] * recipe.data.options["sequence_length"] / each
    timing = {"ms": 1e3 * each, "tokens_per_s": tokens_per_s, "gib": gib}
    if recipe.device == "cuda" and (peak := peak_flops(torch.cuda.get_device_name())):
        timing["mfu"] = tokens_per_s * flops_per_token(recipe) / peak
    return timing


def flops_per_token(recipe: Recipe) -> int:
    """The FLOPs of the products of `gpt`, counted as `longstride profile` counts them."""
    layers, width = (recipe.model.options[key] for key in ("layers", "width"))
    length, vocab_size = (recipe.data.options[key] for key in ("sequence_length", "vocab_size"))
    return 6 * (12 * layers * width**2 + vocab_size * width) + 12 * layers * width * length


def _command(recipe: Recipe, folder: Path) -> list[float]:
    return [recipe.batch_sizes[0] / row["examples_per_second"] for row in logged_updates(recipe, folder)]


def _model_and_examples(recipe: Recipe) -> tuple[Any, Any]:
    data = data_for(recipe)
    return build_model(recipe.model, data, data.train[0][0][None]).to(recipe.device), data.train


def _bare_loop(recipe: Recipe, _: Path) -> list[float]:
    """The recipe's model and optimizer, with the tokens already on the device."""
    device, (model, examples) = torch.device(recipe.device), _model_and_examples(recipe)
    optimizer = build_optimizer(recipe.optimizer, model, schedules.constant(1e-4))
    inputs, labels = (each.to(device) for each in torch.utils.data.default_collate(list(examples)))
    batch_size = recipe.batch_sizes[0]
    size = recipe.micro_batch_size or batch_size

    def mean_loss(tokens: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return functional.cross_entropy(model(tokens).flatten(0, 1), following.flatten())

    loss_of, ends = torch.compile(mean_loss) if recipe.compile else mean_loss, [perf_counter()]
    for first in range(0, len(inputs), batch_size):
        for start in range(first, first + batch_size, size):
            loss = loss_of(inputs[start : start + size], labels[start : start + size])
            (loss * size / batch_size).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize(device)
        ends.append(perf_counter())
    return [end - start for start, end in pairwise(ends)]


def _transformers_trainer(recipe: Recipe, folder: Path) -> list[float]:
    import transformers

    model, examples = _model_and_examples(recipe)
    ends = [perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(perf_counter())

    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=recipe.batch_sizes[0],
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens, _ in examples]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return [end - start for start, end in pairwise(ends)]


_CONTENDERS = {
    targets.COMMAND: _command,
    targets.ALL_LOGITS: _bare_loop,
    targets.TRANSFORMERS_TRAINER: _transformers_trainer,
}
