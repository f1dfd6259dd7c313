"""Rates that fall towards a model's input, and schedules that take over in the middle of a run."""

import pytest
import torch
from torch import nn

import longstride as ls


def depths_below_head(model):
    groups = ls.param_groups(model, layer_decay=0.5)
    return {
        name: round(1 / group["lr_scale"]).bit_length() - 1
        for group in groups
        for name in group["param_names"]
    }


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "resnet18", "convnext_atto"])
def test_a_model_of_timm_gets_timms_own_scales(name):
    import timm
    from timm.optim import param_groups_layer_decay

    with torch.device("meta"):
        model = timm.create_model(name)
    ours, theirs = (
        {id(param): group["lr_scale"] for group in groups for param in group["params"]}
        for groups in (
            ls.param_groups(nn.Sequential(model), layer_decay=0.75),
            param_groups_layer_decay(model),
        )
    )
    assert ours == pytest.approx(theirs)


def build(name):
    import torchvision
    import transformers

    if name in torchvision.models.list_models():
        return torchvision.models.get_model(name)
    kind = getattr(transformers, name)
    return kind(
        kind.config_class(**{"depths": [2, 1, 1, 1]} if "ResNet" in name else {"num_hidden_layers": 3})
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "resnet18",
            {
                "conv1": 9,
                "bn1": 9,
                "layer1.0.conv2": 8,
                "layer2.0.downsample.0": 6,
                "layer4.1.bn2": 1,
                "fc": 0,
            },
        ),
        (
            "vit_b_16",
            {"conv_proj": 13, "encoder.layers.encoder_layer_0.mlp.0": 12, "encoder.ln": 0, "heads.head": 0},
        ),
        (
            "efficientnet_b0",
            {"features.0.1": 18, "features.2.1.block.0.0": 15, "features.8.0": 1, "classifier.1": 0},
        ),
        (
            "BertForSequenceClassification",
            {"bert.embeddings.LayerNorm": 4, "bert.encoder.layer.2.output.dense": 1, "bert.pooler.dense": 0},
        ),
        ("GPT2LMHeadModel", {"transformer.wte": 4, "transformer.h.0.ln_1": 3, "transformer.ln_f": 0}),
        (
            "OPTForCausalLM",
            {"model.decoder.final_layer_norm": 0, "model.decoder.layers.1.final_layer_norm": 2},
        ),
        ("ResNetForImageClassification", {"resnet.encoder.stages.0.layers.1.layer.0.convolution": 4}),
    ],
)
def test_each_earlier_block_of_torchvision_and_transformers_is_one_factor_lower(name, expected):
    with torch.device("meta"):
        found = depths_below_head(build(name))
    assert {layer: found[f"{layer}.weight"] for layer in expected} == expected


def three_layers():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    for param in model.parameters():
        nn.init.zeros_(param).grad = torch.ones(1, 1)
    return model


def test_the_decay_holds_for_a_number_a_schedule_and_a_scheduler_and_from_one_to_the_next():
    model, rate, saved = three_layers(), ls.schedules.constant(1.0), None
    for count, (kind, lr, driven) in enumerate(
        [
            (ls.SGD, 1.0, False),
            (ls.SGD, rate, False),
            (ls.SGD, 1.0, False),
            (ls.SGD, 1.0, True),
            (torch.optim.SGD, 9, True),
        ],
        start=1,
    ):
        optimizer = kind(ls.param_groups(model, layer_decay=0.5), lr=lr)
        if saved is not None and kind is ls.SGD:
            optimizer.load_state_dict(saved)
        if driven:
            ls.Scheduler(optimizer, rate)
        optimizer.step()
        saved = optimizer.state_dict()
        assert [-param.item() / count for param in model.parameters()] == [0.25, 0.5, 1.0], count


@pytest.mark.parametrize(
    ("model", "decay", "message"), [(nn.Linear(1, 1), 0.5, "has none"), (three_layers(), 75, "at most 1")]
)
def test_a_decay_that_cannot_apply_is_refused(model, decay, message):
    with pytest.raises(ValueError, match=message):
        ls.param_groups(model, layer_decay=decay)
