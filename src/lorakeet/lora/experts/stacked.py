"""The form that every layout is brought into: a tensor whose first axis goes over experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.lora.keys import Role
from lorakeet.models.modules import Module, Scope
from lorakeet.models.parts import Experts
from lorakeet.models.parts.experts import GATE_UP


class Block(NamedTuple):
    """One layer's routed experts."""

    path: str  # as the adapter spells it
    part: Experts
    scope: Scope

    def stack(self, projection: str) -> Module:
        return self.part.stack(self.scope, projection)


@dataclass(frozen=True)
class Stacked:
    name: str  # of the tensor in the adapter's file
    block: Block
    projection: str
    experts: range
    tensor: Tensor  # in PEFT's orientation, after a first axis that is as long as `experts`, or is 1 if they share it
    role: Role
    path: str  # that rank_pattern and alpha_pattern see
    parameter: str = "weight"

    def by_module(self) -> Iterator[tuple[Module, Tensor]]:
        for projection, tensor in self._by_projection().items():
            stack = self.block.stack(projection)
            tensors = tensor.unbind()
            if len(tensors) == 1:
                tensors *= len(self.experts)
            yield from zip(map(stack.expert, self.experts), tensors, strict=True)

    def _by_projection(self) -> dict[str, Tensor]:
        """An update of gate and up together is one of each, with the same A."""
        if self.projection != GATE_UP:
            return {self.projection: self.tensor}
        rows = self.block.part.gate_and_up_rows
        if self.role is Role.A:
            return dict.fromkeys(rows, self.tensor)
        outputs = self.block.stack(GATE_UP).outputs
        if self.tensor.shape[1:2] != (outputs,):
            raise AdapterError(
                f"{quoted(self.name)} gives an expert the shape {list(self.tensor.shape[1:])}, "
                f"but the model's gate and up have {outputs} rows together"
            )
        return {projection: self.tensor[:, own_rows] for projection, own_rows in rows.items()}
