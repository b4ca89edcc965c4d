"""An EAGLE-3 draft model: one decoder layer that guesses a token from the one before it and the target's states."""

from dataclasses import dataclass

from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind, Module, Scope, Unit
from lorakeet.models.parts import Attention, GatedMLP, Norm, RMSNorm


@dataclass(frozen=True, kw_only=True)
class Draft:
    target: Architecture
    # The target's layers whose inputs it reads. One past the last layer is the final norm.
    draft_layers: tuple[int, ...]
    hidden_size: int
    vocab_size: int  # It may guess only the commonest of the target's tokens.

    has_own_embedding: bool
    has_projection_bias: bool
    norms_joined_states: bool  # before it projects them
    norms_each_state: bool
    norm_before_residual: bool
    norm_output: bool

    embedding_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMLP
    final_norm: Norm

    @property
    def scope(self) -> Scope:
        return Scope("model", self.hidden_size, sharded=False)

    @property
    def layer_scope(self) -> Scope:
        return self.scope.inside("layers.0")

    @property
    def embedding(self) -> Module:
        return Module(self.target.embedding.name, Kind.EMBEDDING, self.target.vocab_size, self.hidden_size)

    @property
    def head(self) -> Module:
        return Module(self.target.head.name, Kind.LINEAR, self.hidden_size, self.vocab_size)

    @property
    def projection(self) -> Module:
        """From the target's states, side by side, to this model's width."""
        return self._joined_scope.module("fc", Kind.LINEAR, outputs=self.hidden_size, bias=self.has_projection_bias)

    @property
    def joined_norm(self) -> Module | None:
        if not self.norms_joined_states:
            return None
        return self._norm("input_norm").module(self._joined_scope)

    @property
    def state_norms(self) -> list[Module]:
        if not self.norms_each_state:
            return []
        scope = self.scope.with_width(self.target.hidden_size)
        return [self._norm(f"fc_norm.{index}").module(scope) for index in range(len(self.draft_layers))]

    @property
    def hidden_norm(self) -> Module:
        return self._norm("hidden_norm").module(self.layer_scope)

    @property
    def qkv(self) -> Unit:
        """It reads the token's embedding and the hidden state, side by side."""
        return self.attention.qkv(self.layer_scope.with_width(2 * self.hidden_size))

    def units(self) -> list[Unit]:
        layer = self.layer_scope
        units: list[Unit] = [self.projection, *self.state_norms, self.hidden_norm, self.embedding_norm.module(layer)]
        units += [self.qkv, self.attention.output(layer), self.mlp_norm.module(layer), *self.mlp.units(layer)]
        units += [self.final_norm.module(self.scope), self.head]
        if self.joined_norm:
            units.append(self.joined_norm)
        if self.has_own_embedding:
            units.append(self.embedding)
        return units

    @property
    def _joined_scope(self) -> Scope:
        return self.scope.with_width(len(self.draft_layers) * self.target.hidden_size)

    def _norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.final_norm.eps)
