"""Which parameters `muon_groups` gives to Muon, on the models that people train."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import longstride as ls
from tests.support import run


def routes(model, **options):
    """By name: "adamw", or the value of `flatten` under Muon."""
    groups = ls.muon_groups(model, **options)
    ls.Muon(groups := [dict(group) for group in groups])
    return {name: group.get("rule", group["flatten"]) for group in groups for name in group["param_names"]}


def under_adamw(model, **options):
    """The names of the tensors that AdamW gets although they are not vectors."""
    return {
        name
        for name, to in routes(model, **options).items()
        if to == "adamw" and model.get_parameter(name).ndim > 1
    }


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head, self.tokens = nn.Linear(8, 20, bias=False), nn.Embedding(20, 8)
        self.lm_head.weight = self.tokens.weight
        self.depthwise, self.grouped = (
            nn.Conv2d(8, 8, 3, groups=8, bias=False),
            nn.Conv2d(8, 8, 3, groups=2, bias=False),
        )
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 4, 3, bias=False))
        self.experts, self.experts_bias = nn.Parameter(torch.ones(4, 8, 6)), nn.Parameter(torch.ones(4, 6))
        self.pos_table, self.hidden = nn.Parameter(torch.ones(16, 8)), nn.Linear(8, 8)


def test_each_kind_of_tensor_goes_its_way_and_takes_a_step():
    to_adamw = [
        "lm_head.weight",
        "depthwise.weight",
        "normed.parametrizations.weight.original0",
        "experts_bias",
    ]
    model = Everything()
    assert routes(model) == dict.fromkeys([*to_adamw, "pos_table", "hidden.bias"], "adamw") | {
        "grouped.weight": True,
        "normed.parametrizations.weight.original1": True,
        "experts": False,
        "hidden.weight": None,
    }
    before = [param.clone() for param in model.parameters()]
    run(ls.Muon(ls.muon_groups(model)), 1)
    assert not any(map(torch.equal, model.parameters(), before))


LLAMA = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "resnet": (torchvision.models.resnet18, {"fc.weight"}),
    "vgg": (torchvision.models.vgg11, {"classifier.6.weight"}),
    "torchvision's vit": (
        torchvision.models.vit_b_32,
        {"class_token", "encoder.pos_embedding", "heads.head.weight"},
    ),
    "timm's deit": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224"),
        {"cls_token", "dist_token", "pos_embed", "head.weight", "head_dist.weight"},
    ),
    "llama": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)),
        {"model.embed_tokens.weight", "lm_head.weight"},
    ),
    "a classifier on llama": (
        lambda: transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**LLAMA)),
        {"model.embed_tokens.weight", "score.weight"},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_the_embeddings_and_the_output_layer_of_a_library_model_are_kept_from_muon(name):
    build, expected = MODELS[name]
    with torch.device("meta"):
        model = build()
    assert under_adamw(model) == expected
    assert under_adamw(nn.ModuleDict({"module": model})) == {f"module.{each}" for each in expected}


def test_filters_blocks_and_options_reach_the_groups():
    model = nn.Sequential(nn.Linear(4, 12), nn.Linear(12, 4), nn.Linear(4, 2))
    options = {
        "no_muon": "1.weight",
        "row_blocks": {"0.weight": 3},
        "adamw": {"weight_decay": 0.5, "eps": 0.1},
    }
    described = [
        (group["param_names"], group["row_blocks"], group["weight_decay"], group["eps"])
        for group in ls.Muon(ls.muon_groups(model, **options)).param_groups
    ]
    assert described == [
        (["0.weight"], 3, 0.1, 1e-7),
        (["2.weight"], 1, 0.1, 1e-7),
        (["1.weight"], 1, 0.5, 0.1),
        (["0.bias", "1.bias", "2.bias"], 1, 0.0, 0.1),
    ]


def test_what_cannot_be_routed_is_refused():
    with pytest.raises(ValueError, match="has no shape yet"):
        ls.muon_groups(nn.LazyLinear(3))
    with pytest.raises(ValueError, match="cannot set 'params'"):
        ls.muon_groups(nn.Linear(3, 3), adamw={"params": []})
    with pytest.raises(ValueError, match="matches only parameters that go to AdamW"):
        ls.muon_groups(Everything(), row_blocks={"lm_head.*": 2})
    with pytest.raises(ValueError, match=r"'\*\.qkv\.weight' in row_blocks matches no parameter"):
        ls.muon_groups(Everything(), row_blocks={"*.qkv.weight": 3})


def test_the_exempt_parameters_keep_their_own_group_if_adamw_has_no_weight_decay():
    groups = ls.muon_groups(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), adamw={"weight_decay": 0.0})
    assert [group["param_names"] for group in groups] == [["0.weight"], ["1.weight"], ["0.bias", "1.bias"]]
