"""Runs the parts that mix tokens through a state of fixed size."""

import torch
from torch import Tensor

from lorakeet.executor.model.layers.basics import Branch, Linear, Norm, Pass
from lorakeet.executor.model.state import PagedState, RecurrentState
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import Activation, Convolution, DeltaRule
from lorakeet.models import parts
from lorakeet.models.modules import Scope


class ShortConv(Branch):
    def __init__(self, weights: Weights, part: parts.ShortConv, scope: Scope) -> None:
        super().__init__(weights)
        self._input = Linear(weights, part.input(scope))
        self._convolution = weights.convolution(part.convolution(scope))
        self._output = Linear(weights, part.output(scope))
        self._state_name = scope.inside(part.name).path
        shape = _kept_inputs(self._convolution, weights.draft_tokens)
        self.states[self._state_name] = PagedState(shape, self._kernels.activation_dtype)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        step = current.step
        cache = current.caches[self._state_name]
        mixed = self._kernels.short_conv(self._input(x, step), cache.pages, self._convolution, cache.seen_by(step))
        return self._output(mixed, step)


class GatedDeltaNet(Branch):
    def __init__(self, weights: Weights, part: parts.GatedDeltaNet, scope: Scope) -> None:
        super().__init__(weights)
        self._qkv_and_z = Linear(weights, part.qkv_and_z(scope))
        self._b_and_a = Linear(weights, part.b_and_a(scope))
        self._convolution = weights.convolution(part.convolution(scope))
        self._rule = _delta_rule(weights, part, scope)
        self._norm = Norm(weights, part.norm, part.norm_module(scope))
        self._output = Linear(weights, part.output(scope))

        self._inputs_name = part.convolution(scope).name
        self._matrices_name = scope.inside(part.name).path
        kept_inputs = _kept_inputs(self._convolution, weights.draft_tokens)
        self.states[self._inputs_name] = RecurrentState(kept_inputs, self._kernels.activation_dtype)
        self.states[self._matrices_name] = RecurrentState(self._kernels.delta_state_shape(self._rule), torch.float32)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        kernels = self._kernels
        step = current.step
        channels = self._convolution.weight.shape[1]
        qkv_and_z = self._qkv_and_z(x, step)
        z = qkv_and_z[:, channels:]

        inputs = current.caches[self._inputs_name]
        qkv = kernels.causal_conv(qkv_and_z[:, :channels], inputs.pages, self._convolution, inputs.seen_by(step))
        matrices = current.caches[self._matrices_name]
        recalled = kernels.delta_rule(qkv, self._b_and_a(x, step), matrices.pages, self._rule, matrices.seen_by(step))

        self._norm.in_place(recalled, step)
        return self._output(kernels.gate(recalled, z, Activation.SILU, step.segments), step)


def _delta_rule(weights: Weights, part: parts.GatedDeltaNet, scope: Scope) -> DeltaRule:
    heads = part.heads.of_one_rank(weights.shard.size)
    decay_log = part.decay_log(scope)
    step_bias = part.step_bias(scope)
    return DeltaRule(
        key_heads=heads.kv,
        value_heads=heads.query,
        key_dim=part.key_dim,
        value_dim=part.value_dim,
        decay_log=weights.vector(decay_log),
        decay_module=weights.directory_index(decay_log),
        step_bias=weights.vector(step_bias),
        step_bias_module=weights.directory_index(step_bias),
        draft_tokens=weights.draft_tokens,
    )


def _kept_inputs(convolution: Convolution, draft_tokens: int) -> tuple[int, int]:
    """The shape of a convolution's state. A draft that is rejected must not have overwritten the inputs before it."""
    conv_width, channels = convolution.weight.shape
    return max(1, conv_width - 1 + draft_tokens), channels
