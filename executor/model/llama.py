"""Llama, Mistral and Qwen2, which differ only in their specs."""

from lorakeet.executor.model.layers import Attention, Block, GatedMLP, Norm
from lorakeet.executor.model.weights import Weights


def llama_layer(weights: Weights, index: int) -> Block:
    name = f"model.layers.{index}"
    return Block(
        Norm(weights, f"{name}.input_layernorm"),
        Attention(weights, f"{name}.self_attn", weights.spec.windows[index]),
        Norm(weights, f"{name}.post_attention_layernorm"),
        GatedMLP(weights, f"{name}.mlp.gate_up_proj", f"{name}.mlp.down_proj"),
    )
