"""A whole model as its family describes it. Loading, adapter checks, packing, sharding and the executor all read it."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from lorakeet.models.config import DecoderConfig
from lorakeet.models.modules import Axis, Fused, Kind, Module, Scope, Section, Split, Unit, members
from lorakeet.models.names import DECODER, EMBEDDING, HEAD, LAYERS
from lorakeet.models.parts import Attention, Layer, Norm, ShortConv, Stack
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
    logit_scale: float = 1
    logit_softcap: float | None = None
    vision: Vision | None = None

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
        return any(isinstance(residual.branch, ShortConv) for layer in self.layers for residual in layer)

    @cached_property
    def attentions(self) -> list[Attention]:
        return [attention for attention, _ in self.stack.attentions()]

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct RoPE tables that the layers use."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions if attention.rope))

    @cached_property
    def max_positions(self) -> int:
        return min((rope.max_positions for rope in self.ropes), default=self.config.max_position_embeddings)

    def prompt_class(self, length: int) -> int:
        """Prompts of one class have the same keys for the same prefix, so they may share pages. Most are of class 0."""
        if any(rope.depends_on(length) for rope in self.ropes):
            return length
        return sum(rope.is_long(length) for rope in self.ropes)

    @property
    def scope(self) -> Scope:
        return Scope(DECODER, self.hidden_size)

    @property
    def stack(self) -> Stack:
        return Stack(Scope(LAYERS, self.hidden_size), self.layers)

    @cached_property
    def embedding(self) -> Module:
        split = Split(Axis.INPUTS, (Section(self.vocab_size),), extensible=True)
        return Module(EMBEDDING, Kind.EMBEDDING, inputs=self.vocab_size, outputs=self.hidden_size, split=split)

    @cached_property
    def head(self) -> Module:
        split = Split(Axis.OUTPUTS, (Section(self.vocab_size),), extensible=True)
        return Module(HEAD, Kind.LINEAR, inputs=self.hidden_size, outputs=self.vocab_size, split=split)

    def is_token_table(self, module: Module) -> bool:
        return module is self.embedding or module is self.head

    @cached_property
    def units(self) -> list[Unit]:
        """Every module, alone or in its fused layer."""
        units = [self.embedding, *self.stack.units(), self.final_norm.module(self.scope), self.head]
        if self.vision:
            units += self.vision.units()
        return units

    @cached_property
    def modules(self) -> dict[str, Module]:
        return by_name(self.units)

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
        paths = []
        if not self.generates:
            paths.append(self.head.name)
        if self.vision:
            paths += [self.vision.tower_scope.inside(name).path for name in self.vision.unused_names]
        return tuple(f"{path}." for path in paths)


def by_name(units: Iterable[Unit]) -> dict[str, Module]:
    return {module.name: module for unit in units for module in members(unit)}
