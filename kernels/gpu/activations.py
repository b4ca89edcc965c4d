"""The activation functions, plain and gated."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.launching import Launch, optional
from lorakeet.kernels.interface import Activation
from lorakeet.kernels.sizes import ceil_div

SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)
SIGMOID = tl.constexpr(Activation.SIGMOID.value)

ROOT_OF_HALF = tl.constexpr(0.707106781)
TWICE_ROOT_OF_2_OVER_PI = tl.constexpr(1.59576912)
GELU_CUBIC = tl.constexpr(0.044715)

BLOCK = tl.constexpr(1024)  # columns that one program takes


def run(launch: Launch, activation: Activation, *, x: Tensor, multiplier: Tensor | None, y: Tensor) -> None:
    """Writes activation(x) to `y`, times `multiplier` if there is one."""
    tokens, width = x.shape
    multiplier_or_x = optional(multiplier, stand_in=x)
    launch(
        activate,
        grid=(tokens, ceil_div(width, BLOCK.value)),
        x=x,
        x_stride=x.stride(0),
        multiplier=multiplier_or_x,
        multiplier_stride=multiplier_or_x.stride(0),
        y=y,
        y_stride=y.stride(0),
        WIDTH=width,
        ACTIVATION=activation.value,
        GATED=multiplier is not None,
    )


@triton.jit
def activation_of(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SIGMOID:
        y = tl.sigmoid(x)
    elif ACTIVATION == SILU:
        y = x * tl.sigmoid(x)
    elif ACTIVATION == GELU:
        y = x * (0.5 + 0.5 * tl.erf(x * ROOT_OF_HALF))
    else:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        cubic = x + x * GELU_CUBIC * x * x
        y = x * tl.sigmoid(cubic * TWICE_ROOT_OF_2_OVER_PI)
    return y


@triton.jit
def activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    multiplier: tl.tensor,
    multiplier_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Computes activation(x), and if GATED multiplies it by `multiplier`.

    Grid: tokens, blocks of columns.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    values = tl.load(x + token * x_stride + columns, mask, other=0.0).to(tl.float32)
    values = activation_of(values, ACTIVATION)
    if GATED:
        values *= tl.load(multiplier + token * multiplier_stride + columns, mask, other=0.0).to(tl.float32)
    tl.store(y + token * y_stride + columns, values.to(y.dtype.element_ty), mask)
