"""What a model may ask of a back end. `reference.py` defines each operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from lorakeet.kernels.quantized import Quantized, Scaling
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape

MAX_SLICES = 3
NO_TOKEN = -1
UNLIMITED = 1 << 30  # an attention window that reaches every token
FP8_CACHE = torch.int8  # A KV cache of this type holds the bits of float8_e4m3fn values.


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    scaling: Scaling | None = None  # for a quantized matrix


@dataclass(frozen=True)
class Slices:
    """The modules of a fused layer: up to MAX_SLICES consecutive directory entries, side by side in the output."""

    first_module: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias a layer norm. Its tensors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    module: int


class Activation(Enum):
    """The function between an MLP's two products."""

    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()  # GELU by the tanh approximation


@dataclass(frozen=True, kw_only=True)
class Heads:
    """One layer's attention. A token sees its row's tokens from `behind` before it to `ahead` after it."""

    count: int  # of query heads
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

    weight: Tensor  # [conv width, channels], with the oldest token's weights first
    bias: Tensor | None
    module: int


@dataclass(frozen=True)
class Draws:
    """How to sample each row of logits."""

    floats: Tensor  # [n, 3] float32: 1 / temperature (0 for greedy), top_p, log(min_p)
    integers: Tensor  # [n, 3] int32: top_k (0 for all), and the two halves of the draw's random key


class Kernels(ABC):
    """The operations of one back end. Activations are flat, [tokens, width]. A padding token's values mean nothing."""

    name: str

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, adapters and the KV cache
        self.activation_dtype = dtype
        # Whether the native kernels may record the forward pass. A model clears this if its pass calls torch too,
        # or if no two of its steps are alike.
        self.records = True

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns zeroed memory that lasts as long as the model."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """Returns the shape of one page of one layer's cache."""
        return kv_heads, 2, PAGE_TOKENS, head_dim

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        """Says how to lay out `tokens` tokens of `spans` rows, with `group` query heads for each KV head."""
        return StepShape(tokens=tokens, query_block=tokens, rank=rank, replayable=False)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `forward`, which has run once, and returns a function that replays it more cheaply."""
        return forward

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Returns x @ matrix.T for a matrix that is used once, and so is not packed.

        Both are float32, and neither is empty. It is never module of a captured pass.
        """
        return x @ matrix.T

    @abstractmethod
    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        """Copies a matrix [outputs, inputs] and its bias to the device, in this back end's layout."""

    @abstractmethod
    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        """Returns rows of a packed matrix as activations, so that a tied embedding and head are one copy."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        """Returns the base product, with each token's adapter applied as `pool.py` describes."""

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
    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        """Returns activation(gate) * up, from the two halves of each token."""

    @abstractmethod
    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        """Returns C * conv(B * x), from the three thirds of each token. Tokens before position 0 count as zeros.

        `state` is [pages, kept, channels], in the activations' type. A page keeps B * x of its latest tokens, each at
        its offset modulo `kept`. The state is read before it is written, so rows cannot share a page in the step that
        fills it.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        """Rotates q and k, stores every k and v, and only then attends. It may overwrite `qkv`.

        `cache` is [pages, *kv_page_shape].
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Returns an int32 token for each row of float32 logits: NO_TOKEN if the row has a NaN or no finite maximum."""
