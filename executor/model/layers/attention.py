"""Runs attention."""

from dataclasses import replace

import torch
from torch import Tensor

from lorakeet.executor.model.layers.basics import Branch, Linear, Norm, Pass
from lorakeet.executor.model.state import PagedState
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels import interface
from lorakeet.kernels.interface import UNLIMITED, Activation, Heads
from lorakeet.kernels.step import Step
from lorakeet.models import parts
from lorakeet.models.modules import Scope


class Attention(Branch):
    """Its first product gives, side by side: any gates, q, and whichever of k and v the layer computes."""

    def __init__(self, weights: Weights, part: parts.Attention, scope: Scope) -> None:
        super().__init__(weights)
        self._part = part
        self._qkv = Linear(weights, part.qkv(scope))
        self._output = Linear(weights, part.output(scope))

        heads = part.heads.of_one_rank(weights.shard.size if scope.sharded else 1)
        self._q_width = heads.query * heads.dim
        self._kv_width = heads.kv * heads.dim
        self._load_norms(weights, part, scope)

        tables = weights.architecture.position_tables
        rope = tables.index(part.rope) if part.rope else None
        self._query_scale = tables.index(part.query_scale) if part.query_scale else None

        self._sharing = weights.shard.kv_sharing(part, scope)
        sinks = part.sinks(scope)
        self._heads = replace(
            kernel_heads(part, rope),
            count=heads.query,
            sinks=weights.vector(sinks) if sinks else None,
            kv_scales=weights.kv_scales(part, self._sharing.cache_name),
            stores=self._sharing.stores,
        )
        if self._sharing.stores:
            shape = self._kernels.kv_page_shape(heads.kv, heads.dim)
            window = part.window if part.causal else None
            self.states[self._sharing.cache_name] = PagedState(shape, weights.kv_dtype, window)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        step = current.step
        qkv = self._qkv(x, step)
        gates = None
        if self._part.gated:
            gates = qkv[:, : self._q_width]
            qkv = qkv[:, self._q_width :]
        if self._part.kv_source is None:
            qkv = self._with_own_kv(qkv, current)
        elif self._sharing.stores:
            qkv = self._kernels.join([qkv, current.side_inputs[self._sharing.cache_name]], step.segments)
        self._prepare_q(qkv[:, : self._q_width], step)

        cache = current.caches[self._sharing.cache_name]
        attended = self._kernels.attention(qkv, cache.pages, self._heads, cache.seen_by(step))
        if gates is not None:
            attended = self._kernels.gate(attended, gates, Activation.SIGMOID, step.segments)
        return self._output(attended, step)

    def _prepare_q(self, q: Tensor, step: Step) -> None:
        if self._q_norm:
            self._q_norm.in_place(q, step)
        if self._query_scale is not None:  # RoPE only turns q, so the scale may come first.
            self._kernels.scale(q, step.ropes[self._query_scale], step.segments)

    def _with_own_kv(self, qkv: Tensor, current: Pass) -> Tensor:
        step = current.step
        if self._part.values_are_keys:
            qkv = self._kernels.join([qkv, qkv[:, self._q_width :]], step.segments)
        kv = qkv[:, self._q_width :]
        if self._k_norm:
            self._k_norm.in_place(kv[:, : self._kv_width], step)
        if self._v_norm:
            self._kernels.norm_heads(kv[:, self._kv_width :], self._v_norm, step.segments)
        if self._sharing.is_read_by_later_stages:
            # A copy, since attention may overwrite its input.
            current.side_inputs[self._sharing.cache_name] = self._kernels.join([kv], step.segments)
        return qkv

    def _load_norms(self, weights: Weights, part: parts.Attention, scope: Scope) -> None:
        self._q_norm: Norm | None = None
        q_module = part.q_norm_module(scope)
        if part.q_norm and q_module:
            self._q_norm = Norm(weights, part.q_norm, q_module)

        self._k_norm: Norm | None = None
        k_module = part.k_norm_module(scope)
        if part.k_norm and k_module:
            self._k_norm = Norm(weights, part.k_norm, k_module)

        self._v_norm: interface.Norm | None = None
        if part.v_norm_eps is not None:
            ones = torch.ones(part.heads.dim, device=self._kernels.device)
            self._v_norm = interface.Norm(ones, bias=None, eps=part.v_norm_eps, module=None)


def kernel_heads(part: parts.Attention, rope: int | None) -> Heads:
    """What the kernels need to know of a whole attention part. `rope` is its table's place in the step."""
    if part.window is None or part.window > UNLIMITED:
        reach = UNLIMITED
    elif part.causal:
        reach = part.window - 1  # A causal window counts the token itself.
    else:
        reach = part.window
    return Heads(
        count=part.heads.query,
        dim=part.heads.dim,
        scale=part.softmax_scale,
        softcap=part.softcap,
        rope=rope,
        behind=reach,
        ahead=0 if part.causal else reach,
    )
