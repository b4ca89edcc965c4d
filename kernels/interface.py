"""What a model may ask of a back end. `reference.py` defines each operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.quantized import Code, Quantized, Scaling, join_nibbles, pick_nibbles
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape

MAX_SLICES = 3
NO_TOKEN = -1
UNLIMITED = 1 << 30
FP8_CACHE = torch.int8  # A KV cache of this type holds the bits of float8_e4m3fn values.


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    scaling: Scaling | None = None


@dataclass(frozen=True)
class Slices:
    """The parts of a fused layer: consecutive directory entries, side by side in the output."""

    first_part: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias a layer norm. Its tensors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    part: int


class Activation(Enum):
    """The function between an MLP's two products."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2  # GELU by the tanh approximation


@dataclass(frozen=True, kw_only=True)
class Heads:
    """One layer's attention. A token sees its row's tokens from `behind` before it to `ahead` after it."""

    count: int
    dim: int
    scale: float  # multiplies q·k
    softcap: float | None = None  # c, to make each score c * tanh(score / c), after the scale and before the mask
    rope: int | None = None  # which of the step's RoPE tables rotates q and k; None rotates nothing
    behind: int = UNLIMITED
    ahead: int = 0
    kv_scales: Tensor | None = None  # [2, KV heads] float32, by which an FP8 cache's keys and values are multiplied


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its tensors are float32."""

    weight: Tensor  # [conv width, channels], oldest first
    bias: Tensor | None
    part: int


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
        self.records = True  # A model clears it if its forward pass calls torch too, or if no two steps are alike.

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeroed memory that lasts as long as the model."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        def place(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(self.device).contiguous()

        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(matrix, Tensor):
            data = matrix.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
            return Weight(data, bias, matrix.shape[0], matrix.shape[1])
        values, scaling = matrix.regular()
        if scaling.code is Code.INT4:  # Two rows share their bytes.
            values = functional.pad(values, (0, 0, 0, len(values) % 2))
            values = join_nibbles(values[0::2], values[1::2])
        scales = scaling.scales.to(self.device).contiguous()
        scaling = replace(scaling, scales=scales, zeros=place(scaling.zeros), order=place(scaling.order))
        return Weight(values.to(self.device, copy=True).contiguous(), bias, len(matrix), len(matrix.groups), scaling)

    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        """The rows of a packed matrix, so that a tied embedding and head are one copy."""
        if (scaling := weight.scaling) is None:
            return weight.data[ids].to(self.activation_dtype)
        nibbles = scaling.code is Code.INT4
        values = pick_nibbles(weight.data[ids // 2], ids[:, None] % 2 == 1) if nibbles else weight.data[ids]
        zeros = None if scaling.zeros is None else scaling.zeros[ids]
        return scaling.apply(values, scaling.scales[ids], zeros).to(self.activation_dtype)

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        """x @ matrix.T in float32, for a matrix that is used once. It is never part of a captured pass."""
        return x @ matrix.T

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """One page of one layer's cache."""
        return kv_heads, 2, PAGE_TOKENS, head_dim

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        """How to lay out `tokens` tokens of `spans` rows, with `group` query heads for each KV head."""
        return StepShape(tokens, query_block=tokens, rank=rank, replayable=False)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `forward`, which has run once, for a cheaper replay."""
        return forward

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        """The base product, with each token's adapter applied as `pool.py` describes."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum normalised."""

    @abstractmethod
    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        """Normalises each run of len(norm.weight) columns, in place. `x` may be some columns of a wider matrix."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        """Returns activation(x). It may overwrite `x`."""

    @abstractmethod
    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        """C * conv(B * x), from the three thirds of each token. A row's tokens before position 0 count as zeros.

        `state` is [pages, kept, width], in the activations' type. A page keeps B * x of its latest tokens, each at its
        offset modulo `kept`. It is read before it is written, so rows cannot share a page in the step that fills it.
        """

    @abstractmethod
    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        """Returns activation(gate) * up, from the two halves of each token."""

    @abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        """Rotates q and k, stores every k and v, and only then attends. It may overwrite `qkv`.

        `cache` is [pages, *kv_page_shape].
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One int32 token for each row of float32 logits, or NO_TOKEN if it has a NaN or no finite maximum."""
