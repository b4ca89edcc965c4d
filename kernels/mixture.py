"""A layer of routed experts, as the kernels see it. `reference_mixture.py` defines its arithmetic."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits become a token's experts and their weights. Of two equal scores, the first wins."""

    chosen: int
    by_sigmoid: bool = False  # If not, the scores are the softmax of the logits.
    normalises: bool = True  # The chosen scores are divided by their sum.
    eps: float = 0  # is added to that sum
    scale: float = 1


@dataclass(frozen=True)
class Clamp:
    """In place of silu(gate) * up, an expert computes (up + 1) * gate * sigmoid(sharpness * gate).

    Before that, gate is limited from above, and up on both sides.
    """

    limit: float
    sharpness: float


@dataclass(frozen=True, kw_only=True)
class Stack:
    """One matrix [outputs, inputs] for each of an executor's experts. A back end's subclass holds them."""

    count: int
    outputs: int
    inputs: int
    module: int  # its place in an adapter's directory


@dataclass(frozen=True, kw_only=True)
class Mixture:
    routing: Routing
    choice_bias: Tensor | None  # [all experts] float32. It is added to the scores to choose, but not to weigh.
    first_expert: int  # The stacks hold the experts from this one on. The others are other executors', and add nothing.
    gate: Stack
    up: Stack
    down: Stack
    clamp: Clamp | None
