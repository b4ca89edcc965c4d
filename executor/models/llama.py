"""Llama."""

from collections.abc import Sequence

from torch import Tensor

from lorakeet.executor.layers import Attention, GatedMLP, RMSNorm, rope_table
from lorakeet.executor.vocabulary import Embedding, Head
from lorakeet.executor.weights import Weights
from lorakeet.kernels.step import Step
from lorakeet.spec import FINAL_NORM


class LlamaLayer:
    def __init__(self, weights: Weights, name: str, rope: Tensor) -> None:
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm")
        self.attention = Attention(weights, f"{name}.self_attn", rope)
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(weights, f"{name}.mlp")

    def __call__(self, residual: Tensor, update: Tensor | None, cache: Tensor, step: Step) -> Tensor:
        """Returns its last update to the residual, which the next norm adds."""
        update = self.attention(self.attention_norm(residual, update, step), cache, step)
        return self.mlp(self.mlp_norm(residual, update, step), step)


class Llama:
    def __init__(self, weights: Weights, positions: int) -> None:
        self.spec = weights.spec
        rope = rope_table(self.spec, positions).to(weights.kernels.device)
        self.embed = Embedding(weights)
        self.layers = [LlamaLayer(weights, f"model.layers.{index}", rope) for index in weights.parallel.layers]
        self.norm = RMSNorm(weights, FINAL_NORM)
        self.head = Head(weights, self.embed)
        self.states = [layer.attention.state for layer in self.layers]

    def forward(self, residual: Tensor, caches: Sequence[Tensor], step: Step) -> Tensor:
        """From embeddings [tokens, hidden], which it overwrites, to the head's input. It calls only kernels."""
        update = None
        for layer, cache in zip(self.layers, caches, strict=True):
            update = layer(residual, update, cache, step)
        return self.norm(residual, update, step)
