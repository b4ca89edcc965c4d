"""The activation functions, plain and gated."""

import triton
import triton.language as tl

from lorakeet.kernels.interface import Activation

SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)

ROOT_OF_HALF = tl.constexpr(0.707106781)
TWICE_ROOT_OF_2_OVER_PI = tl.constexpr(1.59576912)
GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def activation_of(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Every activation is x times a share between 0 and 1."""
    if ACTIVATION == SILU:
        share = tl.sigmoid(x)
    elif ACTIVATION == GELU:
        share = 0.5 + 0.5 * tl.erf(x * ROOT_OF_HALF)
    else:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        cubic = x + x * GELU_CUBIC * x * x
        share = tl.sigmoid(cubic * TWICE_ROOT_OF_2_OVER_PI)
    return x * share


@triton.jit
def activate(x: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Applies the activation in place.

    Grid: tokens, blocks of columns.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    places = x + token * WIDTH + columns
    values = tl.load(places, mask, other=0.0).to(tl.float32)
    tl.store(places, activation_of(values, ACTIVATION).to(x.dtype.element_ty), mask)


@triton.jit
def gated_activation(
    gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Computes activation(gate) * up.

    Grid: tokens, blocks of columns.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    halves = gate_up + token * 2 * WIDTH
    gate = tl.load(halves + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(halves + WIDTH + columns, mask, other=0.0).to(tl.float32)
    gated = activation_of(gate, ACTIVATION) * up
    tl.store(y + token * WIDTH + columns, gated.to(y.dtype.element_ty), mask)
