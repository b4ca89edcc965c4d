"""A mixture of experts: many gated MLPs, of which a router chooses a few for each token."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from lorakeet.kernels.mixture import Clamp, Routing
from lorakeet.models.modules import Axis, Kind, Module, Scope, Section, Split, Unit
from lorakeet.models.parts.mlp import GatedMLP

EXPERTS = "experts"
GATE = "gate_proj"
UP = "up_proj"
DOWN = "down_proj"
GATE_UP = "gate_up_proj"

QUANTIZED_BLOCK = 32  # Ranks divide an expert in whole blocks of this width, if it has enough of them.
ENOUGH_BLOCKS = 8


@dataclass(frozen=True)
class Router:
    name: str
    routing: Routing
    _: KW_ONLY
    bias: bool = False
    choice_bias_name: str | None = None  # of the vector that is added to the scores to choose, but not to weigh


class Stacks(NamedTuple):
    gate: Module
    up: Module
    down: Module


@dataclass(frozen=True)
class Experts:
    """The weighted sum of the chosen experts' outputs, plus sigmoid(shared_gate(x)) * shared(x)."""

    name: str
    count: int
    inner_size: int
    router: Router
    _: KW_ONLY
    bias: bool = False
    clamp: Clamp | None = None
    shared: GatedMLP | None = None
    shared_gate_name: str = "shared_expert_gate"
    # Where gate and up are one matrix, gate has the even outputs, and not the first half.
    interleaved: bool = False
    stored_transposed: bool = False  # A tensor of all the experts' floats is [experts, inputs, outputs].

    @property
    def inner(self) -> Section:
        blocks, rest = divmod(self.inner_size, QUANTIZED_BLOCK)
        if rest or blocks < ENOUGH_BLOCKS:
            return Section(self.inner_size)
        return Section(blocks, QUANTIZED_BLOCK)

    @property
    def gate_and_up_rows(self) -> dict[str, slice]:
        """Each one's outputs, in a matrix that holds both."""
        if self.interleaved:
            return {GATE: slice(0, None, 2), UP: slice(1, None, 2)}
        return {GATE: slice(self.inner_size), UP: slice(self.inner_size, None)}

    def experts_path(self, scope: Scope) -> str:
        return scope.inside(self.name).inside(EXPERTS).path

    def router_module(self, scope: Scope) -> Module:
        """A small error in it would choose other experts, so it is not rounded."""
        router = scope.inside(self.name).module(
            self.router.name, Kind.LINEAR, outputs=self.count, bias=self.router.bias
        )
        return replace(router, exact=True)

    def choice_bias(self, scope: Scope) -> Module | None:
        if self.router.choice_bias_name is None:
            return None
        bias = scope.inside(self.name).module(self.router.choice_bias_name, Kind.VECTOR, outputs=self.count)
        return replace(bias, adaptable=False)

    def stacks(self, scope: Scope) -> Stacks:
        return Stacks(gate=self.stack(scope, GATE), up=self.stack(scope, UP), down=self.stack(scope, DOWN))

    def stack(self, scope: Scope, projection: str) -> Module:
        """It may also be GATE_UP, which files hold and the model does not."""
        if projection == DOWN:
            inputs = self.inner_size
            outputs = scope.width
            axis = Axis.INPUTS
        else:
            inputs = scope.width
            outputs = 2 * self.inner_size if projection == GATE_UP else self.inner_size
            axis = Axis.OUTPUTS
        name = f"{self.experts_path(scope)}.{projection}"
        split = Split(axis, (self.inner,), of_expert=True)
        return Module(name, Kind.STACK, inputs, outputs, self.bias, split, experts=self.count)

    def shared_gate(self, scope: Scope) -> Module:
        return scope.inside(self.name).module(self.shared_gate_name, Kind.LINEAR, outputs=1)

    def units(self, scope: Scope) -> list[Unit]:
        units: list[Unit] = [self.router_module(scope), *self.stacks(scope)]
        choice_bias = self.choice_bias(scope)
        if choice_bias:
            units.append(choice_bias)
        if self.shared:
            units += [*self.shared.units(scope.inside(self.name)), self.shared_gate(scope)]
        return units
