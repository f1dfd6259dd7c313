"""Ranks whose passes differ, and losses on the whole batch, give the update of one process."""

import pytest
import torch
from torch import nn

from longstride.train.distributed.batch_norm import synchronize_batch_norm
from tests.train import helpers, varying

NET, FSDP = f"{varying.__name__}:Net", {"strategy": "fsdp", "small_blocks": True}
# Weight decay and momentum show a gradient of zeros where there should be none. The last batch has one example.
BASE = helpers.table(
    epochs=1.25,
    data={"name": f"{helpers.OWN}:points", "train": 37},
    micro_batch_size=2,
    optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
)
CONTRASTIVE = {"loss": f"{varying.__name__}:Contrastive", "model": {"name": NET, "width": 8}}
RECIPES = {
    "experts": BASE | {"model": {"name": NET, "unused": "at times", "width": 8}},
    "unused": BASE | {"model": {"name": NET, "unused": "always", "width": 8}},
    "skips-torch": BASE | {"model": {"name": NET, "skips": "torch", "width": 8}},
    "skips-python": BASE | {"model": {"name": NET, "skips": "python", "width": 8}},
    "contrastive": BASE | CONTRASTIVE,
    "contrastive-one-pass": BASE | CONTRASTIVE | {"micro_batch_size": 4},
    "contrastive-synced": BASE
    | CONTRASTIVE
    | {"model": {"name": f"{helpers.OWN}:net", "batch_norm": True}, "sync_batch_norm": True}
    | {"data": BASE["data"] | {"train": 38}, "micro_batch_size": None},
    "contrastive-compiled": BASE
    | CONTRASTIVE
    | {"model": f"{helpers.OWN}:net", "compile": True, "max_steps": 2},
    "only-after-the-join": BASE
    | {"model": f"{varying.__name__}:Bilinear", "loss": f"{varying.__name__}:matches_itself"},
    "class-weights": BASE | {"loss": f"{helpers.OWN}:WeightedLoss"},
    "clip": BASE | {"data": f"{varying.__name__}:captions", "model": f"{varying.__name__}:clip"},
}
LARGE = FSDP | {"large": True}
WAYS = {"ddp": {}, "zero2": FSDP | {"strategy": "zero2"}, "fsdp": FSDP, "large": LARGE}
SKIPPING = ("skips-torch", "skips-python")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("varying")
    jobs = [
        (f"{name}-{way}", recipe | keys | {"find_unused_parameters": way == "large" and name in SKIPPING})
        for name, recipe in RECIPES.items()
        for way, keys in WAYS.items()
    ]
    declared = RECIPES["skips-torch"]["model"] | {"declares": True}
    jobs.append(("declared", RECIPES["skips-torch"] | LARGE | {"model": declared}))
    helpers.run_on_ranks(
        3, root, jobs, preload=["transformers.models.clip.modeling_clip"], **helpers.CHECKED_COLLECTIVES
    )
    return root


@pytest.mark.slow
@pytest.mark.xdist_group("varying")
@pytest.mark.parametrize("name", RECIPES)
def test_three_ranks_equal_one_process(root, name):
    alone = helpers.run(root / name, RECIPES[name] | {"compile": False})
    for other in [f"{name}-{way}" for way in WAYS] + ["declared"] * (name == "skips-torch"):
        assert helpers.seen_by_rank(root, other, 0)["error"] is None
        helpers.assert_same_weights(root / name, root / other, tolerance=2e-5)
        assert helpers.result(root / other)["loss"] == pytest.approx(alone["loss"], rel=1e-4)
        assert helpers.logged(root / other, "batch_loss") == pytest.approx(
            helpers.logged(root / name, "batch_loss"), abs=1e-4
        )


@pytest.mark.slow
def test_a_large_model_that_skips_blocks_unannounced_is_stopped_before_it_gathers_them(tmp_path):
    recipe = RECIPES["skips-python"] | {"strategy": "fsdp"}
    helpers.write_recipe(tmp_path / "recipe.toml", recipe)
    (tmp_path / "large.py").write_text(
        "from longstride.__main__ import main\n"
        "from longstride.train.distributed.strategies import fsdp, large_models\n"
        "large_models._LARGE_MODEL = fsdp._SMALLEST_BLOCK = 1\n"
        "main()\n"
    )
    ranks = helpers.start_ranks(2, "large.py", "train", "recipe.toml", cwd=tmp_path)
    outputs = [helpers.finish(rank, status=1) for rank in ranks]
    assert any("Set find_unused_parameters = true" in output for output in outputs)


def test_a_rank_with_no_examples_sends_batch_norms_sums_in_float32(monkeypatch):
    """On GPUs, torch's layer sends zeros of its input's dtype from such a rank, and float32 from the others."""
    seen = []
    monkeypatch.setattr(
        nn.SyncBatchNorm, "forward", lambda layer, inputs: seen.append(inputs.dtype) or inputs
    )
    model = synchronize_batch_norm(nn.Sequential(nn.BatchNorm1d(4)), torch.device("cuda"))
    for examples in (0, 2):
        assert model(torch.zeros(examples, 4, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert seen == [torch.float32, torch.bfloat16]
