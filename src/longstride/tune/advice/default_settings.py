"""The default settings with which `--optimizers` tries an optimizer that is not the recipe's."""

from typing import Any

from longstride.train.recipe.keys import OptimizerTable

# These are low because a large batch leaves few updates to average over.
_BETAS = {"betas": [0.9, 0.95]}
# The search starts from each table's learning rate.
_TABLES: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4},
    "larc": {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4},
    "lars": {"lr": 5.0, "weight_decay": 1e-4},
    "rmsprop": {"lr": 3e-3, "alpha": 0.9},
    "adam": {"lr": 5e-3, **_BETAS},
    "adamw": {"lr": 5e-3, **_BETAS, "weight_decay": 0.01},
    "ademamix": {"lr": 3e-3, "weight_decay": 0.01},
    "lamb": {"lr": 0.02, **_BETAS, "weight_decay": 0.01},
    "nadam": {"lr": 5e-3, **_BETAS, "weight_decay": 0.01, "decoupled_weight_decay": True},
    "novograd": {"lr": 0.02, "betas": [0.9, 0.25], "weight_decay": 1e-3},
    "lion": {"lr": 1e-3, "weight_decay": 0.1},
    "muon": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, "adamw": {"lr_scale": 0.3, **_BETAS}},
}
# These keys mean the same to every optimizer, so they carry over from the recipe's optimizer.
_SHARED = (
    *("no_decay", "no_adapt", "layer_decay", "lr_scales"),
    *("max_grad_norm", "clip_grad_value", "grad_multiplier", "maximize", "state_dtype"),
)
# These keys change no result, and only our own optimizers take them.
_SHARED_AMONG_OURS = ("backend", "fused_grad_scaler")


def table_for(name: str, own: OptimizerTable) -> dict[str, Any]:
    """Return an `optimizer` table. A class from another library keeps its own defaults, and gets no `lr`.

    If that class does not take a key that carries over, such as `state_dtype`, building it is refused.
    """
    keys = (*_SHARED, *_SHARED_AMONG_OURS) if name in _TABLES else _SHARED
    given = own.model_dump(exclude_defaults=True, exclude_none=True)
    return {"name": name, **_TABLES.get(name, {}), **{key: given[key] for key in keys if key in given}}
