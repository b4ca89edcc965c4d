"""The parts that families build their layers from.

A part is one kind of arithmetic. It holds no tensors: it states its options, and lists its modules with their names,
shapes, fusions and splits. `executor/model/layers/` has the class that runs each part.
"""

from lorakeet.models.parts.attention import Attention, Heads, QueryScale
from lorakeet.models.parts.experts import Experts, Router
from lorakeet.models.parts.mlp import MLP, GatedMLP
from lorakeet.models.parts.norms import LayerNorm, Norm, RMSNorm
from lorakeet.models.parts.per_layer import PerLayerGate, PerLayerInputs
from lorakeet.models.parts.recurrent import GatedDeltaNet, ShortConv
from lorakeet.models.parts.residual import Branch, Layer, Residual, Stack

__all__ = [
    "MLP",
    "Attention",
    "Branch",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Heads",
    "Layer",
    "LayerNorm",
    "Norm",
    "PerLayerGate",
    "PerLayerInputs",
    "QueryScale",
    "RMSNorm",
    "Residual",
    "Router",
    "ShortConv",
    "Stack",
]
