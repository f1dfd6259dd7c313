"""Steps a flat partition. A rule that needs whole tensors steps views of the pieces in it.

The state belongs to the flat tensor and has its shape, so that the other stack can save and reshard the state.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from longstride.backends.control import Signals
from longstride.backends.protocol import STEP
from longstride.rule.contract import Group
from longstride.step import pieces
from longstride.step.gather import label_of
from longstride.step.groups import Groups
from longstride.step.settings import Settings, Setup
from longstride.step.state import PER_TENSOR, StateForm
from longstride.step.stepper import Stepper


class PartitionStepper:
    """Has a `Stepper` with one group of its own, so that each partition keeps its plan from update to update.

    Attributes:
        piece_states: The state of each view. It is empty if the partition is stepped as one tensor.
    """

    def __init__(self, partition: pieces.Partition, settings: Settings, setup: Setup) -> None:
        self.partition, self._group, groups = partition, Group(lr=0.0), Groups()
        groups.replace([self._group], [None], (0, 0))
        self.stepper = Stepper(
            settings.rules[partition.group], Setup(setup.selector, replays=setup.replays), groups
        )
        self.piece_states: dict[Tensor, dict[str, Any]] = {}
        self._all_settings: Settings | None = None
        self._seen: list[Any] = []
        # `_identity` takes this list's id, which must not be reused.
        self._per_tensor: list[dict[str, Any]] = []

    def needs_pieces(self, state: Mapping[str, Any], settings: Settings) -> bool:
        """`state` is the partition's. A state that has values for each tensor always needs the pieces."""
        return settings.formulas[self.partition.group].needs_whole_tensors or PER_TENSOR in state

    def step(self, state: MutableMapping[Tensor, Any], settings: Settings, lr: Any, signals: Signals) -> None:
        """`state` and `settings` are the whole optimizer's."""
        if settings is not self._all_settings:
            self._all_settings, self._settings = settings, settings.of_group(self.partition.group)
        flat, self._group["lr"] = self.partition.flat, lr
        current = state.get(flat, {})
        if not self.needs_pieces(current, settings):
            self._group["params"], self.piece_states, self._seen = [flat], {}, []
            self.stepper.step([self._group], {flat: current}, self._settings, signals, defer=False)
        elif flat.grad is not None:
            ready = current if self._seen == self._identity(current) else self._make_views(current)
            self._step_views(flat.grad, ready.get(STEP), signals)
            if ready is not current:
                current.clear()
                current.update(ready)
                self._seen = self._identity(current)
        state[flat] = current

    def _step_views(self, grad: Tensor, count: Tensor | None, signals: Signals) -> None:
        # The kernels advance a counter for each tensor, but the state has one counter for the partition.
        if count is not None:
            self._counts.copy_(count)
        try:
            for weight, its_grad in zip(self.piece_states, self._split(grad), strict=True):
                weight.grad = its_grad
            self.stepper.step([self._group], self.piece_states, self._settings, signals, defer=False)
        finally:
            for weight in self.piece_states:
                weight.grad = None
        if count is not None:
            count.copy_(self._counts[0] if self.piece_states else count + 1)

    def _identity(self, state: Mapping[str, Any]) -> list[Any]:
        """All that the views depend on. The views keep their memory alive, so an address cannot come back."""
        values = [self.partition.flat, *state.values()]
        places = [value.data_ptr() if isinstance(value, Tensor) else id(value) for value in values]
        return [self._settings.kernel_key, list(state), places]

    def _make_views(self, current: Mapping[str, Any]) -> dict[str, Any]:
        """Return the state with which the partition can take a step, and make views of its pieces."""
        flat, its_pieces = self.partition.flat, self.partition.pieces
        (rule,), (formula,), (state_dtype,), *_ = self._settings
        form = StateForm(flat, "a partition", state_dtype, rule, formula, is_partition=True)
        ready = form.ready_for_step(current)
        # A tensor that lies whole on another rank is no concern of this rank. All ranks take part in a cut tensor.
        stepped = {index: piece for index, piece in enumerate(its_pieces) if piece.elements or piece.is_cut}
        self._split = pieces.Splitter(list(stepped.values()), len(flat), keeps_shapes=bool(formula.matrices))
        self._counts = flat.new_zeros(len(stepped), dtype=torch.float32)
        columns: dict[str, Sequence[Tensor]] = {STEP: self._counts.unbind()} if form.is_counted else {}
        for name, value in ready.items():
            if isinstance(value, Tensor) and value.shape == flat.shape:
                columns[name] = self._split(value)
        # If an option has only now called for whole tensors, every tensor starts from the partition's scalars.
        scalars = {name: ready.pop(name) for name in rule.scalars if name in ready}
        kept = ready.get(PER_TENSOR) or [
            {name: each.clone() for name, each in scalars.items()} for _ in stepped
        ]
        # The other tensors keep their places in the group, since the ranks send their sums by position.
        params = [flat.new_empty(0) for _ in its_pieces]
        self.piece_states, self._per_tensor = {}, []
        for row, (index, weight, own) in enumerate(zip(stepped, self._split(flat), kept, strict=True)):
            pieces.mark(weight, piece := stepped[index], flat)
            views = {name: column[row] for name, column in columns.items()}
            whole = StateForm(weight, label_of(piece.name), state_dtype, rule, formula).ready_for_step(
                own | views
            )
            self._per_tensor.append({name: value for name, value in whole.items() if name not in views})
            params[index], self.piece_states[weight] = weight, whole | views
        self._group.update(params=params, param_names=[piece.name for piece in its_pieces])
        has_own_state = formula.matrices or formula.state.keys() & rule.scalars or PER_TENSOR in ready
        return ready | ({PER_TENSOR: self._per_tensor} if has_own_state else {})
