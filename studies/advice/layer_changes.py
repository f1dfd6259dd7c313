"""Measure how far ten updates move each layer's output in `gpt`, at width 1,024 against width 64.

python studies/advice/layer_changes.py [OPTIMIZER ...]
"""

import sys

import torch
from torch.nn import functional

import longstride as ls
from longstride.train.model.build import shrink_head
from longstride.train.model.gpt import gpt
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe_data import data_for

RECIPE = load_recipe("gpt-tiny", ["data.sequence_length=64"])
OPTIMIZERS = {
    "adamw": (ls.AdamW, {"lr": 0.003}),
    "muon": (ls.Muon, {"lr": 0.01}),
    "lamb": (ls.LAMB, {"lr": 0.01}),
    "sgd": (ls.SGD, {"lr": 0.05, "momentum": 0.9}),
}


def built(width):
    torch.manual_seed(0)
    return gpt(257, layers=2, width=width, heads=width // 32)


def outputs_of(model, tokens):
    outputs = {}
    layers = [(name, each) for name, each in model.named_modules() if not any(each.children())]
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
        for name, layer in layers
    ]
    with torch.no_grad():
        model(tokens)
    for hook in hooks:
        hook.remove()
    return outputs


def changes(name, width, batches, reference=None, shrinks=False):
    model, (kind, options) = built(width), OPTIMIZERS[name]
    if shrinks:
        shrink_head(RECIPE.model, model, reference)
    groups = (ls.muon_groups if kind is ls.Muon else ls.param_groups)(model, reference_model=reference)
    optimizer, before = kind(groups, **options), outputs_of(model, batches[0][0])
    for inputs, targets in batches[1:]:
        functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    after = outputs_of(model, batches[0][0])
    return {layer: (after[layer] - before[layer]).square().mean().sqrt().item() for layer in before}


if __name__ == "__main__":
    data = data_for(RECIPE).train
    batches = [
        torch.utils.data.default_collate([data[1000 * i + 200 * j] for j in range(4)]) for i in range(11)
    ]
    for name in sys.argv[1:] or OPTIMIZERS:
        narrow, cells = changes(name, 64, batches), []
        # These are the trainer, the groups in a user's own loop, and no reference model.
        for reference, shrinks in ((built(64), True), (built(64), False), (None, False)):
            wide = changes(name, 1024, batches, reference, shrinks)
            ratios = {layer: wide[layer] / narrow[layer] for layer in narrow}
            cells.append(f"{min(ratios.values()):.2f} to {max(ratios.values()):.3g}")
        print(f"| {OPTIMIZERS[name][0].__name__} | {' | '.join(cells)} |", flush=True)
