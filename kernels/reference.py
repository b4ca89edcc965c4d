"""The definition of every operation, in plain torch and float32 arithmetic."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.interface import (
    FP8_CACHE,
    NO_TOKEN,
    Activation,
    Convolution,
    Draws,
    Heads,
    Kernels,
    Norm,
    Slices,
    Weight,
)
from lorakeet.kernels.pool import Field
from lorakeet.kernels.quantized import Code, narrow_to_fp8, widen_values
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        matrix = self.lookup(weight, torch.arange(weight.outputs, device=self.device))
        bias = None if weight.bias is None else weight.bias.float()
        y = functional.linear(weight.scaling.ordered(x) if weight.scaling else x, matrix, bias)
        pool = segments.pool
        for first, count, slot in segments.tiles.tolist():
            inputs = x[first : first + count]
            for part, out in enumerate(y[first : first + count].tensor_split(_ends(slices), 1), slices.first_part):
                entry, width = pool.directory[slot, part].tolist(), out.shape[1]
                if rank := entry[Field.RANK]:
                    a = pool.read(slot, entry[Field.A], rank, weight.inputs)
                    b = pool.read(slot, entry[Field.B], rank, width)
                    out += inputs @ a.T @ b * pool.directory[slot, part, Field.SCALE].view(torch.float32)
                if entry[Field.DENSE]:
                    out += inputs @ pool.read(slot, entry[Field.DENSE], width, weight.inputs).T
                if entry[Field.GAIN]:
                    out *= 1 + pool.read(slot, entry[Field.GAIN], 1, width)
                if entry[Field.SHIFT]:
                    out += pool.read(slot, entry[Field.SHIFT], 1, width)
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        if update is not None:
            residual += update
        self.norm_heads(y := residual.clone(), norm, segments)
        return y

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        heads = x.unflatten(1, (-1, len(norm.weight)))
        if norm.bias is not None:
            heads -= heads.mean(2, keepdim=True)
        heads *= torch.rsqrt(heads.square().mean(2, keepdim=True) + norm.eps)
        heads *= _adapted(norm.weight[None], norm.part, Field.DENSE, segments)
        if norm.bias is not None:
            heads += _adapted(norm.bias[None], norm.part, Field.SHIFT, segments)

    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return self.activate(gate, activation, segments) * up

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        match activation:
            case Activation.SILU:
                return functional.silu(x)
            case Activation.GELU:
                return functional.gelu(x)
            case Activation.GELU_TANH:
                return functional.gelu(x, approximate="tanh")

    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        b, c, x = bcx.chunk(3, dim=1)
        weights, y = _adapted(convolution.weight, convolution.part, Field.DENSE, step.segments), torch.zeros_like(x)
        for token, (row, position) in enumerate(zip(step.rows.tolist(), step.positions.tolist(), strict=True)):
            for back in range(min(position + 1, len(convolution.weight)))[::-1]:
                page, offset = divmod(position - back, PAGE_TOKENS)
                kept = state[step.page_table[row, page], offset % state.shape[1]]
                if not back:
                    kept.copy_(b[token] * x[token])
                y[token] += weights[token, -1 - back] * kept
        if convolution.bias is not None:
            y += _adapted(convolution.bias[None], convolution.part, Field.SHIFT, step.segments)[:, 0]
        return c * y

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        kv_heads, fp8 = cache.shape[1], cache.dtype == FP8_CACHE
        q, k, v = qkv.view(len(qkv), -1, heads.dim).split([heads.count, kv_heads, kv_heads], dim=1)
        if heads.rope is not None:
            q = _rotate(q, step.ropes[heads.rope])
            k = _rotate(k, step.ropes[heads.rope])
        kv = torch.stack([k, v], dim=2)
        scales = 1 if heads.kv_scales is None else heads.kv_scales.T[:, :, None]
        pages = step.page_table[step.rows, step.positions // PAGE_TOKENS]
        cache[pages, :, :, step.positions % PAGE_TOKENS] = narrow_to_fp8(kv / scales) if fp8 else kv.to(cache.dtype)

        out = torch.empty_like(q)
        for first, count, row, position, length in step.blocks.tolist():
            seen = torch.arange(length, device=self.device)
            stored = cache[step.page_table[row, seen // PAGE_TOKENS], :, :, seen % PAGE_TOKENS]
            stored = widen_values(stored, Code.FP8) * scales if fp8 else stored.float()
            keys, values = stored.repeat_interleave(heads.count // kv_heads, dim=1).unbind(2)
            scores = torch.einsum("qhd,khd->hqk", q[first : first + count], keys) * heads.scale
            if heads.softcap is not None:
                scores = heads.softcap * torch.tanh(scores / heads.softcap)
            distance = seen - seen[position : position + count, None]
            scores.masked_fill_((distance > heads.ahead) | (distance < -heads.behind), -math.inf)
            out[first : first + count] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return out.flatten(1)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """The Gumbel-max trick, with noise that is a pure function of the key and the token."""
        best, inverse_temperature = logits.amax(1, keepdim=True), draws.floats[:, :1]
        scaled = (logits - best) * inverse_temperature
        noisy = (scaled + _gumbel_noise(draws, logits.shape[1])).where(scaled >= lowest_kept(scaled, draws), -math.inf)
        tokens = noisy.where(inverse_temperature > 0, logits).argmax(1)
        return tokens.where(best[:, 0].isfinite(), NO_TOKEN).int()


def lowest_kept(scaled: Tensor, draws: Draws) -> Tensor:
    """[n, 1]: the least value that survives top-k, then top-p, then min-p. Each row's maximum is 0."""
    top_p, log_min_p, top_k = draws.floats[:, 1:2], draws.floats[:, 2:], draws.integers[:, :1].long()
    ordered = scaled.sort(descending=True).values
    width = scaled.shape[1]
    ordered = ordered.where(ordered >= ordered.gather(1, top_k.where(top_k > 0, width).clamp(max=width) - 1), -math.inf)
    shares = ordered.softmax(1)
    kept = ((shares.cumsum(1) - shares < top_p) | (top_p >= 1)) & (ordered > -math.inf)
    return ordered.where(kept, 0).amin(1, keepdim=True).maximum(log_min_p)


def _gumbel_noise(draws: Draws, width: int) -> Tensor:
    keys = draws.integers[:, 1:].long() & 0xFFFFFFFF
    bits = _mix(_mix(torch.arange(width, device=keys.device) ^ keys[:, :1]) ^ keys[:, 1:])
    return -torch.log(-torch.log(((bits >> 9).float() + 0.5) / 2**23))


def _mix(bits: Tensor) -> Tensor:
    """A 32-bit hash, with MurmurHash3's finalising constants."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    half = rope.shape[1] // 2
    (cos, sin), (low, high, rest) = rope[:, None].tensor_split([half], -1), x.tensor_split([half, 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _adapted(base: Tensor, part: int, field: Field, segments: Segments) -> Tensor:
    """[tokens, vectors, width]: `base` plus each token's adapter's change to it."""
    values = base.repeat(len(segments.slots), 1, 1)
    for first, count, slot in segments.tiles.tolist():
        if address := int(segments.pool.directory[slot, part, field]):
            values[first : first + count] += segments.pool.read(slot, address, base.shape[0], base.shape[1])
    return values


def _ends(slices: Slices) -> list[int]:
    return [sum(slices.widths[:index]) for index in range(1, len(slices.widths))]
