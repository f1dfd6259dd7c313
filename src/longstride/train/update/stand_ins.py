"""torch refuses to mix sharded and whole tensors in one operation, as an outside optimizer's global norm would.

So where FSDP2 leaves some parameters whole, an outside optimizer gets replicated DTensors that share their memory.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not all(each.is_replicate() for each in tensor.placements)


class StandIns:
    """Without any sharded parameter among `params`, every parameter stands for itself."""

    def __init__(self, params: list[nn.Parameter]) -> None:
        self._mesh: Any = next((param.device_mesh for param in params if isinstance(param, DTensor)), None)
        self._by_param: dict[Tensor, Tensor] = {
            param: nn.Parameter(DTensor.from_local(param.detach(), self._mesh), param.requires_grad)
            for param in params
            if self._mesh is not None and not isinstance(param, DTensor)
        }

    def of(self, param: Tensor) -> Tensor:
        return self._by_param.get(param, param)

    def take_gradients(self) -> None:
        """Move the parameters' gradients to their stand-ins."""
        for param, stand_in in self._by_param.items():
            if param.grad is not None:
                stand_in.grad, param.grad = DTensor.from_local(param.grad, self._mesh), None
