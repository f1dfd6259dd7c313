"""Recognises the saved groups of other libraries' optimizers, and translates their options into ours."""

from collections.abc import Sequence
from typing import NamedTuple

from longstride.rule.contract import Group, Rule
from longstride.step.lr_scale import scale_of


class _Source(NamedTuple):
    """An optimizer of another library.

    Attributes:
        name: What to call it in a message.
        ours: Our optimizers that can continue from its state.
        dialect: The dialect that supplies the options which it does not have.
        keys: The options that every release of it saves.
        later: The options that only some releases save.
        lacks: Keys that it never saves. They give away another optimizer that also has all of `keys`.
    """

    name: str
    ours: tuple[str, ...]
    dialect: str
    keys: str
    later: str = ""
    lacks: str = ""

    def matches(self, group: Group) -> bool:
        return group.keys() >= set(self.keys.split()) and group.keys().isdisjoint(self.lacks.split())


_RMSPROP_KEYS = "alpha eps momentum centered weight_decay"
_LAMB_KEYS = "betas eps weight_decay bias_correction grad_averaging max_grad_norm"
_SOURCES = (
    _Source(
        "torch's SGD",
        ("SGD",),
        "torch",
        "momentum dampening nesterov weight_decay",
        later="maximize",
        lacks="eps caution eta trust_coeff trust_coefficient wd_after_momentum",
    ),
    _Source(
        "torch's Adam or AdamW",
        ("Adam", "AdamW"),
        "torch",
        "betas eps weight_decay amsgrad",
        later="maximize decoupled_weight_decay",
        lacks="caution rectify grad_averaging",
    ),
    _Source(
        "torch's RMSprop", ("RMSprop",), "torch", _RMSPROP_KEYS, later="maximize", lacks="lr_in_momentum"
    ),
    _Source(
        "timm's RMSpropTF", ("RMSprop",), "timm", f"{_RMSPROP_KEYS} lr_in_momentum", later="decoupled_decay"
    ),
    _Source(
        "timm's Lars",
        ("LARS", "LARC"),
        "timm",
        "momentum dampening nesterov weight_decay eps trust_coeff trust_clip always_adapt",
    ),
    _Source(
        "timm's Lamb", ("LAMB",), "timm", f"{_LAMB_KEYS} trust_clip always_adapt", later="decoupled_decay"
    ),
    _Source(
        "torch's Muon",
        ("Muon",),
        "torch",
        "weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
        lacks="safety_factor",
    ),
    _Source(
        "torch's NAdam",
        ("NAdam",),
        "torch",
        "betas eps weight_decay momentum_decay",
        "maximize decoupled_weight_decay",
    ),
    _Source(
        "timm's NvNovoGrad",
        ("NovoGrad",),
        "timm",
        "betas eps weight_decay grad_averaging amsgrad",
        "decoupled_decay",
    ),
    _Source("timm's Lion", ("Lion",), "timm", "betas weight_decay", later="maximize", lacks="eps"),
    _Source("apex's FusedLAMB", ("LAMB",), "apex", _LAMB_KEYS, lacks="trust_clip always_adapt"),
)
_RENAMED = {"trust_coeff": "trust_coefficient", "decoupled_decay": "decoupled_weight_decay"}
_UNSUPPORTED = ("caution", "corrected_weight_decay", "differentiable", "lookahead_k")
_DROPPED = ("caution", "corrected_weight_decay", "max_lr_snapshot")


def translate(saved: Sequence[Group], rule: Rule, live: Sequence[Group]) -> list[Group]:
    """The saved groups with our names for their options. Options that they lack take their dialect's values."""
    matching = [source for source in _SOURCES if all(map(source.matches, saved))]
    if len(matching) != 1:
        keys = sorted({str(key) for group in saved for key in group} - {"params", "param_names"})
        known = ", ".join(source.name for source in _SOURCES)
        raise ValueError(
            f"Cannot tell which optimizer saved this state, whose groups have the keys {keys}. "
            f"Besides longstride's own, these can be loaded: {known}."
        )
    (source,) = matching
    if rule.label.removeprefix("ls.") not in source.ours:
        raise ValueError(
            f"This state is from {source.name}, so it cannot be loaded into {rule.label}. "
            f"Load it into {' or '.join(f'ls.{name}' for name in source.ours)}."
        )
    return [_translated(group, source, rule, ours) for group, ours in zip(saved, live, strict=True)]


def _translated(saved: Group, source: _Source, rule: Rule, live: Group) -> Group:
    for option in _UNSUPPORTED:
        if saved.get(option):
            raise ValueError(
                f"This state from {source.name} uses {option}={saved[option]!r}, which longstride lacks."
            )
    group = rule.defaults(source.dialect)
    if source.dialect == live["dialect"] == "apex":
        # apex does not save use_nvlamb and adam_w_mode. A user who chose its dialect has set them.
        group |= {name: live[name] for name in ("always_adapt", "decay_in_grad")}
    if "ns_dtype" in rule.options:
        group["ns_dtype"] = live["ns_dtype"]  # Like the back end, this is a choice for the present machine.
    if "lr_scale" in live:
        # Other libraries' optimizers have no such option, so the live group's stays.
        group["lr_scale"] = scale_of(live)
    its_options = f"{source.keys} {source.later}".split()
    for key, value in saved.items():
        name = _RENAMED.get(key, key)
        # Other keys are the user's. A key that is named like one of our options had no effect on the saved run.
        if key in its_options or (name not in rule.options and key not in _DROPPED):
            group[name] = value
    if rule.name == "AdamW" and group["weight_decay"] and not group["decoupled_weight_decay"]:
        raise ValueError("This state is from torch's Adam, whose decay is not AdamW's. Load it into ls.Adam.")
    return group | {"dialect": source.dialect}
