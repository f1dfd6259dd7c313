"""Which weights FSDP2 gathers in 16 bits, so that a model computes what it would compute under autocast alone.

Autocast rounds the matrices of products to 16 bits, so matrices can be rounded before they travel. Autocast leaves
vectors, such as a norm's gains, in float32. Batch norm even refuses 16-bit vectors. FSDP2 gives all the weights of a
block one dtype. The vectors are therefore not sharded, which costs little, since they are small.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from longstride import _torch

_LARGEST_REPLICATED = 1_000_000


def can_be_rounded(model: nn.Module) -> bool:
    """Autocast leaves float64 and whole numbers as they are, and FSDP2 would round them."""
    return all(param.is_floating_point() and param.itemsize <= 4 for param in model.parameters())


def replicated_parameters(model: nn.Module, is_mixed: bool) -> set[nn.Parameter]:
    """FSDP2 cannot shard a scalar, such as CLIP's temperature. In mixed precision, vectors are left out too."""
    return {param for param in model.parameters() if not param.ndim or (is_mixed and _is_vector(param))}


def _is_vector(param: Tensor) -> bool:
    """Whether a tensor has a single row or a single column, as a layer scale and a class token do."""
    return len(param) in (1, param.numel()) and param.numel() <= _LARGEST_REPLICATED


def policy_for(
    params: list[nn.Parameter], gather_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None
) -> MixedPrecisionPolicy:
    """The policy of a unit that shards these parameters. A dtype of None stands for the parameters' own dtype."""
    has_float32 = any(param.dtype == torch.float32 for param in params)
    own_dtype = next((param.dtype for param in params if param.requires_grad), None)
    # Autocast casts the inputs where that is safe. FSDP2 would round all of them, even positions and time steps.
    return MixedPrecisionPolicy(
        gather_dtype if has_float32 else None, reduce_dtype or own_dtype, cast_forward_inputs=False
    )


def look_up_in_float32(model: nn.Module) -> None:
    """Have each float32 embedding read a temporary float32 copy of its gathered table.

    Otherwise the whole residual stream would be in 16 bits, and a CPU would add up the table's gradient in 16 bits.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            table = dict(layer.named_parameters(recurse=False)).get("weight")
            if table is not None and table.dtype == torch.float32:
                layer.register_forward_pre_hook(_show_copy)
                layer.register_forward_hook(_drop_copy, always_call=True)


@_torch.opaque
def _show_copy(layer: Any, _: Any) -> None:
    # Python finds this attribute before torch finds the parameter.
    vars(layer)["weight"] = layer.weight.float()


@_torch.opaque
def _drop_copy(layer: nn.Module, *_: Any) -> None:
    vars(layer).pop("weight", None)
