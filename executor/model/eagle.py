"""Runs an EAGLE-3 draft model. It has no adapters, and is never sharded."""

import torch
from torch import Tensor

from lorakeet.executor.model.layers.attention import kernel_heads
from lorakeet.executor.model.rotary import Rotary
from lorakeet.executor.model.state import PagedState
from lorakeet.kernels.interface import Kernels, Norm, Slices, Weight
from lorakeet.kernels.step import Step
from lorakeet.loading.eagle import DraftCheckpoint
from lorakeet.models.modules import Module, Unit, members

# No token of a draft has an adapter, so no kernel reads the directory entry that a module names.
ANY_ENTRY = 0


class Eagle:
    def __init__(self, checkpoint: DraftCheckpoint, kernels: Kernels, target_embedding: Weight | None) -> None:
        """`target_embedding` is for a draft that has none of its own."""
        draft = checkpoint.draft
        attention = draft.attention
        layer = draft.layer_scope
        assert attention.rope
        self._draft = draft
        self._tensors = checkpoint.tensors
        self._kernels = kernels
        self.rotary = Rotary([attention.rope], kernels.device)
        self.width = draft.hidden_norm.outputs
        self.query_group = attention.heads.group
        self.state = PagedState(kernels.kv_page_shape(attention.heads.kv, attention.heads.dim), kernels.dtype)
        self.target_ids = checkpoint.target_ids().to(kernels.device)

        self._joined_norm = self._load_norm(draft.joined_norm) if draft.joined_norm else None
        self._state_norms = [self._load_norm(module) for module in draft.state_norms]
        self._projection = self._load_matrix(draft.projection)

        self._embedding = target_embedding or self._load_table(draft.embedding)
        self._embedding_norm = self._load_norm(draft.embedding_norm.module(layer))
        self._hidden_norm = self._load_norm(draft.hidden_norm)
        self._qkv = self._load_matrix(draft.qkv)
        self._heads = kernel_heads(attention, rope=0)
        self._attention_output = self._load_matrix(attention.output(layer))

        self._mlp_norm = self._load_norm(draft.mlp_norm.module(layer))
        self._gate_up = self._load_matrix(draft.mlp.gate_up(layer))
        self._down = self._load_matrix(draft.mlp.down(layer))

        self._final_norm = self._load_norm(draft.final_norm.module(draft.scope))
        self._head = self._load_matrix(draft.head)

    def project(self, target_states: Tensor, step: Step) -> Tensor:
        """From the target's hidden states, side by side, to this model's."""
        if self._joined_norm:
            target_states = self._norm(self._joined_norm, target_states.contiguous(), step)
        elif self._state_norms:
            pairs = zip(self._state_norms, target_states.chunk(len(self._state_norms), 1), strict=True)
            target_states = torch.cat([self._norm(norm, state.contiguous(), step) for norm, state in pairs], 1)
        return self._linear(self._projection, target_states.contiguous(), step)

    def forward(self, ids: Tensor, hidden: Tensor, cache: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the state for the next guess, and the head's input. It may overwrite `hidden`."""
        kernels = self._kernels
        embedded = kernels.lookup(self._embedding, ids.clamp(max=self._embedding.outputs - 1))
        normed_hidden = self._norm(self._hidden_norm, hidden, step)
        residual = normed_hidden if self._draft.norm_before_residual else hidden

        both = torch.cat([self._norm(self._embedding_norm, embedded, step), normed_hidden], 1)
        attended = kernels.attention(self._linear(self._qkv, both, step), cache, self._heads, step)
        update = self._linear(self._attention_output, attended, step)

        mlp_input = kernels.add_norm(residual, update, self._mlp_norm, step.segments)
        gate_up = self._linear(self._gate_up, mlp_input, step)
        inner = kernels.gated_activation(gate_up, self._draft.mlp.activation, step.segments)
        update = self._linear(self._down, inner, step)

        head_input = kernels.add_norm(residual, update, self._final_norm, step.segments)
        next_state = head_input if self._draft.norm_output else residual
        return next_state, head_input

    def logits(self, head_input: Tensor, step: Step) -> Tensor:
        """Logits over the draft's own vocabulary, which `target_ids` maps back."""
        return self._linear(self._head, head_input, step)

    def _linear(self, weight: Weight, x: Tensor, step: Step) -> Tensor:
        return self._kernels.linear(x, weight, Slices(ANY_ENTRY, (weight.outputs,)), step.segments)

    def _norm(self, norm: Norm, x: Tensor, step: Step) -> Tensor:
        return self._kernels.add_norm(x, None, norm, step.segments)

    def _load_norm(self, module: Module) -> Norm:
        weight = self._tensors[module.weight_name].tensor().to(self._kernels.device, torch.float32, copy=True)
        return Norm(weight, None, self._draft.final_norm.eps, ANY_ENTRY)

    def _load_table(self, module: Module) -> Weight:
        return self._kernels.pack_table(self._tensors[module.weight_name].tensor())

    def _load_matrix(self, unit: Unit) -> Weight:
        modules = members(unit)
        matrix = torch.cat([self._tensors[module.weight_name].tensor() for module in modules])
        biases = [self._tensors[f"{module.name}.bias"].tensor() for module in modules if module.has_bias]
        return self._kernels.pack(matrix, torch.cat(biases) if biases else None)
