"""What a model may ask of a back end. `reference.py` defines each operation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.kernels.mixture import Mixture, Stack
from lorakeet.kernels.quantized import Quantized, Scaling
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape

MAX_SLICES = 3
NO_TOKEN = -1
UNLIMITED = 1 << 30  # an attention window that reaches every token
FP8_CACHE = torch.int8  # A KV cache of this type holds the bits of float8_e4m3fn values.
LENGTH_EPS = 1e-6  # The delta rule adds it to the squared length of a query or a key.

EXTREME = 1e30  # Far from float32's limits, so that no setting turns a logit into infinity or NaN.
BANNED = -math.inf
LAST_RESORT = -1e38  # At any temperature, a token with this logit is drawn only if no other has more.


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    scaling: Scaling | None = None  # for a quantized matrix


class Unpacked(NamedTuple):
    """One expert's matrix, as `Kernels.pack` takes it."""

    matrix: Tensor | Quantized
    bias: Tensor | None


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
    module: int | None  # None for a norm that no adapter changes


class Activation(Enum):
    """The function between an MLP's two products, or that of a gate."""

    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()  # GELU by the tanh approximation
    SIGMOID = auto()


@dataclass(frozen=True, kw_only=True)
class Heads:
    """One layer's attention. A token sees its row's tokens from `behind` before it to `ahead` after it."""

    count: int  # of query heads
    dim: int
    scale: float  # multiplies q·k
    softcap: float | None = None  # c, to make each score c * tanh(score / c), after the scale and before the mask
    rope: int | None = None  # which of the step's RoPE tables rotates q and k; None rotates nothing
    sinks: Tensor | None = None  # [count] float32: one more score for each head, which is not scaled and has no value
    behind: int = UNLIMITED
    ahead: int = 0
    kv_scales: Tensor | None = None  # [2, KV heads] float32, by which an FP8 cache's keys and values are multiplied
    stores: bool = True  # If not, the layer has only queries, and attends to a cache that an earlier layer has filled.


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its tensors are float32."""

    weight: Tensor  # [conv width, channels], with the oldest token's weights first
    bias: Tensor | None
    module: int


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """One layer's gated delta rule. Its tensors are float32, and an adapter changes them as it does a norm's weight."""

    key_heads: int  # and as many query heads
    value_heads: int  # a multiple of key_heads. Neighbouring value heads share a key head.
    key_dim: int
    value_dim: int
    decay_log: Tensor  # [value_heads]: A_log
    decay_module: int
    step_bias: Tensor  # [value_heads]: dt_bias
    step_bias_module: int
    draft_tokens: int  # the most guesses that a span may end with

    @property
    def guess_size(self) -> int:
        """How many numbers a value head keeps of one guessed token: k, v, g and beta."""
        return self.key_dim + self.value_dim + 2


@dataclass(frozen=True)
class Draws:
    """How to sample each row of logits."""

    floats: Tensor  # [n, 3] float32: 1 / temperature (0 for greedy), top_p, log(min_p)
    integers: Tensor  # [n, 3] int32: top_k (0 for all), and the two halves of the draw's random key
    any_random: bool = True  # False only if every draw is greedy
    any_cutoff: bool = True  # False only if no random draw has a top_k or a top_p


class Adjustment(NamedTuple):
    """Which tokens change in one row of logits."""

    draw: int  # the row of logits
    row: int  # of the histories
    first_seen: int  # The tokens at positions [first_seen, end) are penalized for repetition,
    first_output: int  # and those among them from this position on also for presence and frequency.
    end: int  # at least `first_output`, which is at least `first_seen`
    first_listed: int  # Its listed tokens start here: first the biased ones, and then the banned ones.
    biased: int
    banned: int


@dataclass(frozen=True)
class Adjustments:
    """The biases, penalties and bans of some rows of logits."""

    records: Tensor  # int32, an Adjustment in each row, in the order of their draws
    penalties: Tensor  # [records, 3] float32: repetition, presence, frequency
    listed: Tensor  # [n, 2] int32: a token, and the bits of its float32 bias. A record biases a token once at most.
    histories: Tensor  # [rows, positions] int32


@dataclass(frozen=True)
class TokenMasks:
    """The tokens that some rows of logits may draw."""

    draws: Tensor  # [n] int32: distinct rows of logits
    bits: Tensor  # [n, ceil(vocabulary / 8)] uint8: a bit for each token, the lowest first


class Kernels(ABC):
    """The operations of one back end.

    Activations are flat, [tokens, width], and may be some columns of a wider matrix. A padding token's values mean
    nothing. Each page of a cache or a state is contiguous, but other layers' pages may lie between them.
    """

    name: str

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, adapters and the KV cache
        self.activation_dtype = dtype
        # Whether the native kernels may record the forward pass. A model clears this if its pass calls torch too,
        # or if no two of its steps are alike.
        self.records = True
        self.keeps_scales_compact = False  # If not, a quantized matrix's scales are held in float32.
        self.skips_padding = False  # If not, it computes on padding tokens too, so their inputs must be finite.

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns zeroed memory that lasts as long as the model."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """Returns the shape of one page of one layer's cache."""
        return kv_heads, 2, PAGE_TOKENS, head_dim

    def delta_state_shape(self, rule: DeltaRule) -> tuple[int, ...]:
        """Returns the shape of one row's float32 state. Each value head has its matrix, and then the kept guesses."""
        return rule.value_heads, rule.key_dim * rule.value_dim + rule.draft_tokens * rule.guess_size

    def step_shape(
        self, tokens: int, spans: int, rank: int, group: int, max_tokens: int, dense: bool = True
    ) -> StepShape:
        """Says how to lay out `tokens` tokens of `spans` rows, with `group` query heads for each KV head."""
        return StepShape(tokens=tokens, query_block=tokens, rank=rank, dense=dense, replayable=False)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `forward`, which has run once, and returns a function that replays it more cheaply."""
        return forward

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Returns x @ matrix.T for a matrix that is used once, and so is not packed.

        Both are float32, and neither is empty. It is never part of a captured pass.
        """
        return x @ matrix.T

    def scale(self, x: Tensor, factor: float | Tensor, segments: Segments) -> None:
        """Multiplies `x` in place. A tensor is [tokens, 1], and has a factor for each token."""
        x.mul_(factor)

    def add(self, x: Tensor, update: Tensor, segments: Segments) -> None:
        """Adds `update` to `x` in place."""
        x.add_(update)

    def join(self, parts: Sequence[Tensor], segments: Segments) -> Tensor:
        """Returns a new matrix that has the parts' columns side by side."""
        return torch.cat(list(parts), dim=1)

    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        """Returns activation(gate) * up, from the two halves of each token."""
        gate, up = gate_up.chunk(2, dim=1)
        return self.gate(up, gate, activation, segments)

    def pack_table(self, matrix: Tensor | Quantized) -> Weight:
        """As `pack`, for a matrix whose rows are also looked up, and must then be the very ones that were stored."""
        return self.pack(matrix)

    def pack_exactly(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        """As `pack`, for a small matrix whose product should round as little as the back end can."""
        return self.pack(matrix, bias)

    @abstractmethod
    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        """Copies a matrix [outputs, inputs] and its bias to the device, in this back end's layout."""

    @abstractmethod
    def pack_stack(self, experts: Iterable[Unpacked], module: int) -> Stack:
        """As `pack`, for matrices of one shape. Raises ValueError if the back end cannot hold them together."""

    @abstractmethod
    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        """Returns rows of a packed table as activations, so that a tied embedding and head are one copy."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        """Returns the base product, with each token's adapter applied as `pool.py` describes."""

    @abstractmethod
    def mix_experts(self, x: Tensor, logits: Tensor, mixture: Mixture, segments: Segments) -> Tensor:
        """Returns the weighted sum of the experts that each token's router `logits` choose, under its own adapter."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum normalised."""

    @abstractmethod
    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        """Normalises each run of len(norm.weight) columns, in place."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        """Returns activation(x). It may overwrite `x`."""

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, activation: Activation, segments: Segments) -> Tensor:
        """Returns a new matrix, activation(gate) * x."""

    @abstractmethod
    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        """Returns C * conv(B * x), from the three thirds of each token. Tokens before position 0 count as zeros.

        `state` is [pages, kept, channels], in the activations' type. A page keeps B * x of its latest tokens, each at
        its offset modulo `kept`. The state is read before it is written, so rows cannot share a page in the step that
        fills it.
        """

    @abstractmethod
    def causal_conv(self, x: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        """Returns silu(conv(x)), for a convolution without a bias. Tokens before position 0 count as zeros.

        `state` is [states, kept, channels], in the activations' type, and a row's is the first in its page table. It
        keeps the row's latest inputs, each at its position modulo `kept`. So that a wrong guess overwrites nothing that
        is needed, `kept` is at least the convolution's width - 1, plus the most guesses in a span.
        """

    @abstractmethod
    def delta_rule(self, qkv: Tensor, gates: Tensor, state: Tensor, rule: DeltaRule, step: Step) -> Tensor:
        """Returns [tokens, value heads * value_dim]: what each token's query reads from its row's matrices.

        `qkv` has all q, all k and all v. `gates` has b and then a, for each value head. The heads of q and k are
        normalised to length 1, and q is divided by sqrt(key_dim). Then each token changes a head's matrix S:

            beta = sigmoid(b)
            g = -exp(decay_log) * softplus(a + step_bias)
            S = exp(g) * S
            S = S + k (beta * (v - S^T k))^T
            output = S^T q

        `state` is [states, *delta_state_shape], and a row's is the first in its page table. A span at position 0 starts
        from zeros. A span's guesses leave S as it is, and are kept beside it for the row's next span to take in.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        """Rotates q and k, stores every k and v, and only then attends. It may overwrite `qkv`.

        `cache` is [pages, *kv_page_shape]. A page that lies wholly behind the window of a span's first token is never
        read, so it may have been given away. Unless `heads.stores`, `qkv` has only q.
        """

    @abstractmethod
    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        """Applies biases, the repetition penalty, the other two penalties and then bans to float32 logits, in place.

        Each change leaves a logit within ±EXTREME, unless it is BANNED, which it then stays.
        """

    @abstractmethod
    def mask(self, logits: Tensor, masks: TokenMasks) -> Tensor:
        """Returns the logits with every token banned that its row's mask leaves out.

        A mask outranks earlier bans: a token that it allows gets at least LAST_RESORT. This may overwrite `logits`, and
        may add banned tokens after the last.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Returns an int32 token for each row of float32 logits: NO_TOKEN if the row has a NaN or no finite maximum."""
