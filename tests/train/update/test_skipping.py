"""`max_skipped_updates` in one process. The test of pairs has it on two ranks, with every other feature."""

import pytest
import torch

from longstride.train.data.order import epoch_order
from longstride.train.distributed.cluster import Cluster
from longstride.train.main import train, train_in_memory
from longstride.train.recipe.keys import validate
from longstride.train.support.errors import Diverged
from tests.train import own
from tests.train.helpers import OWN, assert_same_weights, logged, result, run, table, weights

pytestmark = pytest.mark.minimums

ORDER = epoch_order(0, 0, 40).tolist()
OPTIMIZERS = {
    "ours": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "a subclass that cannot skip by itself": {"name": f"{OWN}:CountingLAMB", "lr": 0.1},
    "torch's": {"name": "torch.optim:SGD", "lr": 0.1, "momentum": 0.9, "max_grad_norm": 0.5},
}


def with_bad_updates(*updates, **changes):
    """One epoch of five updates with batch norm. An example in each of these updates holds a NaN."""
    data = {"name": f"{OWN}:noisy_points", "broken": [ORDER[8 * (update - 1)] for update in updates]}
    model = {"name": f"{OWN}:net", "batch_norm": True}
    return (
        table(epochs=1, batch_size=8, micro_batch_size=4, checkpoint_every=1, data=data, model=model)
        | changes
    )


def saved(out, step):
    checkpoint = torch.load(out / "checkpoints" / f"step-{step:08d}.pt")
    return checkpoint["model"], checkpoint["optimizer"]["state"]


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_skipped_update_changes_no_weight_buffer_state_or_learning_rate(tmp_path, optimizer, precision):
    recipe = with_bad_updates(4, max_skipped_updates=1, optimizer=OPTIMIZERS[optimizer], precision=precision)
    assert run(tmp_path, recipe)["skipped_updates"] == 1
    torch.testing.assert_close(saved(tmp_path, 4), saved(tmp_path, 3), rtol=0, atol=0)
    assert not torch.equal(saved(tmp_path, 5)[0]["0.weight"], saved(tmp_path, 4)[0]["0.weight"])
    lrs = logged(tmp_path, "lr")
    assert lrs[3] != lrs[4] == lrs[5]
    assert logged(tmp_path, "batch_loss")[4] is None
    assert [logged(tmp_path, "skipped_updates")[step] for step in range(1, 6)] == [0, 0, 0, 1, 1]


def test_a_run_that_a_batch_has_ended_goes_on_with_the_key_that_its_message_names(tmp_path, capsys):
    with pytest.raises(Diverged, match=r"The loss is nan at update 3\..*raise max_skipped_updates"):
        run(tmp_path / "resumed", with_bad_updates(3))
    train(validate(with_bad_updates(3, max_skipped_updates=1), ""), tmp_path / "resumed")
    assert capsys.readouterr().out.count("1 update(s) so far were not finite, and were skipped") == 1
    run(tmp_path / "unbroken", with_bad_updates(3, max_skipped_updates=1))
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


def test_only_updates_in_a_row_count_and_they_count_across_a_resume(tmp_path):
    assert run(tmp_path / "apart", with_bad_updates(1, 3, 5, max_skipped_updates=1))["skipped_updates"] == 3
    message = "not finite in every update from 2 to 3, and max_skipped_updates is 1"
    # The host looks only after the last update, and by then good updates have followed.
    with pytest.raises(Diverged, match=message):
        run(tmp_path / "late", with_bad_updates(2, 3, max_skipped_updates=1, log_every=9, checkpoint_every=9))
    assert not (tmp_path / "late" / "checkpoints").exists()
    run(tmp_path / "resumed", with_bad_updates(2, 3, max_skipped_updates=1, max_steps=2))
    with pytest.raises(Diverged, match=message):
        run(tmp_path / "resumed", with_bad_updates(2, 3, max_skipped_updates=1))
    assert run(tmp_path / "resumed", with_bad_updates(2, 3, max_skipped_updates=2))["skipped_updates"] == 2


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_gradient_or_a_loss_that_alone_is_not_finite_skips_the_update(tmp_path, trouble, precision):
    for kind in ("overflow", "infinite"):
        trouble(kind, at=3)
        recipe = table(loss=f"{OWN}:troubled_loss", max_skipped_updates=1, precision=precision)
        run(tmp_path / kind, recipe)
        assert result(tmp_path / kind)["skipped_updates"] == 1
        assert all(each.isfinite().all() for each in weights(tmp_path / kind).values())
        assert own.calls == 12
    assert_same_weights(tmp_path / "overflow", tmp_path / "infinite")


def test_a_trial_of_advise_sees_the_last_finite_loss():
    losses = []
    recipe = validate(with_bad_updates(3, max_skipped_updates=1), "")
    train_in_memory(
        recipe, Cluster(torch.device("cpu")), after_update=lambda loss, _: losses.append(loss) or True
    )
    assert losses[0] != losses[1] == losses[2] != losses[3]
