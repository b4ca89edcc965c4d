"""An EAGLE-3 draft model: one layer, which guesses a token from the one before it and the target's hidden states."""

import torch
from torch import Tensor

from lorakeet.common.errors import StartupError
from lorakeet.executor.model.layers import PagedState
from lorakeet.executor.model.rotary import Rotary
from lorakeet.kernels.interface import UNLIMITED, Activation, Heads, Kernels, Norm, Slices, Weight
from lorakeet.kernels.step import Step
from lorakeet.loading.eagle import LAYER, Draft


class Eagle:
    """It has no adapters, and is never sharded. `embedding` is the target's, for a checkpoint that has none."""

    def __init__(self, draft: Draft, kernels: Kernels, embedding: Weight | None, target_vocab: int) -> None:
        self.spec, self.rotary = draft.spec, Rotary(draft.spec.rope, kernels.device)
        self._draft, self._kernels = draft, kernels
        spec, tensors = draft.spec, draft.tensors
        self.state = PagedState(kernels.kv_page_shape(spec.kv_heads, spec.head_dim), kernels.dtype)
        behind = spec.windows[0] - 1 if spec.windows[0] else UNLIMITED
        self._heads = Heads(count=spec.heads, dim=spec.head_dim, scale=spec.head_dim**-0.5, rope=0, behind=behind)
        self._embedding = embedding or self._pack("embed_tokens")
        self._qkv = self._pack(*(f"{LAYER}.self_attn.{name}_proj" for name in "qkv"))
        self._gate_up = self._pack(f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj")
        self._out, self._down = self._pack(f"{LAYER}.self_attn.o_proj"), self._pack(f"{LAYER}.mlp.down_proj")
        self._fc, self._head = self._pack("fc"), self._pack("lm_head")
        vectors = {name.removesuffix(".weight"): stored for name, stored in tensors.items() if "norm" in name}
        self._norms = {
            name.removeprefix(f"{LAYER}."): Norm(
                stored.tensor().to(kernels.device, torch.float32, copy=True), None, spec.norm_eps, 0
            )
            for name, stored in vectors.items()
        }
        ids = torch.arange(self._head.outputs) + (tensors["d2t"].tensor().long() if "d2t" in tensors else 0)
        if not 0 <= ids.min() <= ids.max() < target_vocab:
            raise StartupError(f"--speculate {spec.name}: its d2t points outside the model's vocabulary")
        self.target_ids = ids.to(kernels.device)

    def project(self, taps: Tensor, step: Step) -> Tensor:
        """From the target's hidden states, side by side, to this model's."""
        if "input_norm" in self._norms:
            taps = self._norm("input_norm", taps.contiguous(), None, step)
        elif "fc_norm.0" in self._norms:
            pieces = enumerate(taps.chunk(len(self._draft.taps), 1))
            taps = torch.cat([self._norm(f"fc_norm.{at}", piece.contiguous(), None, step) for at, piece in pieces], 1)
        return self._linear(taps.contiguous(), self._fc, step)

    def forward(self, ids: Tensor, hidden: Tensor, cache: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the state for the next guess, and the head's input. It may overwrite `hidden`."""
        kernels = self._kernels
        embedded = kernels.lookup(self._embedding, ids.clamp(max=self._embedding.outputs - 1))
        normed = self._norm("hidden_norm", hidden, None, step)
        both = torch.cat([self._norm("input_layernorm", embedded, None, step), normed], 1)
        attended = kernels.attention(self._linear(both, self._qkv, step), cache, self._heads, step)
        residual = normed if self._draft.norm_before_residual else hidden
        inner = self._norm("post_attention_layernorm", residual, self._linear(attended, self._out, step), step)
        inner = kernels.gated_activation(self._linear(inner, self._gate_up, step), Activation.SILU, step.segments)
        final = self._norm("norm", residual, self._linear(inner, self._down, step), step)
        return final if self._draft.norm_output else residual, final

    def logits(self, final: Tensor, step: Step) -> Tensor:
        """Over its own vocabulary, which `target_ids` maps back."""
        return self._linear(final, self._head, step)

    def _linear(self, x: Tensor, weight: Weight, step: Step) -> Tensor:
        return self._kernels.linear(x, weight, Slices(0, (weight.outputs,)), step.segments)

    def _norm(self, name: str, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        return self._kernels.add_norm(residual, update, self._norms[name], step.segments)

    def _pack(self, *names: str) -> Weight:
        tensors = self._draft.tensors
        biases = [tensors[f"{name}.bias"].tensor() for name in names if f"{name}.bias" in tensors]
        matrix = torch.cat([tensors[f"{name}.weight"].tensor() for name in names])
        return self._kernels.pack(matrix, torch.cat(biases) if biases else None)
