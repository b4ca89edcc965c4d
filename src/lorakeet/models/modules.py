"""A module is one weight of a checkpoint, with its bias: what is loaded, split across ranks, and adapted."""

from dataclasses import dataclass, replace
from enum import Enum, auto


class Kind(Enum):
    LINEAR = auto()
    EMBEDDING = auto()  # Its inputs are the rows of its table.
    NORM = auto()
    CONVOLUTION = auto()  # Its inputs are its width in tokens, and its outputs are its channels.
    VECTOR = auto()  # a bare parameter, whose tensor has the module's own name
    STACK = auto()  # a linear module for each of a layer's experts


class Axis(Enum):
    OUTPUTS = auto()  # Each rank computes some of the outputs.
    INPUTS = auto()  # Each rank reads some of the inputs, and the ranks' outputs are summed.


@dataclass(frozen=True)
class Section:
    """A run of `count` units that are each `width` values wide, such as heads. A unit is never cut."""

    count: int
    width: int = 1

    @property
    def size(self) -> int:
        return self.count * self.width


@dataclass(frozen=True)
class Split:
    """How tensor parallelism divides a module. Each rank takes its share of every section of the axis."""

    axis: Axis
    sections: tuple[Section, ...]
    extensible: bool = False  # Adapters may add values past the end, which go to the last rank.
    # The second half of each unit is a gate. A rank, even the only one, holds all its gates and then all the rest.
    gates_first: bool = False
    of_expert: bool = False  # Only the ranks that hold the expert divide it.

    @classmethod
    def outputs(cls, *sections: Section) -> "Split":
        return cls(Axis.OUTPUTS, sections)

    @classmethod
    def inputs(cls, *sections: Section) -> "Split":
        return cls(Axis.INPUTS, sections)


@dataclass(frozen=True)
class Module:
    name: str
    kind: Kind
    inputs: int
    outputs: int
    has_bias: bool = False
    split: Split | None = None  # Without one, every rank has the whole module.
    # Set if the outputs are query or key heads, whose rows some formats store in another order.
    rotary_head_dim: int | None = None
    # A name for each section of its split, under which an adapter may update those rows alone.
    row_names: tuple[str, ...] = ()
    adaptable: bool = True
    offset: float = 0  # what a norm adds to its stored weight
    experts: int = 0  # in a stack
    exact: bool = False  # If set, it is rounded no more than a back end must, whatever --quantize says.

    @property
    def weight_name(self) -> str:
        if self.kind is Kind.VECTOR:
            return self.name
        return f"{self.name}.weight"

    @property
    def weight_shape(self) -> tuple[int, ...]:
        match self.kind:
            case Kind.LINEAR:
                return self.outputs, self.inputs
            case Kind.EMBEDDING:
                return self.inputs, self.outputs
            case Kind.NORM | Kind.VECTOR:
                return (self.outputs,)
            case Kind.CONVOLUTION:
                return self.outputs, 1, self.inputs
            case Kind.STACK:
                return self.experts, self.outputs, self.inputs

    @property
    def stored_modules(self) -> list["Module"]:
        """What a checkpoint is read as, and an adapter too: each expert of a stack, or else the module itself."""
        if self.kind is Kind.STACK:
            return [self.expert(index) for index in range(self.experts)]
        return [self]

    def expert(self, index: int) -> "Module":
        """One linear module of a stack, such as `experts.3.up_proj` of `experts.up_proj`."""
        block, _, projection = self.name.rpartition(".")
        return Module(
            f"{block}.{index}.{projection}", Kind.LINEAR, self.inputs, self.outputs, self.has_bias, self.split
        )

    @property
    def is_summed_over_ranks(self) -> bool:
        return self.split is not None and self.split.axis is Axis.INPUTS


@dataclass(frozen=True)
class Fused:
    """Linear modules that read the same input, and so run as one product with their outputs side by side.

    An adapter may have one update for all of them, under `name`.
    """

    name: str
    modules: tuple[Module, ...]


Unit = Module | Fused


def members(unit: Unit) -> tuple[Module, ...]:
    if isinstance(unit, Fused):
        return unit.modules
    return (unit,)


@dataclass(frozen=True)
class Scope:
    """Where a part stands in the model. It gives the part's modules their full names and their input size."""

    path: str
    width: int
    sharded: bool = True  # If not, every rank has the modules whole, whatever splits they state.

    def inside(self, name: str) -> "Scope":
        if not name:
            return self
        return replace(self, path=f"{self.path}.{name}")

    def with_width(self, width: int) -> "Scope":
        return replace(self, width=width)

    def module(self, name: str, kind: Kind, *, outputs: int, bias: bool = False, split: Split | None = None) -> Module:
        if not self.sharded:
            split = None
        return Module(f"{self.path}.{name}", kind, self.width, outputs, bias, split)

    def column_parallel(self, name: str, *outputs: Section, bias: bool) -> Module:
        """A linear module from this scope's width to `outputs`, which the ranks divide."""
        size = sum(section.size for section in outputs)
        return self.module(name, Kind.LINEAR, outputs=size, bias=bias, split=Split.outputs(*outputs))

    def row_parallel(self, name: str, inputs: Section, *, bias: bool) -> Module:
        """A linear module from `inputs`, which the ranks divide, back to this scope's width."""
        inner = self.with_width(inputs.size)
        return inner.module(name, Kind.LINEAR, outputs=self.width, bias=bias, split=Split.inputs(inputs))

    def fused(self, name: str, *modules: Module) -> Fused:
        return Fused(f"{self.path}.{name}", modules)
