"""What a model may ask of a back end. `reference.py` defines each operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape

MAX_SLICES = 3
NO_TOKEN = -1


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Slices:
    """The parts of a fused layer: consecutive directory entries, side by side in the output."""

    first_part: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Draws:
    """How to sample each row of logits."""

    floats: Tensor  # [n, 3] float32: 1 / temperature (0 for greedy), top_p, log(min_p)
    integers: Tensor  # [n, 3] int32: top_k (0 for all), and the two halves of the draw's random key


class Kernels(ABC):
    """Activations are flat, [tokens, width]. What a padding token holds means nothing."""

    name: str

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, adapters and the KV cache
        self.activation_dtype = dtype

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeroed memory that lasts as long as the model."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return Weight(matrix.to(self.device, self.dtype).contiguous(), bias, *matrix.shape)

    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        """The rows of a packed matrix, so that a tied embedding and head are one copy."""
        return weight.data[ids].to(self.activation_dtype)

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """One page of one layer's cache."""
        return kv_heads, 2, PAGE_TOKENS, head_dim

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        """How to lay out `tokens` tokens of `spans` rows, with `group` query heads for each KV head."""
        return StepShape(tokens, query_block=tokens, rank=rank, replayable=False)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `forward`, which has run once and calls nothing but this back end, for a cheaper replay."""
        return forward

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        """The base product, with each token's adapter applied as `pool.py` describes."""

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, part: int, segments: Segments
    ) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum normalised. `weight` is float32."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor, segments: Segments) -> Tensor:
        """silu(gate) * up, from the two halves of each token."""

    @abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, heads: int, step: Step) -> Tensor:
        """Rotates q and k, stores every k and v, and only then attends causally. It may overwrite `qkv`.

        `cache` is [pages, *kv_page_shape]. `rope` is float32 [positions, head_dim]: cosines, then sines.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One int32 token for each row of float32 logits, or NO_TOKEN if it has a NaN or no finite maximum."""
