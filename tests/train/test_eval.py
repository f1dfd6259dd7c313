"""`longstride eval` gives a run's own scores from each kind of weights, and trains nothing."""

import json

import pytest
import torch

from longstride.train.assembly import load_initial_weights
from longstride.train.support.errors import TrainingError
from tests.train import files, helpers
from tests.train.helpers import OWN, run, table, write_recipe
from tests.train.language_models import LLAMA
from tests.train.whole_batch import named


def test_a_runs_folder_and_its_checkpoint_give_its_scores_and_nothing_is_written(longstride, tmp_path):
    scores = run(out := tmp_path / "run", helpers.random_table(loss="cross-entropy", eval_train=True))
    before = helpers.contents(tmp_path)
    for weights in (out, out / "checkpoints" / "step-00000012.pt"):
        printed = longstride("eval", out / "resolved.toml", "--weights", weights, "--json", "scores.json")
        assert f"test loss {scores['loss']:.4f}" in printed
        found = json.loads((tmp_path / "scores.json").read_text())
        assert found.keys() >= {"loss", "accuracy", "train_loss", "examples", "split"}
        assert found.items() <= scores.items()
    (tmp_path / "scores.json").unlink()
    assert helpers.contents(tmp_path) == before
    assert "There is no file" in longstride("eval", out / "resolved.toml", "--weights", "absent.pt", status=1)


def test_weights_that_leave_the_head_untrained_are_not_scored(longstride, tmp_path):
    torch.save(torch.nn.Sequential(torch.nn.Linear(64, 4), torch.nn.Linear(4, 3)).state_dict(), "other.pt")
    model = named(lambda: torch.nn.Sequential(torch.nn.Linear(64, 4), torch.nn.Linear(4, 10)))
    examples = [(torch.ones(64), 1)] * 3
    recipe = write_recipe(tmp_path / "r.toml", table(data=named(lambda: (examples, examples)), model=model))
    assert "has another head than the model" in longstride("eval", recipe, "--weights", "other.pt", status=1)

    images = table(data={"name": "image-folder", "path": str(files.image_folder(tmp_path / "images"))})
    images |= {"data": images["data"] | {"image_size": 8}, "model": "mlp", "epochs": 1}
    run(tmp_path / "run", images)
    for split in ("train", "val"):
        (tmp_path / "images" / split / "n02").rename(tmp_path / "images" / split / "zebra")
    assert "not trained on the classes 'zebra'" in longstride(
        "eval", "run/resolved.toml", "--weights", "run", status=1
    )


@pytest.mark.minimums
def test_sharded_safetensors_load_from_their_folder_or_their_index(longstride, tmp_path):
    import transformers

    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, initializer_range=0.5, **LLAMA)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained("model", max_shard_size=300)
    shards, tokens = sorted(tmp_path.glob("model/*.safetensors")), torch.arange(17)[None]
    assert len(shards) > 2
    files.llmc(tmp_path / "tokens", tokens[0], "val.bin")  # There need be nothing to train on.
    recipe = table(
        data={"name": "tokens", "path": "tokens", "vocab_size": 32, "sequence_length": 16},
        model={"name": "transformers.LlamaForCausalLM", "tie_word_embeddings": True, **LLAMA},
    )
    printed = longstride("eval", write_recipe(tmp_path / "r.toml", recipe), "--weights", "model")
    assert f"test loss {model(tokens, labels=tokens).loss:.4f}" in printed

    index = tmp_path / "model" / "model.safetensors.index.json"
    loaded = transformers.LlamaForCausalLM(config)
    assert load_initial_weights(loaded, index) == ""
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    shards[1].unlink()
    with pytest.raises(TrainingError, match=f"Cannot load .*{shards[1].name}"):
        load_initial_weights(loaded, index)
    index.write_text(index.read_text()[:-20])
    with pytest.raises(TrainingError, match="it must be JSON"):
        load_initial_weights(loaded, index)


@pytest.mark.slow
def test_two_ranks_give_the_scores_of_one_process(tmp_path):
    scores = run(tmp_path, table(model={"name": f"{OWN}:net"}))
    arguments = "eval", tmp_path / "resolved.toml", "--weights", tmp_path, "--json", tmp_path / "scores.json"
    helpers.command(*arguments, "--nproc", 2, "--set", "strategy=fsdp")
    assert json.loads((tmp_path / "scores.json").read_text())["loss"] == pytest.approx(scores["loss"])
