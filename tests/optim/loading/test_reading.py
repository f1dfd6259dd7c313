"""A run that changes optimizer library at a checkpoint goes on as if it had not."""

import copy
import warnings
from functools import partial

import pytest
import timm.optim
import torch

import longstride as ls
from tests.support import (
    OPTIMIZERS,
    assert_near,
    assert_same,
    build,
    every_optimizer,
    give_gradients,
    pairwise,
    params_of,
    run,
    snapshot,
    tensors,
    through_a_file,
    tolerance,
    trace_cases,
)

TORCH = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("SGD", {"momentum": 0.9, "fused": True}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-3}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.5), "maximize": True, "foreach": True}),
    ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True, "fused": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.7, "centered": True, "weight_decay": 0.1, "maximize": True}),
]
TIMM = [
    ("LARS", "Lars", {}),
    ("LARS", "Lars", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "trust_coeff": 0.5}),
    ("LARS", "Lars", {"momentum": 0.9, "nesterov": True, "always_adapt": True, "trust_coeff": 0.5}),
    ("LARC", "Lars", {"momentum": 0.9, "weight_decay": 0.1, "trust_clip": True, "trust_coeff": 0.01}),
    ("LAMB", "Lamb", {}),
    ("LAMB", "Lamb", {"max_grad_norm": None, "trust_clip": True, "always_adapt": True}),
    ("LAMB", "Lamb", {"decoupled_decay": True, "weight_decay": 0.3}),
    ("LAMB", "Lamb", {"bias_correction": False, "grad_averaging": False, "max_grad_norm": 3.0}),
    ("RMSprop", "RMSpropTF", {}),
    ("RMSprop", "RMSpropTF", {"momentum": 0.9, "centered": True, "weight_decay": 0.1}),
    ("RMSprop", "RMSpropTF", {"momentum": 0.9, "lr_in_momentum": False}),
    ("RMSprop", "RMSpropTF", {"weight_decay": 0.3, "decoupled_decay": True}),
]
PEERS = [(name, getattr(torch.optim, name), options) for name, options in TORCH]
PEERS += [(name, getattr(timm.optim, kind), options) for name, kind, options in TIMM]


def groups(params=None):
    first, second, third = tensors() if params is None else [p.detach().clone() for p in params]
    return [{"params": [first, second]}, {"params": [third], "weight_decay": 0.0}]


def train(optimizer, first, last):
    """The learning rate moves, which shows whether a buffer includes it."""
    for step in range(first, last):
        give_gradients(params_of(optimizer), step)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0.7
    return params_of(optimizer)


def stored(optimizer):
    return through_a_file(optimizer.state_dict())


def taking_over(kind, old, saved=None, **options):
    new = kind(groups(params_of(old)), **{"lr": 9.0} | options)
    new.load_state_dict(stored(old) if saved is None else saved)
    return new


def assert_refused(optimizer, saved, message):
    before, defaults = snapshot(optimizer), dict(optimizer.defaults)
    twin = copy.deepcopy(optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(saved)
    assert (snapshot(optimizer), optimizer.defaults) == (before, defaults)
    assert_same(run(optimizer, 2), run(twin, 2))


def started(name, **changes):
    optimizer = build(name, groups(), "portable", **changes)
    run(optimizer, 2)
    return optimizer


@pairwise(peer=PEERS, backend=["portable", "numba"], stop=[0, 1, 3])
def test_a_peers_checkpoint_goes_on_with_the_peers_values(peer, backend, stop):
    name, kind, options = peer
    theirs = kind(groups(), lr=0.05, **options)
    train(theirs, 0, stop)
    # Built with our defaults: all that matters has to come from the checkpoint and its dialect.
    ours = taking_over(getattr(ls, name), theirs, backend=backend)
    assert ours.dialect == kind.__module__.partition(".")[0]
    assert_near(train(ours, stop, stop + 2), train(theirs, stop, stop + 2), tolerance(name))
    again = taking_over(getattr(ls, name), ours, backend=backend)
    assert_near(train(again, stop + 2, 8), train(theirs, stop + 2, 8), tolerance(name))


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize(("name", "options"), TORCH)
def test_our_checkpoint_goes_on_in_torch(name, options, stop):
    ours = getattr(ls, name)(groups(), lr=0.05, **options)
    train(ours, 0, stop)
    theirs = taking_over(getattr(torch.optim, name), ours)
    assert_near(train(theirs, stop, 8), train(ours, stop, 8), tolerance(name))


@pytest.mark.parametrize(("name", "kind", "options"), TIMM)
def test_our_state_goes_on_in_timm_under_timms_own_groups(name, kind, options):
    names = {"trust_coeff": "trust_coefficient", "decoupled_decay": "decoupled_weight_decay"}
    renamed = {names.get(key, key): value for key, value in options.items()}
    ours = getattr(ls, name)(groups(), lr=0.05, dialect="timm", **renamed)
    theirs = getattr(timm.optim, kind)(groups(train(ours, 0, 3)), **options)
    saved = theirs.state_dict() | {"state": stored(ours)["state"]}
    for group, source in zip(saved["param_groups"], ours.param_groups, strict=True):
        group.update(lr=source["lr"], step=ours.applied_updates)
    theirs.load_state_dict(saved)
    assert_near(train(theirs, 3, 8), train(ours, 3, 8), tolerance(name))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop"])
def test_a_schedule_goes_on_from_the_right_place_after_a_stay_in_torch(name):
    schedule = ls.schedules.linear(0.1, 0.0, steps=10)
    ours = getattr(ls, name)(groups(), lr=schedule)
    run(ours, 2)
    theirs = taking_over(getattr(torch.optim, name), ours)
    run(theirs, 3)
    back = taking_over(getattr(ls, name), theirs, lr=schedule)
    assert (back.applied_updates, back.param_groups[1]["lr"]) == (5, schedule(5))


APEX = [case for case in trace_cases() if (case["optimizer"], case["dialect"]) == ("LAMB", "apex")]


def saved_by_apex(case, stop):
    """FusedLAMB's state_dict after `stop` steps. The moments come from the trace's gradients and weights."""
    given = case["kwargs"]
    options = {"bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
    options |= {"grad_averaging": True, "max_grad_norm": 1.0}
    options = {key: given.get(key, value) for key, value in options.items()}
    (beta1, beta2), state, saved_groups = options["betas"], {}, []
    for index, (name, spec) in enumerate(case["params"].items()):
        decay = 0.0 if name in case["no_decay"] + case["exempt"] else options["weight_decay"]
        weights = [spec["values"], *(expected[name] for expected in case["expected"])]
        mean = square = 0.0
        for grads, weight in zip(case["grads"][:stop], weights, strict=False):
            norm = sum(value**2 for values in grads.values() for value in values) ** 0.5
            grad = torch.tensor(grads[name], dtype=torch.float64) / max(1, norm / options["max_grad_norm"])
            if given.get("decay_in_grad"):
                grad += decay * torch.tensor(weight)
            mean = beta1 * mean + (1 - beta1 if options["grad_averaging"] else 1) * grad
            square = beta2 * square + (1 - beta2) * grad**2
        state[index] = {"exp_avg": mean.float(), "exp_avg_sq": square.float()}
        saved_groups.append(options | {"lr": 1.0, "weight_decay": decay, "step": stop, "params": [index]})
    return {"state": state, "param_groups": saved_groups}


@pytest.mark.parametrize("stop", [1, 3])
@pytest.mark.parametrize("case", APEX, ids=lambda case: case["name"])
def test_apexs_checkpoint_goes_on_along_its_trace(case, stop):
    params = {name: torch.tensor(case["expected"][stop - 1][name]) for name in case["params"]}
    # apex saves neither use_nvlamb nor adam_w_mode, so a run that set one has to say so.
    unsaved = {
        key: value for key, value in case["kwargs"].items() if key in ("always_adapt", "decay_in_grad")
    }
    options = {"dialect": "apex", **unsaved} if unsaved else {}
    optimizer = ls.LAMB([{"params": [param]} for param in params.values()], lr=9.0, **options)
    optimizer.load_state_dict(saved_by_apex(case, stop))
    assert (optimizer.dialect, optimizer.applied_updates) == ("apex", stop)
    for step in range(stop, len(case["lrs"])):
        for group, (name, param) in zip(optimizer.param_groups, params.items(), strict=True):
            group["lr"], param.grad = case["lrs"][step], torch.tensor(case["grads"][step][name])
        optimizer.step()
        expected = [torch.tensor(case["expected"][step][name]) for name in params]
        assert_near(params.values(), expected, tolerance("LAMB"))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_a_checkpoint_in_the_form_of_torch_1_loads(name):
    theirs = getattr(torch.optim, name)(groups(), lr=0.05, weight_decay=0.2)
    train(theirs, 0, 3)
    saved = stored(theirs)
    for group in saved["param_groups"]:
        for key in ("maximize", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"):
            group.pop(key, None)
    for values in saved["state"].values():
        values["step"] = int(values["step"])
    if name == "SGD":
        saved["state"] = {index: {"momentum_buffer": None} for index in range(3)}
    ours = taking_over(getattr(ls, name), theirs, saved)
    assert_near(train(ours, 3, 6), train(theirs, 3, 6), tolerance(name))


def test_tensors_that_missed_steps_keep_their_own_counts():
    theirs = torch.optim.Adam(groups(), lr=0.05)
    params = params_of(theirs)
    for step in range(3):
        give_gradients(params[: 1 + (step == 2)], step)
        theirs.step()
    ours = taking_over(ls.Adam, theirs)
    assert ours.applied_updates == 3
    assert_near(train(ours, 3, 6), train(theirs, 3, 6), tolerance("Adam"))


def test_a_key_that_the_peer_ignored_does_not_become_an_option():
    given = groups()
    given[1] |= {"adapt": False, "name": "head"}
    theirs = timm.optim.Lars(given, lr=0.5, momentum=0.9, always_adapt=True)
    train(theirs, 0, 2)
    ours = taking_over(ls.LARS, theirs)
    assert ours.param_groups[1]["name"] == "head"
    assert_near(train(ours, 2, 5), train(theirs, 2, 5), tolerance("LARS"))


def test_loading_copies_the_tensors_and_leaves_the_dict_as_it_was():
    theirs = timm.optim.Lamb(groups())
    run(theirs, 2)
    before, saved = snapshot(theirs), theirs.state_dict()
    keys = [list(group) for group in saved["param_groups"]]
    run(taking_over(ls.LAMB, theirs, saved), 2)
    assert snapshot(theirs) == before
    assert [list(group) for group in saved["param_groups"]] == keys


def test_a_tensor_learning_rate_that_torchs_groups_share_is_not_shared_here():
    ours = taking_over(ls.SGD, torch.optim.SGD(groups(), lr=torch.tensor(0.5)))
    torch.optim.lr_scheduler.LambdaLR(ours, [lambda _: 1.0, lambda _: 0.5])
    assert [group["lr"] for group in ours.param_groups] == [0.5, 0.25]


def test_torchs_bfloat16_moments_are_widened():
    theirs = torch.optim.AdamW(groups(tensors(dtype=torch.bfloat16)))
    run(theirs, 2)
    ours = taking_over(ls.AdamW, theirs)
    moments = [[state["exp_avg_sq"] for state in each.state.values()] for each in (ours, theirs)]
    assert {moment.dtype for moment in moments[0]} == {torch.float32}
    assert_same(*moments)
    assert_near(run(ours, 1), run(theirs, 1), 2**-7)


@pytest.mark.parametrize(("name", "kind"), [("AdamW", torch.optim.AdamW), ("LAMB", timm.optim.Lamb)])
def test_a_schedule_takes_its_position_from_the_peers_count_and_keeps_its_scales(name, kind):
    theirs, schedule = kind(groups()), ls.schedules.linear(1.0, 0.0, steps=10)
    run(theirs, 4)
    given = groups()
    given[1]["lr_scale"] = 0.5
    ours = getattr(ls, name)(given, lr=schedule)
    ours.load_state_dict(stored(theirs))
    assert [group["lr"] for group in ours.param_groups] == [schedule(4), schedule(4) / 2]


def test_a_schedule_must_be_placed_if_the_peer_kept_no_count():
    theirs, schedule = torch.optim.SGD(groups(), momentum=0.9), ls.schedules.linear(1.0, 0.0, steps=10)
    run(theirs, 4)
    with pytest.raises(ValueError, match="no count of updates"):
        taking_over(ls.SGD, theirs, lr=schedule)
    for place in (0, 4):
        ours = taking_over(ls.SGD, theirs, lr=ls.schedules.shift(schedule, steps=-place))
        assert ours.param_groups[0]["lr"] == schedule(place)
    assert taking_over(ls.SGD, theirs, lr=lambda _: theirs.defaults["lr"]).applied_updates == 0
    assert taking_over(ls.SGD, torch.optim.SGD(groups(), momentum=0.9), lr=schedule).applied_updates == 0


def test_the_count_of_a_following_scheduler_is_taken_over():
    theirs, schedule = torch.optim.SGD(groups(), momentum=0.9), ls.schedules.linear(1.0, 0.0, steps=10)
    ls.Scheduler(theirs, schedule, follow_updates=True)
    run(theirs, 4)
    with warnings.catch_warnings(action="error"):
        assert taking_over(ls.SGD, theirs, lr=schedule).param_groups[0]["lr"] == schedule(4)


def matrices():
    return tensors(((4, 4), (4, 4)))


def every_peer():
    """All that timm's registry and torch can build here, by name."""
    peers = {name: partial(timm.optim.create_optimizer_v2, opt=name) for name in timm.optim.list_optimizers()}
    peers = {name: make for name, make in peers.items() if not name.startswith(("fused", "bnb"))}
    peers["lookahead"] = partial(timm.optim.create_optimizer_v2, opt="lookahead_adam")
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and kind is not torch.optim.Optimizer:
            peers[f"torch.{name}"] = kind
    return peers


COUNTERPARTS = {
    torch.optim.SGD: {"SGD"},
    torch.optim.Adam: {"Adam", "AdamW"},
    torch.optim.AdamW: {"Adam", "AdamW"},
    torch.optim.RMSprop: {"RMSprop"},
    timm.optim.RMSpropTF: {"RMSprop"},
    timm.optim.Lars: {"LARS", "LARC"},
    timm.optim.Lamb: {"LAMB"},
    timm.optim.Lion: {"Lion"},
    torch.optim.Muon: {"Muon"},
    torch.optim.NAdam: {"NAdam"},
    timm.optim.NvNovoGrad: {"NovoGrad"},
}


@pytest.mark.parametrize("peer", every_peer())
def test_of_all_the_optimizers_in_torch_and_timm_only_the_counterparts_load(peer):
    # Before the first step, when no tensor can give a stranger away.
    theirs = every_peer()[peer](matrices(), lr=0.01)
    lacking = theirs.defaults.get("caution") or theirs.defaults.get("corrected_weight_decay")
    loaded = set()
    for name in OPTIMIZERS:
        ours = getattr(ls, name)(matrices(), lr=0.01, backend="portable")
        before = snapshot(ours)
        try:
            ours.load_state_dict(theirs.state_dict())
            loaded.add(name)
        except ValueError:
            assert snapshot(ours) == before
    assert loaded == (set() if lacking else COUNTERPARTS.get(type(theirs), set()))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("LARS", partial(torch.optim.SGD, momentum=0.9), r"torch's SGD.*into ls\.SGD"),
        ("SGD", partial(timm.optim.Lars, momentum=0.9), r"timm's Lars.*ls\.LARS or ls\.LARC"),
        ("LAMB", torch.optim.AdamW, "torch's Adam or AdamW"),
        ("AdamW", partial(torch.optim.Adam, weight_decay=0.1), "not AdamW's"),
        ("Adam", torch.optim.RAdam, "Cannot tell which optimizer"),
        ("LAMB", partial(timm.optim.Lamb, caution=True), "caution=True"),
        ("RMSprop", partial(timm.optim.RMSpropTF, corrected_weight_decay=True), "corrected_weight_decay"),
        ("Adam", lambda params: timm.optim.Lookahead(torch.optim.Adam(params)), "lookahead_k"),
        ("LARC", partial(ls.LARS, lr=1.0), r"from ls\.LARS, not ls\.LARC"),
        ("Adam", partial(ls.LAMB, lr=1.0), r"from ls\.LAMB, not ls\.Adam"),
    ],
)
def test_another_optimizer_or_an_option_that_we_lack_is_refused(name, make, message):
    theirs = make(groups())
    run(theirs, 2)
    assert_refused(started(name), theirs.state_dict(), message)


@every_optimizer
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((5, 7), (3,), (2, 3, 4, 1)), r"parameter 2 has shape \(2, 3, 4, 1\)"),
        (((7, 5), (3,), (2, 3, 2, 2)), "shape"),
    ],
)
def test_another_models_state_is_refused(name, shapes, message):
    other = build(name, groups(tensors(shapes)), "portable")
    run(other, 1)
    assert_refused(started(name), other.state_dict(), message)


def test_other_groups_are_refused():
    assert_refused(started("Adam"), torch.optim.Adam(tensors()).state_dict(), r"\[3\] parameters.*\[2, 1\]")


def test_names_tell_tensors_of_one_shape_apart_but_wrappers_do_not_count():
    ours = ls.Adam(list(zip(["query", "key"], matrices(), strict=True)))
    run(ours, 1)
    swapped = torch.optim.Adam(list(zip(["key", "query"], matrices(), strict=True)))
    assert_refused(ours, swapped.state_dict(), "'key' would go to 'query'")
    wrapped = torch.optim.Adam(list(zip(["module.query", "module.key"], matrices(), strict=True)))
    ours.load_state_dict(wrapped.state_dict())
    assert ours.param_groups[0]["param_names"] == ["query", "key"]


def last_group(**changes):
    return lambda saved: saved["param_groups"][-1].update(changes)


def last_state(**changes):
    return lambda saved: saved["state"][2].update(changes)


DAMAGE = {
    "keys 'state' and 'param_groups'": lambda saved: saved.pop("state"),
    "list of dicts": lambda saved: saved["param_groups"][1].pop("params"),
    "a dict for each parameter": lambda saved: saved["state"].update({2: [1.0]}),
    "entry for '2'": lambda saved: saved["state"].update({"2": saved["state"].pop(2)}),
    "lr of group 1 is None": lambda saved: saved["param_groups"][1].pop("lr"),
    "lr of group 1 is '0.1'": last_group(lr="0.1"),
    "lr_scale must be": last_group(lr_scale=None),
    r"betas\[0\] must be": last_group(betas=(1.5, 0.9)),
    "max_grad_norm belongs to the whole optimizer": last_group(max_grad_norm=7.0),
    "max_grad_norm must be": last_group(max_grad_norm=0.0),
    "parameter 2 .*exp_avg_sq": lambda saved: saved["state"][2].pop("exp_avg_sq"),
    "not a tensor": last_state(exp_avg="zeros"),
    "not a dense tensor": last_state(exp_avg=torch.ones(2, 3, 2, 2).to_sparse()),
    "complex64": last_state(exp_avg=torch.ones(2, 3, 2, 2, dtype=torch.complex64)),
    "not a count": last_state(step=torch.tensor(-1.0)),
    "nan.*not a count": last_state(step=torch.tensor(torch.nan)),
}


@pytest.mark.parametrize("kind", [ls.LAMB, timm.optim.Lamb])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_state_is_refused(message, kind):
    source = kind(groups(), lr=0.5)
    run(source, 3)
    saved = stored(source)
    DAMAGE[message](saved)
    assert_refused(started("LAMB", lr=ls.schedules.cosine(0.1, 0.0, steps=9)), saved, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (last_group(format_version=3), "Upgrade longstride"),
        (last_group(dialect="caffe"), "caffe"),
        (last_group(applied_updates=-1), "applied_updates is -1"),
        (lambda saved: saved["param_groups"][1].pop("optimizer"), "lacks.*optimizer"),
        (lambda saved: saved["state"][2].pop("step"), "lacks.*step"),
    ],
)
def test_a_state_of_ours_that_is_newer_or_damaged_is_refused(damage, message):
    saved = stored(started("LAMB", lr=0.5))
    damage(saved)
    assert_refused(started("LAMB"), saved, message)


def test_groups_of_two_sources_and_moments_without_a_count_are_refused():
    theirs = timm.optim.Lamb(groups())
    run(theirs, 2)
    saved = stored(theirs)
    del saved["param_groups"][1]["step"]
    assert_refused(started("LAMB"), saved, "no step count")
    del saved["param_groups"][1]["trust_clip"], saved["param_groups"][1]["always_adapt"]
    assert_refused(started("LAMB"), saved, "Cannot tell which optimizer")
