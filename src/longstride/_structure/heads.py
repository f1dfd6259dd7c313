"""Finds a model's heads, and their output layers. An output layer is the last layer of a head.

The trainer runs the model, and marks the layers with what it observes: see `observed_heads`. Without such a mark, a
layer is an output layer if the model declares it, or if the layers' widths show that no other layer can read its
result. Names decide only what the widths leave open.
"""

import re
from collections.abc import Iterator
from itertools import takewhile

from torch import nn
from torch.nn.parameter import is_lazy

from longstride._structure import stages
from longstride._structure.blocks import blocks_within_stages, is_in_a_block
from longstride._structure.layers import (
    Layer,
    declared,
    embedding_parameters,
    layers_in,
    parameters_in,
    words_in,
)
from longstride._structure.towers import towers_of

IS_OUTPUT = "_longstride_is_output"
"""The attribute that marks an observed layer. It overrides what is inferred here."""

SHRUNK_BY = "_longstride_shrunk_by"
"""The attribute of an output layer that holds the factor by which the trainer has shrunk its initial weights."""

_HEAD_WORDS = {"head", "heads", "classifier", "classifiers", "score", "logits", "unembed"}
_COLLECTIONS = (nn.ModuleList, nn.ModuleDict)
_PEFTS_COPIES = re.compile(r"\b(original_module|modules_to_save\.[^.]+)\.")


def output_layers(model: nn.Module) -> list[nn.Module]:
    """The output layers, each with its adapters and with the copies that peft trains in its place."""
    structure = _Structure(model)
    if not structure.layers:
        return []
    found = {*structure.declared_heads(), *structure.named_heads()}
    last, certain = structure.layers[-1], set(found)
    # The last layer is no head if the model ends with a block, or has made its head before its other layers.
    if not structure.is_read(last) or not (found or is_in_a_block(model, last.path)):
        found.add(last)
    found |= {*structure.dead_ends(found), *structure.tower_heads(found)}
    # In an early stage of a pipeline, a result that seems unread goes to the next stage.
    early = stages.in_early_stages(model)
    guessed = {layer for layer in found - certain if layer.module not in early}
    stages.note_guessed_heads(model.modules(), [layer.module for layer in guessed])
    found = certain | guessed
    # What the trainer has observed overrides all of that.
    found = {layer for layer in structure.layers if getattr(layer.module, IS_OUTPUT, layer in found)}
    paths = {_PEFTS_COPIES.sub("", layer.path) for layer in found}
    return [module for path, module in structure.modules.items() if _PEFTS_COPIES.sub("", path) in paths]


def untied_output_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The output layers' parameters, without a weight that is tied to an embedding."""
    return parameters_in(output_layers(model)) - embedding_parameters(model)


def head_of(model: nn.Module) -> set[str]:
    """The names of the tensors that fine-tuning may replace: those in the output layers or after the last block."""
    chosen = untied_output_parameters(model)
    if in_blocks := parameters_in(blocks_within_stages(model)):
        last_first = reversed(list(model.parameters()))
        chosen |= set(takewhile(lambda each: each not in in_blocks, last_first)) - embedding_parameters(model)
    names = {name for name, param in model.named_parameters(remove_duplicate=False) if param in chosen}
    layers = {name.rpartition(".")[0] for name in names}
    return names | {name for name, _ in model.named_buffers() if name.rpartition(".")[0] in layers}


class _Structure:
    """A model's layers, and what their widths, places and names say about its heads."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.layers = model, layers_in(model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._places = {layer.module: index for index, layer in enumerate(self.layers)}
        # Recurrent layers, fused attention and stacks of experts may read and write any of their widths.
        others = set(model.parameters()) - parameters_in(self._places) - embedding_parameters(model)
        matrices = [param for param in others if not is_lazy(param) and param.ndim > 1 and param.size(0) > 1]
        self._other_widths = {width for param in matrices for width in param.shape[-2:]}

    def declared_heads(self) -> Iterator[Layer]:
        """The heads that the models of transformers and timm inside this model declare."""
        for module in self.model.modules():
            for method in ("get_output_embeddings", "get_classifier"):
                answer = declared(module, method)
                for head in answer if isinstance(answer, tuple | list) else (answer,):
                    if isinstance(head, nn.Module):
                        yield from self._last_layers(head)

    def named_heads(self) -> Iterator[Layer]:
        """The last layers of the modules with a name such as `head` or `classifier`.

        Attention heads do not count, because they lie in blocks. Nor does a module whose result a later layer can
        read, as with ModernBERT's `head`, unless that later layer is a second head of the same shape.
        """
        named = {
            layer: path
            for path, module in self.modules.items()
            if words_in(path.rpartition(".")[2]) & _HEAD_WORDS and not is_in_a_block(self.model, path)
            for layer in self._last_layers(module)
        }
        for layer, path in named.items():
            later, parent = self._after(layer), path[: path.rfind(".") + 1]
            readers = [each for each in later if each.path.startswith(parent) or each is self.layers[-1]]
            shape = (layer.inputs, layer.outputs)
            twins = [each for each in readers if each in named and (each.inputs, each.outputs) == shape]
            if all(each.inputs != layer.outputs or each in twins for each in readers):
                yield layer

    def dead_ends(self, heads: set[Layer]) -> Iterator[Layer]:
        """The layers outside the blocks whose result no other layer can read."""
        beside_heads = {
            layer
            for module in self.modules.values()
            if isinstance(module, _COLLECTIONS) and heads.intersection(ends := self._last_layers(module))
            for layer in ends
        }
        head_widths = {head.outputs for head in heads}
        for layer in self.layers:
            is_candidate = layer in beside_heads or not is_in_a_block(self.model, layer.path)
            if not is_candidate or self.is_read(layer):
                continue
            if layer.outputs in head_widths or not self._may_be_reshaped(layer):
                yield layer

    def tower_heads(self, heads: set[Layer]) -> Iterator[Layer]:
        """The layers that project the towers to a common width. Other layers may read that width too."""
        if self.layers[-1] in heads and (found := towers_of(self.model)).towers:
            ends = [layer for child in found.parent.children() for layer in self._last_layers(child)]
            alike = [layer for layer in ends if layer.outputs == self.layers[-1].outputs]
            yield from (
                layer for layer in alike[-len(found.towers) :] if not is_in_a_block(self.model, layer.path)
            )

    def is_read(self, layer: Layer) -> bool:
        """Whether another weight takes inputs of the width of this layer's outputs."""
        readers = (other for other in self.layers if other.module is not layer.module)
        return layer.outputs in self._other_widths or any(other.inputs == layer.outputs for other in readers)

    def _may_be_reshaped(self, layer: Layer) -> bool:
        """Whether another layer may read this layer's result after it is split, flattened or concatenated."""
        later = self._after(layer)
        if any(layer.outputs % each.inputs == 0 for each in self.layers[1:] if each.inputs > 1):
            return True
        if layer.is_convolution and any(not each.is_convolution for each in later):
            return True
        written = {each.outputs for each in self.layers} | self._other_widths | {layer.inputs}

        def may_read_a_concatenation(reader: Layer) -> bool:
            others = (each for each in self.layers[: self._places[reader.module]] if each is not layer)
            return reader.inputs not in written or any(
                layer.outputs + each.outputs == reader.inputs for each in others
            )

        return any(may_read_a_concatenation(each) for each in later if each.inputs > layer.outputs)

    def _after(self, layer: Layer) -> list[Layer]:
        return self.layers[self._places[layer.module] + 1 :]

    def _last_layers(self, head: nn.Module) -> list[Layer]:
        """The last layer of a module, or of each item of a list or dict of modules."""
        if isinstance(head, _COLLECTIONS):
            return [layer for item in head.children() for layer in self._last_layers(item)]
        places = [self._places[module] for module in head.modules() if module in self._places]
        return [self.layers[max(places)]] if places else []
