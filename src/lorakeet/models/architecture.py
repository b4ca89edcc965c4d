"""A whole model as its family describes it. Loading, adapter checks, packing, sharding and the executor all read it."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from lorakeet.models.config import DecoderConfig
from lorakeet.models.modules import Axis, Fused, Kind, Module, Scope, Section, Split, Unit, members
from lorakeet.models.names import DECODER, EMBEDDING, HEAD, LAYERS
from lorakeet.models.parts import (
    Attention,
    Branch,
    Experts,
    GatedDeltaNet,
    Layer,
    Norm,
    PerLayerInputs,
    QueryScale,
    ShortConv,
    Stack,
)
from lorakeet.models.rope import Rope
from lorakeet.models.vision import Vision


@dataclass(frozen=True, eq=False)
class Architecture:
    """An embedding, a stack of layers, a final norm and a head, with perhaps an image encoder before them."""

    config: DecoderConfig
    layers: Sequence[Layer]
    _: KW_ONLY
    final_norm: Norm
    embedding_scale: float = 1
    embedding_scale_is_rounded: bool = False  # to the weights' type
    embedding_scales_itself: bool = False  # In training the scale was inside the module that an adapter wraps.
    scales_given_embeddings: bool = False  # The scale also applies to a prompt that comes as embeddings.
    per_layer_inputs: PerLayerInputs | None = None
    logit_scale: float = 1
    logit_softcap: float | None = None
    vision: Vision | None = None
    unused_paths: Sequence[str] = ()  # of modules that a checkpoint or an adapter may have, and that text never runs
    unserved_inputs: tuple[str, ...] = ()  # what the checkpoint could read besides text, such as "images"

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def tied(self) -> bool:
        """Whether the embedding and the head are one matrix."""
        return self.config.tie_word_embeddings

    def with_own_head(self) -> "Architecture":
        """The same model with a head apart from its embedding, whichever class its config names."""
        config = self.config.model_copy(update={"tie_word_embeddings": False, "architectures": ()})
        return replace(self, config=config)

    @cached_property
    def causal(self) -> bool:
        return all(attention.causal for attention in self.attentions)

    @cached_property
    def generates(self) -> bool:
        """A bidirectional model, or one that was saved without its head, can only embed."""
        has_head = self.tied or not self.config.is_bare_decoder
        return self.causal and has_head

    @cached_property
    def recurrent(self) -> bool:
        """Whether some layer carries a state from token to token, other than keys and values."""
        return any(isinstance(branch, ShortConv | GatedDeltaNet) for branch in self.branches)

    @cached_property
    def branches(self) -> list[Branch]:
        return [residual.branch for layer in self.layers for residual in layer]

    @cached_property
    def attentions(self) -> list[Attention]:
        return [attention for attention, _ in self.stack.attentions()]

    @cached_property
    def mixtures(self) -> dict[str, tuple[Experts, Scope]]:
        """By the path under which their routed experts lie."""
        return {part.experts_path(scope): (part, scope) for part, scope in self.stack.mixtures()}

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct RoPE tables that the layers use."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions if attention.rope))

    @cached_property
    def position_tables(self) -> list[Rope | QueryScale]:
        """All that the layers read by a token's position. A step has one table for each."""
        scales = dict.fromkeys(attention.query_scale for attention in self.attentions if attention.query_scale)
        return [*self.ropes, *scales]

    @cached_property
    def max_positions(self) -> int:
        return min((rope.max_positions for rope in self.ropes), default=self.config.max_position_embeddings)

    def prompt_class(self, length: int) -> int:
        """Prompts of one class have the same keys for the same prefix, so they may share pages. Most are of class 0."""
        if any(rope.depends_on(length) for rope in self.ropes):
            return length
        # Where a sequence restarts, the planner tells its two sides apart, since a prompt's length does not settle it.
        return sum(rope.is_long(length) for rope in self.ropes if not rope.restarts)

    @property
    def scope(self) -> Scope:
        return Scope(DECODER, self.hidden_size)

    @property
    def stack(self) -> Stack:
        return Stack(Scope(LAYERS, self.hidden_size), self.layers)

    @cached_property
    def embedding(self) -> Module:
        return token_embedding(EMBEDDING, self.vocab_size, rows=self.vocab_size, width=self.hidden_size)

    @property
    def embeddings(self) -> list[Module]:
        """The tables in which a token is looked up."""
        if self.per_layer_inputs is None:
            return [self.embedding]
        return [self.embedding, self.per_layer_inputs.embedding]

    @cached_property
    def head(self) -> Module:
        split = Split(Axis.OUTPUTS, (Section(self.vocab_size),), extensible=True)
        return Module(HEAD, Kind.LINEAR, inputs=self.hidden_size, outputs=self.vocab_size, split=split)

    def is_token_table(self, module: Module) -> bool:
        return module is self.head or any(module is table for table in self.embeddings)

    @property
    def input_units(self) -> list[Unit]:
        """What turns a token into the layers' inputs."""
        if self.per_layer_inputs is None:
            return [self.embedding]
        return [self.embedding, *self.per_layer_inputs.units(self.scope)]

    @cached_property
    def units(self) -> list[Unit]:
        """Every module, alone or in its fused layer."""
        units = [*self.input_units, *self.stack.units(), self.final_norm.module(self.scope), self.head]
        if self.vision:
            units += self.vision.units()
        return units

    @cached_property
    def modules(self) -> dict[str, Module]:
        return by_name(self.units)

    @cached_property
    def stored_modules(self) -> list[Module]:
        """The modules, with each stack's experts in its place."""
        return [stored for module in self.modules.values() for stored in module.stored_modules]

    @cached_property
    def directory_index(self) -> dict[str, int]:
        """Each module's place in an adapter's directory. The modules of a fused layer are neighbours there."""
        return {name: index for index, name in enumerate(self.modules)}

    @cached_property
    def visual_modules(self) -> dict[str, Module]:
        if self.vision is None:
            return {}
        return by_name(self.vision.units())

    def find(self, name: str) -> Unit | None:
        """The module or the fused layer of this name."""
        return self.modules.get(name) or self._fused_layers.get(name)

    def never_runs(self, tensor_name: str) -> bool:
        """Whether a tensor belongs to a module that no output depends on."""
        return tensor_name.startswith(self._unused_prefixes)

    @cached_property
    def _fused_layers(self) -> dict[str, Fused]:
        return {unit.name: unit for unit in self.units if isinstance(unit, Fused)}

    @cached_property
    def _unused_prefixes(self) -> tuple[str, ...]:
        paths = list(self.unused_paths)
        for attention, scope in self.stack.attentions():
            paths += attention.unused_paths(scope)
        if not self.generates:
            paths.append(self.head.name)
        if self.vision:
            paths += [self.vision.tower_scope.inside(name).path for name in self.vision.unused_names]
        return tuple(f"{path}." for path in paths)


def token_embedding(name: str, vocab_size: int, *, rows: int, width: int) -> Module:
    """Each rank has a range of the vocabulary. The last also has any rows past it."""
    split = Split(Axis.INPUTS, (Section(vocab_size),), extensible=True)
    return Module(name, Kind.EMBEDDING, inputs=rows, outputs=width, split=split)


def by_name(units: Iterable[Unit]) -> dict[str, Module]:
    return {module.name: module for unit in units for module in members(unit)}
