"""LFM2: short convolutions in most layers, and attention in the others."""

from lorakeet.executor.model.layers import Attention, Block, GatedMLP, Norm, ShortConv
from lorakeet.executor.model.weights import Weights


def lfm2_layer(weights: Weights, index: int) -> Block:
    name = f"model.layers.{index}"
    return Block(
        Norm(weights, f"{name}.operator_norm"),
        ShortConv(weights, f"{name}.conv")
        if index in weights.spec.conv_layers
        else Attention(weights, f"{name}.self_attn", window=0, out="out_proj", head_norms=True),
        Norm(weights, f"{name}.ffn_norm"),
        GatedMLP(weights, f"{name}.feed_forward.w13", f"{name}.feed_forward.w2"),
    )
