"""`reference_model`: a wider model's updates change its layers as the narrow model's updates did."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional

import longstride as ls
from longstride.integrations.transformers import optimizer_factory
from longstride.train.model.gpt import gpt
from tests.own_optimizers import Adan


def net(width, device=None):
    with torch.device(device or "cpu"):
        return nn.Sequential(
            nn.Embedding(9, width), nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 1)
        )


def groups_for(kind, model, **options):
    return (ls.muon_groups if kind is ls.Muon else ls.param_groups)(model, **options)


def scales(kind, model, reference, **options):
    """For each parameter, the factors of the learning rate and of the weight decay."""
    groups = groups_for(kind, model, reference_model=reference)
    optimizer = kind(groups, lr=ls.schedules.constant(1.0), weight_decay=1e-6, **options)
    return {
        name: (group["lr"], group["weight_decay"] / 1e-6)
        for group in optimizer.param_groups
        for name in group["param_names"]
    }


LIKE_ADAM, LIKE_SGD, WITH_TRUST = [1, 1 / 16, 1 / 16, 1], [4, 1 / 4, 1 / 16, 4], [1, 1 / 4, 1 / 4]


@pytest.mark.parametrize(
    ("kind", "options", "expected", "hidden_decay"),
    [
        *((kind, {}, LIKE_ADAM, 16) for kind in (ls.AdamW, ls.Lion, ls.AdEMAMix, Adan)),
        *((kind, {}, LIKE_ADAM, 4) for kind in (ls.Adam, ls.NAdam, ls.RMSprop)),
        (ls.RMSprop, {"dialect": "tensorflow", "momentum": 0.9}, LIKE_ADAM, 4),
        (ls.SGD, {"momentum": 0.9}, LIKE_SGD, 4),
        (ls.LARC, {}, LIKE_SGD, 4),
        (ls.LARS, {}, [*WITH_TRUST, 4], 4),
        (ls.LAMB, {}, [*WITH_TRUST, 1], 16),
        (ls.LAMB, {"dialect": "keras"}, [*WITH_TRUST, 1], 4),
        (ls.NovoGrad, {}, [4, 1, 1 / 4, 4], 1),
        (ls.Muon, {}, [1, 1, 1 / 16, 1], 1),
        (ls.Muon, {"adjust_lr_fn": "match_rms_adamw"}, [1, 1 / 4, 1 / 16, 1], 4),
    ],
)
def test_each_optimizer_gets_its_own_rule(kind, options, expected, hidden_decay):
    """The factors are those of an embedding, a hidden matrix, a head and a norm, at 16 times the width."""
    found = scales(kind, net(64), net(4, "meta"), **options)
    assert [found[f"{layer}.weight"][0] for layer in (0, 1, 3, 2)] == pytest.approx(expected)
    assert found["1.weight"][1] == pytest.approx(hidden_decay)
    assert found["3.bias"] == (1, 0)


def layer_changes(kind, options, width, reference):
    torch.manual_seed(0)
    model, outputs = gpt(17, layers=1, width=width, heads=width // 16), {}
    tokens = torch.randint(17, (4, 17), generator=torch.Generator().manual_seed(0)).sort().values
    for name, layer in model.named_modules():
        layer.register_forward_hook(
            lambda _, __, out, name=name: outputs.setdefault(name, []).append(out.detach())
        )
    optimizer = kind(groups_for(kind, model, reference_model=reference), **options)
    for _ in range(11):
        functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack([(each[-1] - each[0]).square().mean().sqrt() for each in outputs.values()])


@pytest.mark.parametrize(
    ("kind", "options"),
    [(ls.AdamW, {"lr": 3e-4}), (ls.SGD, {"lr": 0.01}), (ls.LAMB, {"lr": 1e-3}), (ls.Muon, {"lr": 1e-3})],
)
def test_ten_updates_change_each_layers_output_alike_at_any_width(kind, options):
    narrow = layer_changes(kind, options, 32, None)
    scaled, plain = (layer_changes(kind, options, 256, each) / narrow for each in (gpt(17, 1, 32, 2), None))
    assert 1 / 2 < scaled.min() <= scaled.max() < 2 < plain.max()


def test_the_factors_are_applied_once_without_a_schedule_and_after_a_resume():
    model = net(16)
    twin = copy.deepcopy(model)
    optimizer = ls.AdamW(ls.param_groups(model, reference_model=net(4)), lr=0.1, weight_decay=0.1)
    by_hand = [{"params": [twin[index].weight], "lr": 0.025, "weight_decay": 0.4} for index in (1, 3)]
    by_hand += [
        {"params": [twin[0].weight]},
        {"params": [p for p in twin.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    oracle = torch.optim.AdamW(by_hand, lr=0.1, weight_decay=0.1)
    for _ in range(3):
        for each in (model, twin):
            for param in each.parameters():
                param.grad = param.detach().cos()
        optimizer.step()
        oracle.step()
        saved = optimizer.state_dict()
        optimizer = ls.AdamW(ls.param_groups(model, reference_model=net(4)), lr=0.1, weight_decay=0.1)
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_larc_scales_its_trust_coefficient_as_lars_scales_its_learning_rate():
    groups = ls.param_groups(net(64), reference_model=net(4))
    ls.LARC(groups, lr=0.1, trust_coefficient=0.02)
    assert [group["trust_coefficient"] for group in groups[:3]] == pytest.approx([0.02, 0.005, 0.005])


def test_inputs_and_outputs_are_told_apart_however_a_layer_stores_them():
    def model(width):
        first, depthwise = nn.Conv2d(3, width, 3), nn.Conv2d(width, width, 3, groups=width)
        return nn.Sequential(first, depthwise, nn.ConvTranspose2d(width, 5, 3), nn.Conv2d(5, width, 1))

    found = scales(ls.AdamW, model(16), model(4))
    assert [found[f"{layer}.weight"][0] for layer in range(4)] == [1, 1, 1 / 4, 1]


def test_muon_follows_a_matrix_whose_proportions_change():
    def model(width):
        return nn.Sequential(nn.Linear(64, width), nn.Linear(width, 3))

    # The spectral norm should grow fourfold. Muon's own scale, √max(1, outputs / inputs), gives a factor of 2.
    assert scales(ls.Muon, model(256), model(16))["0.weight"][0] == pytest.approx(2)


def test_a_model_of_transformers_has_its_tied_head_its_columns_and_its_own_initial_weights():
    transformers = pytest.importorskip("transformers")

    def gpt2(width):
        config = transformers.GPT2Config(
            vocab_size=11, n_positions=8, n_embd=width, n_layer=1, n_head=2, n_inner=12
        )
        return transformers.GPT2LMHeadModel(config)

    for kind in (
        ls.AdamW,
        ls.LAMB,
    ):  # The initial weights do not shrink, so LAMB's trust ratio does not either.
        found = scales(kind, gpt2(32), gpt2(8))
        layers = "wte", "wpe", "h.0.mlp.c_fc", "h.0.mlp.c_proj"
        assert [found[f"transformer.{layer}.weight"][0] for layer in layers] == [1 / 4, 1, 1 / 4, 1]


def test_the_factory_for_trainer_passes_the_reference_model_on():
    optimizer = optimizer_factory(ls.AdamW, reference_model=net(4))()(net(8), lr=0.1, weight_decay=0.1)
    assert [group["weight_decay"] for group in optimizer.param_groups[:2]] == [0.1, 0.2]


def test_wrappers_and_layer_decay_change_nothing_in_the_factors():
    model = gpt(17, 2, 32, 2)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    groups = ls.param_groups(nn.DataParallel(model), layer_decay=0.5, reference_model=gpt(17, 2, 16, 1))
    ls.AdamW(groups, lr=ls.schedules.constant(1.0))
    rates = {param: group["lr"] for group in groups for param in group["params"]}
    assert [rates[each.weight] for each in (model.head, model.blocks[1].up, model.blocks[0].up)] == [
        0.5,
        0.25,
        0.125,
    ]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_another_librarys_optimizer_fails_where_it_would_ignore_the_reference_model(kind):
    model = net(8)
    optimizer = kind(ls.param_groups(model, reference_model=net(4)), lr=0.1)
    model(torch.tensor([1])).sum().backward()
    before = copy.deepcopy(model.state_dict())
    for use in (optimizer.step, lambda: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)):
        with pytest.raises(TypeError, match="only longstride's optimizers can apply"):
            use()
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({"width": 4}, "must be a torch.nn.Module, not dict"),
        (net(4)[:3], "Only the model has the parameter 3.bias"),
        (net(4).append(nn.Linear(1, 1)), "Only reference_model has the parameter 4.bias"),
        (net(4)[:3].append(nn.LazyLinear(1)), "3.weight has no shape yet"),
        (net(4)[:3].append(nn.Conv1d(4, 1, 1)), "cannot be compared"),
    ],
)
def test_a_reference_model_that_is_not_the_same_model_is_refused(reference, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ls.param_groups(net(8), reference_model=reference)


def test_a_rule_whose_update_does_not_follow_its_learning_rate_is_refused():
    @ls.optimizer()
    def Squared(weight, grad, state, *, lr):
        return weight - lr * lr * grad

    with pytest.raises(ValueError, match="no rule for Squared"):
        Squared(ls.param_groups(net(8), reference_model=net(4)), lr=0.1)
