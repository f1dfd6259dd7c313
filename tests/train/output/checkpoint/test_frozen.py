"""Frozen weights are written once, and a peft model is exported as an adapter."""

import pytest
import torch
from torch import nn

from longstride.train import main
from longstride.train.recipe.keys import validate
from longstride.train.support.errors import TrainingError
from tests.train import files, helpers
from tests.train.helpers import assert_same_weights, run, table, weights
from tests.train.ranks import copy_as_if_stopped

HERE = "tests.train.output.checkpoint.test_frozen"
pytestmark = pytest.mark.filterwarnings("ignore:.*(config file|fan_in_fan_out)")


def base():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 768, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))


def lora(way="wrapped"):
    import peft

    config, model = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"), base()
    if way == "added":
        model.add_adapter(config)
        return model
    model = peft.get_peft_model(model, config)
    model.get_base_model().model.norm.requires_grad_(way == "with a norm")
    return model


def on_tokens(folder, way="wrapped", **changes):
    files.llmc(folder / "tokens", torch.arange(200) * 7 % 64, "train.bin")
    data = {"name": "tokens", "path": str(folder / "tokens"), "vocab_size": 64, "sequence_length": 4}
    return table(data=data, model={"name": f"{HERE}:lora", "way": way}, weight_average=0.5) | changes


def sizes(folder, pattern):
    return [path.stat().st_size for path in folder.glob(f"checkpoints/{pattern}")]


def test_checkpoints_hold_only_what_is_trained_and_resume_exactly(tmp_path):
    recipe, whole, resumed = on_tokens(tmp_path), tmp_path / "whole", tmp_path / "resumed"
    scores = run(whole, recipe)
    assert max(sizes(whole, "[bs]*.pt")) < 50_000
    assert sizes(whole, "frozen-*") == [pytest.approx(4 * base().num_parameters(), rel=0.01)]
    run(resumed, recipe | {"max_steps": 5})
    (frozen,) = resumed.glob("checkpoints/frozen-*")
    written = frozen.stat().st_mtime_ns
    run(resumed, recipe)
    assert_same_weights(whole, resumed)
    assert frozen.stat().st_mtime_ns == written

    last = resumed / "checkpoints" / "step-00000012.pt"
    assert main.score(validate(recipe | {"seed": 1}, "test"), last)["loss"] == scores["loss"]
    frozen.unlink()
    with pytest.raises(TrainingError, match=rf"{frozen.name}.*step-00000012\.pt needs that file"):
        run(resumed, recipe)


class WithTeacher(nn.Module):
    """Its teacher has no gradient, and still changes in every update."""

    def __init__(self, input_shape):
        super().__init__()
        self.student, self.teacher = (
            nn.Linear(input_shape[0], 3),
            nn.Linear(input_shape[0], 3).requires_grad_(False),
        )
        self.unused = nn.Parameter(torch.randn(300_000), requires_grad=False)

    def forward(self, inputs):
        if self.training:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return self.student(inputs) + self.teacher(inputs)


def test_a_frozen_weight_that_changes_is_saved_each_time_and_outdated_files_go(tmp_path):
    recipe = table(model=f"{HERE}:WithTeacher", keep_checkpoints=1, best_metric="loss")
    run(tmp_path / "whole", recipe)
    for steps in (6, 9, 12):
        run(tmp_path / "resumed", recipe | {"max_steps": steps})
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    assert len(sizes(tmp_path / "whole", "frozen-*")) == 1
    assert len(sizes(tmp_path / "resumed", "frozen-*")) <= 2


@pytest.mark.parametrize("way", ["wrapped", "added"])
def test_peft_opens_the_exported_adapter(tmp_path, way):
    import peft

    run(tmp_path / "run", on_tokens(tmp_path, way))
    trained, tokens = lora(way), torch.arange(8)[None]
    trained.load_state_dict(weights(tmp_path / "run"))
    opened = peft.PeftModel.from_pretrained(base(), tmp_path / "run" / "peft-adapter")
    assert torch.equal(opened(tokens).logits, trained(tokens).logits)
    assert not torch.equal(opened(tokens).logits, base()(tokens).logits)
    assert (tmp_path / "run" / "peft-adapter" / "adapter_model.safetensors").stat().st_size < 10_000


def test_an_adapter_that_would_lack_trained_weights_is_not_exported(tmp_path):
    with pytest.warns(UserWarning, match=r"norm\.weight was trained.*modules_to_save"):
        run(tmp_path / "run", on_tokens(tmp_path, "with a norm"))
    assert not list((tmp_path / "run").glob("peft-adapter*"))


@pytest.mark.slow
def test_frozen_shards_are_written_once_and_load_on_any_number_of_ranks(tmp_path):
    import peft

    jobs = []
    for name, strategy, sharded in (
        ("ddp", "ddp", False),
        ("shards", "fsdp", True),
        ("gathered", "zero2", False),
    ):
        recipe = on_tokens(tmp_path, strategy=strategy, sharded_checkpoints=sharded)
        jobs += [(name, recipe), (f"{name}-resumed", recipe | {"resumes": [name, 8]})]
    helpers.run_on_ranks(2, tmp_path, jobs)
    for name, recipe in jobs[::2]:
        assert_same_weights(tmp_path / name, tmp_path / f"{name}-resumed")
        stored = [
            path.stat().st_size
            for path in tmp_path.glob(f"{name}-resumed/checkpoints/**/*")
            if path.is_file()
        ]
        assert 1 < sum(stored) / (4 * base().num_parameters()) < 1.6
        opened = peft.PeftModel.from_pretrained(base(), tmp_path / name / "peft-adapter")
        torch.testing.assert_close(dict(opened.state_dict()), weights(tmp_path / name))
        run(copy_as_if_stopped(tmp_path / name, tmp_path / f"{name}-alone", 8), recipe | {"strategy": "ddp"})
        assert_same_weights(tmp_path / name, tmp_path / f"{name}-alone", 1e-4)
