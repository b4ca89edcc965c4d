"""The definition of every operation, in plain torch and float32 arithmetic."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.interface import NO_TOKEN, Draws, Kernels, Slices, Weight
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        y = functional.linear(x, weight.data.float(), None if weight.bias is None else weight.bias.float())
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

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, part: int, segments: Segments
    ) -> Tensor:
        if update is not None:
            residual += update
        weights = weight.repeat(len(residual), 1)
        for first, count, slot in segments.tiles.tolist():
            if address := int(segments.pool.directory[slot, part, Field.DENSE]):
                weights[first : first + count] += segments.pool.read(slot, address, 1, len(weight))
        return residual * torch.rsqrt(residual.square().mean(1, keepdim=True) + eps) * weights

    def swiglu(self, gate_up: Tensor, segments: Segments) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, heads: int, step: Step) -> Tensor:
        _, kv_heads, _, _, head_dim = cache.shape
        q, k, v = qkv.view(len(qkv), -1, head_dim).split([heads, kv_heads, kv_heads], dim=1)
        q, k = _rotate(q, rope[step.positions]), _rotate(k, rope[step.positions])
        pages = step.page_table[step.rows, step.positions // PAGE_TOKENS]
        cache[pages, :, :, step.positions % PAGE_TOKENS] = torch.stack([k, v], dim=2).to(cache.dtype)

        out = torch.empty_like(q)
        for first, count, row, position in step.blocks.tolist():
            seen = torch.arange(position + count, device=self.device)
            stored = cache[step.page_table[row, seen // PAGE_TOKENS], :, :, seen % PAGE_TOKENS]
            keys, values = stored.float().repeat_interleave(heads // kv_heads, dim=1).unbind(2)
            scores = torch.einsum("qhd,khd->hqk", q[first : first + count], keys) / math.sqrt(head_dim)
            scores.masked_fill_(seen > seen[position:, None], -math.inf)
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
    (cos, sin), (low, high) = rope[:, None].chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _ends(slices: Slices) -> list[int]:
    return [sum(slices.widths[:index]) for index in range(1, len(slices.widths))]
