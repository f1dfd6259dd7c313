"""How DeepSpeed calls an optimizer's step, and where ZeRO has put each tensor. The tests use the real DeepSpeed.

DeepSpeed replaces the groups' parameters with tensors of its own, and leaves no mark on the optimizer. So a step
finds out by looking at its callers. Nothing here imports DeepSpeed.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.rule.contract import Group
from longstride.step.pieces import Partition, Piece

# The modules whose optimizers step a flat tensor in place of a group's parameters.
_FLATTENING = tuple(
    f"deepspeed.runtime.{name}"
    for name in ("zero.", "bf16_optimizer", "fp16.fused_optimizer", "superoffload.", "zenflow.", "reflow.")
)
# The list of those tensors: in stages 1 and 2, in the bfloat16 optimizer, and in stage 3.
_PARTITIONS = (
    "single_partition_of_fp32_groups",
    "fp32_groups_flat_partition",
    "fp32_partitioned_groups_flat",
)
UNIVERSAL_STATE = {"exp_avg", "exp_avg_sq", "step"}
"""All that a universal checkpoint keeps of an optimizer's state."""


class Call(NamedTuple):
    """One call of an optimizer's step. ZeRO makes a call for each group, or in stage 3 for each sub-group.

    Attributes:
        groups: All the optimizer's groups. During a call in stage 1 or 2, `param_groups` has only one of them.
        zero: The optimizer of DeepSpeed's that has flattened the parameters, if any.
        stepped: Which of its partitions this call is for.
        is_dummy: Whether DeepSpeed only wants the state to be made, and passes gradients of zero.
    """

    groups: list[Group]
    zero: Any = None
    stepped: Sequence[int] = ()
    begins_update: bool = True
    ends_update: bool = True
    is_dummy: bool = False

    def has(self, partitions: Sequence[Partition]) -> bool:
        """Whether these are the partitions of this call's update."""
        flats = _flats(self.zero)
        return bool(self.stepped) and list(map(id, flats)) == [id(each.flat) for each in partitions]


def current_call(groups: list[Group]) -> Call:
    """Describe the step that is under way, of the optimizer whose `param_groups` are `groups`."""
    for module, frame in _callers() if "deepspeed" in sys.modules else ():
        if frame.f_code.co_name == "initialize_optimizer_states":
            return Call(groups, is_dummy=True)
        if module.startswith(_FLATTENING):
            flats = _flats(zero := frame.f_locals.get("self"))
            given = {id(param) for group in groups for param in group["params"]}
            stepped = [index for index, flat in enumerate(flats) if id(flat) in given]
            begins, ends = (not stepped or index in stepped for index in (0, len(flats) - 1))
            return Call(frame.f_locals.get("original_param_groups", groups), zero, stepped, begins, ends)
    return Call(groups)


def is_in_pipeline() -> bool:
    """Whether the step that is under way is that of one stage in DeepSpeed's pipeline engine."""
    engines = (frame.f_locals.get("self") for module, frame in _callers() if module.endswith(".pipe.engine"))
    return any(getattr(engine, "num_stages", 1) > 1 for engine in engines)


def _callers() -> Iterator[tuple[str, FrameType]]:
    """DeepSpeed's frames on the stack, from the innermost, with the names of their modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (module := str(frame.f_globals.get("__name__"))).startswith("deepspeed.runtime."):
            yield module, frame
        frame = frame.f_back


def _flats(zero: Any) -> Sequence[Tensor]:
    return next((getattr(zero, name) for name in _PARTITIONS if hasattr(zero, name)), ())


def partitions_of(call: Call) -> list[Partition]:
    """All this rank's partitions, with the pieces of the model's tensors in them."""
    zero, flats = call.zero, _flats(call.zero)
    groups = getattr(zero, "sub_group_to_group_id", range(len(flats)))
    holders = {id(param): index for index, group in enumerate(call.groups) for param in group["params"]}
    is_found = bool(call.stepped) and all(
        holders[id(flats[index])] == groups[index] for index in call.stepped
    )
    if not is_found or groups[len(flats) - 1] >= len(call.groups):
        raise ValueError(
            f"This optimizer cannot run under ZeRO. {_unknown_layout('its partitions were not found')}"
        )
    read, partitions = _stage_3 if hasattr(zero, _PARTITIONS[2]) else _stages_1_and_2, []
    for index, flat in enumerate(flats):
        try:
            params, pieces = read(zero, index, flat)
            obstacle = _obstacle(zero, params, pieces)
        except (AttributeError, LookupError) as error:
            pieces, obstacle = [], _obstacle(zero, [], []) or _unknown_layout(error)
        partitions.append(Partition(flat, groups[index], pieces, obstacle))
    return partitions


def _stages_1_and_2(zero: Any, index: int, flat: Tensor) -> tuple[list[Any], list[Piece]]:
    """A group's tensors are views of one buffer, which is cut into equal partitions.

    The views tell where each tensor lies, also after `round_robin_gradients` or `parameter_alignment` has moved it.
    """
    kind = "bit16" if hasattr(zero, _PARTITIONS[0]) else "bf16"
    params, joined = getattr(zero, f"{kind}_groups")[index], getattr(zero, f"{kind}_groups_flat")[index]
    mesh, size, pieces = _mesh(zero.real_dp_process_group[index], flat), flat.numel(), []
    for param in params:
        start, numel = (param.data_ptr() - joined.data_ptr()) // joined.itemsize, param.numel()
        is_inside = param.is_contiguous() and 0 <= start <= joined.numel() - numel
        if not is_inside or joined.numel() != mesh.size() * size:
            raise LookupError(f"{zero.param_names[param]} does not lie in its group's buffer")
        offset = min(max(0, start - mesh.get_local_rank() * size), size)
        pieces.append(
            Piece(zero.param_names[param], param.shape, mesh, offset, _cuts(numel, mesh, size, start))
        )
    return params, pieces


def _stage_3(zero: Any, index: int, flat: Tensor) -> tuple[list[Any], list[Piece]]:
    """Each tensor is padded and cut into equal parts. A partition holds one part of each tensor of a sub-group."""
    params, offset, pieces = zero.fp16_groups[index], 0, []
    mesh = _mesh(params[0].ds_process_group, flat)
    for param in params:
        size = -(-param.ds_numel // mesh.size())
        pieces.append(
            Piece(zero.param_names[param], param.ds_shape, mesh, offset, _cuts(param.ds_numel, mesh, size))
        )
        if list(zero.grad_position[zero.get_param_id(param)]) != [index, offset, size]:
            raise LookupError(f"{zero.param_names[param]} is not where it was expected")
        offset += size
    return params, pieces


def _cuts(numel: int, mesh: Any, size: int, start: int = 0) -> list[int]:
    """Where a tensor is cut, if it begins at `start` in a buffer of which each rank has `size` elements."""
    return [min(max(0, rank * size - start), numel) for rank in range(mesh.size() + 1)]


def _mesh(group: Any, flat: Tensor) -> Any:
    return dist.DeviceMesh.from_group(group, flat.device.type)


def _obstacle(zero: Any, params: Sequence[Any], pieces: Sequence[Piece]) -> str | None:
    """Why a rule that needs whole tensors could not be right, and the way out."""
    if getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False):
        return (
            "ZeRO has offloaded the optimizer. Remove offload_optimizer from DeepSpeed's config, or offload with "
            "FSDP2's CPUOffloadPolicy."
        )
    if getattr(zero, "elastic_checkpoint", False):
        return (
            "DeepSpeed could not load the optimizer's state from an elastic checkpoint. Remove elastic_checkpoint "
            "from DeepSpeed's config."
        )
    for param, piece in zip(params, pieces, strict=True):
        if getattr(param, "use_muon", False):
            return (
                f"DeepSpeed would orthogonalise the gradient of {piece.name}, which has use_muon=True. Remove the "
                'section "optimizer" from DeepSpeed\'s config, and do not set that attribute.'
            )
        is_split = any(getattr(param, name, False) for name in ("tensor_model_parallel", "model_parallel"))
        is_split |= not getattr(param, "allreduce", True) and len(piece.shape) == 3  # A stack of experts.
        if is_split and piece.mesh.size() < dist.get_world_size():
            return (
                f"Tensor or expert parallelism has split {piece.name} before ZeRO did. Use ZeRO alone, or FSDP2 with "
                "torch's tensor parallelism."
            )
    return None


def _unknown_layout(reason: object) -> str:
    version = getattr(sys.modules["deepspeed"], "__version__", "")
    return (
        f"longstride does not recognise the layout of DeepSpeed {version} ({reason}). Use DeepSpeed 0.20, ZeRO's "
        "stage 0, or FSDP2."
    )


def is_partitioned(param: Tensor) -> bool:
    """Whether ZeRO has taken over the gradient and the optimizer state of a model's parameter."""
    return hasattr(param, "_hp_mapping") or hasattr(param, "ds_id")


def shape_of(param: Tensor) -> torch.Size:
    """In stage 3 a parameter is empty while it is not in use. Under `zero.Init` it is empty from the start."""
    return getattr(param, "ds_shape", param.shape)


@contextmanager
def whole_shapes(params: Iterable[Tensor]) -> Iterator[None]:
    """Within this context, an emptied parameter has its real shape. Its values mean nothing, and take no memory."""
    emptied = [
        (param, param.data) for param in params if getattr(param, "ds_shape", None) and not param.numel()
    ]
    try:
        for param, empty in emptied:
            param.data = empty.new_zeros(()).expand(shape_of(param))
        yield
    finally:
        for param, empty in emptied:
            param.data = empty
