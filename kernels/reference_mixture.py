"""The definition of a mixture's routing and activation, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.mixture import Clamp, Mixture


def route(logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Returns each token's experts and their weights, as [tokens, chosen]."""
    routing = mixture.routing
    scores = logits.sigmoid() if routing.by_sigmoid else logits.softmax(1)
    preferences = logits if mixture.choice_bias is None else scores + mixture.choice_bias
    experts = preferences.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
    weights = scores.gather(1, experts)
    if routing.normalises:
        weights = weights / (weights.sum(1, keepdim=True) + routing.eps)
    return experts, weights * routing.scale


def activate(gate: Tensor, up: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return functional.silu(gate) * up
    gate = gate.clamp(max=clamp.limit)
    up = up.clamp(-clamp.limit, clamp.limit)
    return (up + 1) * gate * torch.sigmoid(clamp.sharpness * gate)
