"""With `data.mask_documents`, an update is that of the same documents, each in a sequence of its own."""

import copy

import pytest
import torch
import torch.nn.functional as F

from longstride.train.model.gpt import gpt
from longstride.train.support.errors import TrainingError
from tests.train import files
from tests.train.helpers import load, run, weights
from tests.train.whole_batch import LR, named, update_error

END = 9
# Two sequences of 12 tokens. Each ends in a document's last word, whose target is the end token.
DOCUMENTS = [[1, 2, 3, END], [END], [4, 5, 6, 7, 8, 1, 2, END], [3, 4, END], [5, 6, 7, 8, 1, 2, 3, 4, END]]


def from_transformers(model_type, **options):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, vocab_size=10, initializer_range=0.3, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt": lambda: gpt(10, layers=2, width=16, heads=2),
    "llama": lambda: from_transformers("llama", intermediate_size=16, **SIZES),
    "gpt2": lambda: from_transformers("gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **SIZES),
}


def recipe_for(folder, model):
    for name in ("train.bin", "val.bin"):
        files.llmc(folder / "tokens", [token for each in DOCUMENTS for token in each], name)
    data = {"name": "tokens", "path": str(folder / "tokens"), "vocab_size": 10, "sequence_length": 12}
    return {
        **{"steps": 1, "batch_size": 2, "micro_batch_size": 1, "device": "cpu"},
        "data": data | {"mask_documents": True, "end_token": END},
        "model": named(lambda: copy.deepcopy(model)),
        "optimizer": {"name": "sgd", "lr": LR, "backend": "portable"},
    }


def loss_apart(model):
    total = 0
    for document in (torch.tensor(each) for each in DOCUMENTS if len(each) > 1):
        outputs = model(document[None, :-1])
        total += F.cross_entropy(getattr(outputs, "logits", outputs)[0], document[1:], reduction="sum")
    return total / sum(len(each) - 1 for each in DOCUMENTS)


@pytest.mark.parametrize("name", MODELS)
def test_the_update_and_the_loss_are_those_of_the_documents_apart(tmp_path, name):
    torch.manual_seed(0)
    scores = run(tmp_path / "run", recipe_for(tmp_path, model := MODELS[name]()))
    assert update_error(weights(tmp_path / "run"), model, loss_apart(model)) < 1e-5
    model.load_state_dict(weights(tmp_path / "run"))
    assert scores["loss"] == pytest.approx(loss_apart(model).item(), abs=1e-5)


def test_a_model_that_would_attend_across_documents_is_refused(tmp_path):
    with pytest.raises(TrainingError, match="does not keep documents apart"):
        run(tmp_path / "run", recipe_for(tmp_path, from_transformers("bloom", **SIZES)))


def test_text_has_its_tokenizers_end_token_and_other_data_is_refused(tmp_path):
    for name, text in {"a": "one", "b": "four", "c": "and more"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    options = {"sequence_length": 7, "mask_documents": True, "cache": str(tmp_path / "cache")}
    inputs, targets = load("text", tmp_path, objective="causal", **options).train[0]
    assert inputs["position_ids"].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert targets.tolist() == [*b"ne\0", -100, *b"our"]
    with pytest.raises(TrainingError, match=r"data\.mask_documents has no effect"):
        load("text", tmp_path, objective="masked", **options)
    with pytest.raises(TrainingError, match=r"needs data\.end_token"):
        load("tokens", tmp_path, vocab_size=256, mask_documents=True)
