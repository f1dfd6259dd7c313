"""Every pair of the trainer's features: a resumed run equals the unbroken run, and two ranks equal one.

A new recipe key that changes what is computed, or how it is stored, joins `FEATURES`.
"""

import random
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch

from longstride.train.data.order import epoch_order
from tests.train import files, helpers, varying

pytestmark = pytest.mark.slow

OWN, OUTSIDE = "tests.own_optimizers:Adan", "torch.optim:NAdam"
OPTIMIZERS = {
    "sgd": {"lr": 0.05, "momentum": 0.9},
    "adam": {"lr": 0.003},
    "adamw": {"lr": 0.003, "max_grad_norm": 0.5},
    "rmsprop": {"lr": 0.001},
    "lars": {"lr": 2.0, "momentum": 0.9},
    "larc": {"lr": 0.05, "momentum": 0.9},
    "lamb": {"lr": 0.02},
    "muon": {"lr": 0.02, "ns_dtype": "float32", "adamw": {"lr_scale": 0.15}},
    "muon with nadam": {
        "name": "muon",
        "lr": 0.02,
        "ns_dtype": "float32",
        "cuda_graph": False,
        "adamw": {"rule": "nadam", "lr_scale": 0.15},
    },
    "lion": {"lr": 0.002},
    "ademamix": {"lr": 0.003},
    "nadam": {"lr": 0.003},
    "novograd": {"lr": 0.01},
    OWN: {"lr": 0.003, "max_grad_norm": 0.5},
    OUTSIDE: {"lr": 0.003, "max_grad_norm": 0.5},
}
LIKE_ADAM = ("adam", "adamw", "ademamix", "nadam", OWN, OUTSIDE)
FEATURES = {
    "optimizer": list(OPTIMIZERS),
    "state": ["float32", "bfloat16", "int8"],
    "weights": ["float32", "bfloat16"],
    "precision": ["float32", "bfloat16", "float16"],
    "strategy": ["ddp", "zero2", "fsdp"],
    "shard_size": [None, 1],
    "reduce_dtype": ["float32", "bfloat16"],
    "bad batch": [False, True],
    "checkpoint": ["one file", "sharded"],
    "average": [False, True],
    "growing": [False, True],
    "coupled": [False, True],
    "unused": ["never", "always", "at times"],
    "average_over": ["auto", "examples"],
    "reference_model": [False, True],
    "refilled": [False, True],
    # The model for tokens also has frozen weights, which go into a file of their own.
    "data": ["points", "sources", "sources with mask_documents", "unequal lengths"],
}
STEPS, BREAK, LAUNCHES = 5, 3, 4
BAD = int(epoch_order(0, 0, 49)[17])  # An example of the second update.
HELD_OUT = 5
# Holding examples out moves another example to that place.
BAD_IF_REFILLED = int(np.sort(np.random.RandomState(0).permutation(49)[HELD_OUT:])[BAD % (49 - HELD_OUT)])


def exists(case):
    """Only FSDP2 has shards, and only our own optimizers have a `state_dtype` and a rule for width."""
    needs_shards = case["checkpoint"] == "sharded" or case["shard_size"] is not None
    # Only the points have an example that is not finite, and outputs that a contrastive loss can compare.
    if case["data"] != "points" and (case["bad batch"] or case["coupled"]):
        return False
    return not (needs_shards and case["strategy"] == "ddp") and (
        case["optimizer"] != OUTSIDE or (case["state"] == "float32" and not case["reference_model"])
    )


def pairs_in(case):
    return set(combinations(case.items(), 2))


@cache
def covering_cases():
    """Take the case with the most new pairs among a few random ones, until no pair is left."""
    draw, chosen = random.Random(0), []
    cases = [{name: draw.choice(values) for name, values in FEATURES.items()} for _ in range(20_000)]
    cases = list(filter(exists, cases))
    left = set().union(*map(pairs_in, cases))
    while left:
        (first, a), (second, b) = min(left, key=repr)
        having = [case for case in cases if case[first] == a and case[second] == b]
        some = draw.sample(having, min(100, len(having)))
        chosen.append(max(some, key=lambda case: len(pairs_in(case) & left)))
        left -= pairs_in(chosen[-1])
    return chosen


def data_of(case, folder):
    if case["data"] == "points":
        broken = {"broken": [BAD_IF_REFILLED if case["refilled"] else BAD]} if case["bad batch"] else {}
        return {"name": f"{helpers.OWN}:noisy_points", "train": 49} | broken
    if case["data"] == "unequal lengths":
        return {"name": f"{varying.__name__}:unequal_tokens"}
    sources = {}
    for name, sequences in (("large", 40), ("small", 9)):
        for file, count in (("train.bin", sequences), ("val.bin", 3)):
            files.llmc(folder / name, np.random.RandomState(count).randint(3, size=4 * count + 1), file)
        sources[name] = {"path": str(folder / name)}
    masks = {"mask_documents": True, "end_token": 0} if "mask" in case["data"] else {}
    return {"name": "tokens", "sources": sources, "vocab_size": 3, "sequence_length": 4} | masks


def recipe_of(case, folder):
    state = {} if case["optimizer"] == OUTSIDE else {"state_dtype": case["state"]}
    if case["optimizer"].startswith("muon") and case["reduce_dtype"] == "bfloat16":
        # So few examples give a gradient of low rank, and each step triples its rounding.
        state["ns_steps"] = 2
    elif case["optimizer"] in LIKE_ADAM and case["reduce_dtype"] == "bfloat16":
        # Where two ranks' rounded gradients nearly cancel, a tiny eps gives a whole step along the rounding.
        state["eps"] = 1e-4
    # Gradients in 16 bits round with each sum, which Muon magnifies. Two parts have only one way to be added.
    is_wide = case["weights"] == "float32"
    return {
        "steps": STEPS,
        # The short last batch of an epoch leaves a rank with no examples.
        "batch_size": [[0, 8 if is_wide else 12], [2, 16]] if case["growing"] else 16,
        "micro_batch_size": 4 if is_wide else 8,
        "device": "cpu",
        "log_every": 1,
        "eval_every": "none",
        "checkpoint_every": BREAK,
        "data": data_of(case, folder)
        | ({"validation": HELD_OUT, "refill_held_out": True} if case["refilled"] else {}),
        "max_skipped_updates": 2 * case["bad batch"],
        "model": {
            "name": f"{varying.__name__}:{'Net' if case['data'] == 'points' else 'OnTokens'}",
            "unused": case["unused"],
            "dtype": case["weights"],
        },
        "reference_model": {"width": 48} if case["reference_model"] else {},
        "loss": f"{varying.__name__}:Contrastive" if case["coupled"] else "cross-entropy",
        "optimizer": {"name": case["optimizer"], "weight_decay": 0.01}
        | OPTIMIZERS[case["optimizer"]]
        | state,
        "precision": case["precision"],
        "strategy": case["strategy"],
        "shard_size": case["shard_size"],
        "reduce_dtype": case["reduce_dtype"],
        "sharded_checkpoints": case["checkpoint"] == "sharded",
        "weight_average": 0.5 if case["average"] else None,
        "average_over": case["average_over"],
    }


def trained(folder):
    of_loss = torch.load(folder / "loss.pt") if (folder / "loss.pt").exists() else {}
    return torch.cat(
        [each.float().flatten() for each in [*helpers.weights(folder).values(), *of_loss.values()]]
    )


def fault_of(case, root, name):
    """Compare the unbroken run on two ranks with the resumed run, and with a run in one process."""
    two, resumed, one = (root / f"{name}-{kind}" for kind in ("two", "resumed", "one"))
    for folder in (two, resumed):
        if error := helpers.seen_by_rank(root, folder.name, 0)["error"]:
            return error
    if not torch.equal(trained(two), trained(resumed)):
        return "the resumed run has other weights"
    if helpers.result(two)["loss"] != helpers.result(resumed)["loss"]:
        return "the resumed run has another loss"

    helpers.run(one, recipe_of(case, root) | {"max_steps": 1})
    start = trained(one)
    helpers.run(one, recipe_of(case, root))
    skipped = [helpers.result(folder)["skipped_updates"] for folder in (one, two)]
    if skipped[0] != skipped[1] or skipped[0] < case["bad batch"]:
        return f"one process and two ranks have skipped {skipped} updates"
    error = ((trained(one) - trained(two)).norm() / (trained(one) - start).norm()).item()
    is_float32 = {case[key] for key in ("state", "weights", "precision", "reduce_dtype")} == {"float32"}
    # An outside optimizer computes in its weights' 16 bits, where torch rounds the tail of a shard differently.
    limit = 1e-4 if is_float32 else 0.03
    if case["optimizer"] == "lion" and case["reduce_dtype"] == "bfloat16":
        # Where two ranks' rounded gradients nearly cancel, a sign flips, and Lion has no eps to soften that.
        limit = 0.1
    return None if error < limit else f"two ranks are {error:.2g} from one process"


@pytest.mark.parametrize("launch", range(LAUNCHES))
def test_a_resumed_run_equals_the_unbroken_run_and_two_ranks_equal_one(tmp_path, launch):
    cases, jobs = covering_cases()[launch::LAUNCHES], []
    assert cases
    for number, case in enumerate(cases):
        recipe = recipe_of(case, tmp_path) | {"small_blocks": True}
        jobs += [
            (f"{number}-two", recipe),
            (f"{number}-resumed", recipe | {"resumes": [f"{number}-two", BREAK]}),
        ]
    helpers.run_on_ranks(2, tmp_path, jobs, **helpers.CHECKED_COLLECTIVES)
    faults = [(case, fault_of(case, tmp_path, number)) for number, case in enumerate(cases)]
    assert [(case, fault) for case, fault in faults if fault] == []
