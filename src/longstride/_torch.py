"""Every use of torch's private names. `tests/test_torch_names.py` checks each against the installed torch."""

import ctypes
import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import repeat
from traceback import walk_stack
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def opaque(function: _Function) -> _Function:
    """Hide `function` from `torch.compile`. Unlike the public decorator, this imports nothing until called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def local_shard(tensor: Tensor) -> Tensor:
    """`DTensor.to_local()` without its autograd function, which costs more than updating a small tensor."""
    return tensor._local_tensor  # type: ignore[attr-defined]


def local_shards(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`local_shard` of each DTensor, and each other tensor itself, in a loop that runs in C."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def with_local_shard(tensor: Any, shard: Tensor) -> Tensor:
    """A DTensor like `tensor` that holds `shard`. `from_local` would move that to the mesh's device."""
    return type(tensor)(shard, tensor._spec, requires_grad=False)


def shard_specs(tensors: Sequence[Tensor]) -> list[Any]:
    """For each DTensor, an object that is equal only for the same mesh, placements and shape; else None."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(None)))


def version(tensor: Tensor) -> int:
    """How many times torch has changed `tensor` in place."""
    return tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless the one element of `condition` is true. The host does not wait, so a CUDA graph can capture this."""
    torch._assert_async(condition, message)


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 has cut `param` out of, or joined it into, a flat buffer."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def use_fused_scaler_protocol(optimizer: torch.optim.Optimizer, enabled: bool) -> None:
    """Tell GradScaler whether to leave unscaling and skipping to `optimizer.step`."""
    optimizer._step_supports_amp_scaling = enabled  # type: ignore[attr-defined]


def built_by_zero_redundancy() -> bool:
    """Whether a ZeroRedundancyOptimizer is among the callers. It leaves no mark on the optimizer it builds."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and any(frame.f_globals is vars(module) for frame, _ in walk_stack(None))


def pipeline_stages() -> list[Any]:
    """This rank's stages of any pipeline that spans several ranks. A stage leaves no mark on its module."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None or not torch.distributed.is_initialized():
        return []
    stages = [each for each in gc.get_objects() if module._PipelineStageBase in type(each).__mro__]
    return [stage for stage in stages if stage.group_size > 1]


def stop_loader(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator now, and kill any that do not end.

    torch does this only when the iterator is freed, which the traceback of an exception prevents.
    """
    if hasattr(iterator, "_workers"):
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float | list[Tensor]) -> None:
    """`Tensor.lerp_` of each pair, in a few launches for all."""
    if tensors:
        torch._foreach_lerp_(tensors, ends, weight)  # type: ignore[arg-type]


def copy_all(tensors: list[Tensor], sources: list[Tensor]) -> None:
    """`Tensor.copy_` of each pair, in a few launches for all."""
    if tensors:
        torch._foreach_copy_(tensors, sources)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply each tensor in place, in a few launches for all."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def cpu_prefers_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 matrices over twice as fast as float32 matrices.

    That takes Intel's AMX, or AVX-512's bfloat16 instructions on a processor of AMD's. Older releases of torch
    cannot tell the maker.
    """
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    may_be_amd = capabilities.get("sse4a", True)
    return torch.cpu._is_amx_tile_supported() or (torch.cpu._is_avx512_bf16_supported() and may_be_amd)


def stop_timing(ddp: torch.nn.parallel.DistributedDataParallel) -> None:
    """Stop DDP from timing every hundredth update, for which it waits for the device. It still times the first ten."""
    ddp._set_ddp_runtime_logging_sample_rate(2**31 - 1)


def end_backward_pass(model: Any) -> None:
    """Do what FSDP2 does at the end of a backward pass: reduce the gradients that are due, and free the weights."""
    model._get_fsdp_state()._root_post_backward_final_callback()


def keep_partial_sums_in_float32(unit: Any) -> None:
    """FSDP2 adds up the shards that wait for their all-reduce between groups in the dtype that they travel in."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is not None and group._partial_reduce_output is not None:
        group._partial_reduce_output = group._partial_reduce_output.float()


def takes_overflow_flag(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer.step` skips the step by itself, if the optimizer's `found_inf` is not zero."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def is_recomputing() -> bool:
    """Whether a backward pass is running forward code again, as it does for activation checkpointing."""
    return torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1


def dispatch_mode() -> Any:
    """The base class of the modes that see every operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def pretend_to_be_rank_0(world_size: int) -> None:
    """Start a process group whose collectives return at once, and reach no other process."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


def allow_compilations(count: int) -> None:
    """Raise the number of variants of one function after which `torch.compile` gives up on it."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, count)


def is_from_compiler(error: Exception) -> bool:
    """Whether `torch.compile` itself has failed, and not the code that it ran."""
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def native_library() -> ctypes.CDLL:
    """torch's extension module, through which the symbols of the libraries that it links can be found."""
    return ctypes.CDLL(torch._C.__file__)


NATIVE_GETTERS = ("dtype", "device_index", "dim", "sizes", "strides", "data_ptr")
"""Functions of torch's stable C interface. Each takes the address of an `at::Tensor`."""


@cache
def native_access() -> tuple[int, ...] | None:
    """What compiled code needs to read a tensor from the address of its Python object, or None if torch lacks it.

    The first number is where in the Python object the `at::Tensor` is. The second is where in the `TensorImpl` the
    dispatch keys are, which tell the kind of device, the layout and lazy negation. Both are found by looking at
    tensors whose fields are known. The other numbers are the addresses of the `NATIVE_GETTERS`.
    """
    try:
        plain = torch.empty(2, dtype=torch.float32, device="cpu")
        probes = (plain, plain._neg_view(), torch.empty_like(plain, device="meta"))
        handle = _offset({id(each): each._cdata for each in probes}, Tensor.__basicsize__)
        keys = _offset({each._cdata: torch._C._dispatch_keys(each).raw_repr() for each in probes}, 256)
        getters = [getattr(native_library(), f"aoti_torch_get_{name}") for name in NATIVE_GETTERS]
    except (AttributeError, LookupError):
        return None
    return handle, keys, *(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in getters)


def _offset(words: Mapping[int, int], limit: int) -> int:
    """Find the first offset at which every address in `words` has its 64-bit word stored."""
    for offset in range(0, limit, 8):
        if all(ctypes.c_uint64.from_address(start + offset).value == word for start, word in words.items()):
            return offset
    raise LookupError
