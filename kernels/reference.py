"""The definition of every operation, in plain torch and float32 arithmetic."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels import reference_mixture
from lorakeet.kernels.interface import (
    BANNED,
    EXTREME,
    FP8_CACHE,
    LAST_RESORT,
    LENGTH_EPS,
    NO_TOKEN,
    Activation,
    Adjustment,
    Adjustments,
    Convolution,
    DeltaRule,
    Draws,
    Heads,
    Norm,
    Slices,
    TokenMasks,
    Weight,
)
from lorakeet.kernels.mixture import Mixture, Stack
from lorakeet.kernels.pool import Field, PagedPool
from lorakeet.kernels.quantized import Code, narrow_to_fp8, widen_values
from lorakeet.kernels.row_major import RowMajorKernels, RowMajorStack
from lorakeet.kernels.step import PAGE_TOKENS, QueryBlock, RowSpan, Segments, Step

LOW_32_BITS = 0xFFFFFFFF
UNIFORM_BITS = 23  # of a hash, that make a uniform number. With a half added, they are still exact in float32.


class ReferenceKernels(RowMajorKernels):
    """Slow kernels that run on any device."""

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        y = self._base_product(x, weight)
        for first, count, slot in segments.tiles.tolist():
            tokens = slice(first, first + count)
            outputs = y[tokens].split(list(slices.widths), dim=1)
            for module, output in enumerate(outputs, start=slices.first_module):
                output.copy_(
                    _with_adapter(x[tokens], output, segments.pool, slot, segments.pool.directory[slot, module])
                )
        return y

    def mix_experts(self, x: Tensor, logits: Tensor, mixture: Mixture, segments: Segments) -> Tensor:
        experts, weights = reference_mixture.route(logits, mixture)
        y = torch.zeros_like(x)
        for expert in range(mixture.gate.count):
            tokens, places = (experts == mixture.first_expert + expert).nonzero(as_tuple=True)
            product = partial(self._expert_product, expert=expert, slots=segments.slots[tokens], pool=segments.pool)
            gate = product(x[tokens], mixture.gate)
            up = product(x[tokens], mixture.up)
            output = product(reference_mixture.activate(gate, up, mixture.clamp), mixture.down)
            y.index_add_(0, tokens, output * weights[tokens, places, None])
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        if update is not None:
            residual += update
        y = residual.clone()
        self.norm_heads(y, norm, segments)
        return y

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        heads = x.unflatten(1, (-1, len(norm.weight)))
        if norm.bias is not None:
            heads -= heads.mean(2, keepdim=True)
        heads *= torch.rsqrt(heads.square().mean(2, keepdim=True) + norm.eps)
        heads *= _adapted(norm.weight[None], norm.module, Field.DENSE, segments)
        if norm.bias is not None:
            heads += _adapted(norm.bias[None], norm.module, Field.SHIFT, segments)

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        match activation:
            case Activation.SILU:
                return functional.silu(x)
            case Activation.GELU:
                return functional.gelu(x)
            case Activation.GELU_TANH:
                return functional.gelu(x, approximate="tanh")
            case Activation.SIGMOID:
                return x.sigmoid()

    def gate(self, x: Tensor, gate: Tensor, activation: Activation, segments: Segments) -> Tensor:
        return self.activate(gate, activation, segments) * x

    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        b, c, x = bcx.chunk(3, dim=1)
        weights = _adapted(convolution.weight, convolution.module, Field.DENSE, step.segments)
        conv_width = len(convolution.weight)
        y = torch.zeros_like(x)
        for token, (row, position) in enumerate(zip(step.rows.tolist(), step.positions.tolist(), strict=True)):
            pages = step.page_table[row]
            reach = min(position, conv_width - 1)
            for back in range(reach, 0, -1):
                y[token] += weights[token, -1 - back] * _kept_input(state, pages, position - back)
            # This token may take the place of the oldest one, so it is written last.
            newest = _kept_input(state, pages, position)
            newest.copy_(b[token] * x[token])
            y[token] += weights[token, -1] * newest
        if convolution.bias is not None:
            y += _adapted(convolution.bias[None], convolution.module, Field.SHIFT, step.segments)[:, 0]
        return c * y

    def causal_conv(self, x: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        weights = _adapted(convolution.weight, convolution.module, Field.DENSE, step.segments)
        conv_width = len(convolution.weight)
        y = weights[:, -1] * x
        for span in map(RowSpan._make, step.spans.tolist()):
            ring = state[int(step.page_table[span.row, 0])]
            for offset in range(span.tokens):
                token = span.first + offset
                position = span.position + offset
                for back in range(1, min(position + 1, conv_width)):
                    y[token] += weights[token, -1 - back] * ring[(position - back) % len(ring)]
                ring[position % len(ring)] = x[token]
        return functional.silu(y)

    def delta_rule(self, qkv: Tensor, gates: Tensor, state: Tensor, rule: DeltaRule, step: Step) -> Tensor:
        queries, inputs = _delta_inputs(qkv, gates, rule, step.segments)
        y = qkv.new_empty(len(qkv), rule.value_heads, rule.value_dim)
        for span in map(RowSpan._make, step.spans.tolist()):
            tokens = slice(span.first, span.first + span.tokens)
            own_state = state[int(step.page_table[span.row, 0])]
            y[tokens] = _recur(queries[tokens], inputs[tokens], own_state, rule, span)
        return y.flatten(1)

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        q, kv = qkv.unflatten(1, (-1, heads.dim)).tensor_split([heads.count], dim=1)
        rope = None if heads.rope is None else step.ropes[heads.rope]
        q = _rotate(q, rope).contiguous()  # torch's products round differently for different strides.
        if heads.stores:
            k, v = kv.chunk(2, dim=1)
            _write_cache(cache, torch.stack([_rotate(k, rope), v], dim=2), heads, step)

        y = torch.empty_like(q)
        for block in map(QueryBlock._make, step.blocks.tolist()):
            tokens = slice(block.first, block.first + block.tokens)
            first_seen = max(0, block.position - heads.behind)
            seen = torch.arange(first_seen, block.length, device=self.device)
            history = _read_cache(cache, step.page_table[block.row], seen, heads)
            y[tokens] = _attend(q[tokens], history, heads, block.position - first_seen)
        return y.flatten(1)

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        records = map(Adjustment._make, adjustments.records.tolist())
        for record, (repetition, presence, frequency) in zip(records, adjustments.penalties, strict=True):
            own = logits[record.draw]
            listed = adjustments.listed[record.first_listed :]
            biased, bias_bits = listed[: record.biased].unbind(1)
            _replace(own, biased, own[biased] + bias_bits.view(torch.float32))

            history = adjustments.histories[record.row, : record.end]
            if repetition != 1:
                seen = history[record.first_seen :]
                _replace(own, seen, torch.where(own[seen] > 0, own[seen] / repetition, own[seen] * repetition))
            output, counts = history[record.first_output :].unique(return_counts=True)
            _replace(own, output, own[output] - presence - frequency * counts)

            own[listed[record.biased : record.biased + record.banned, 0]] = BANNED

    def mask(self, logits: Tensor, masks: TokenMasks) -> Tensor:
        tokens = torch.arange(logits.shape[1], device=logits.device)
        is_allowed = (masks.bits[:, tokens // 8] >> (tokens % 8)) & 1 == 1
        # Adding the ban keeps a NaN, so that its row still fails.
        logits[masks.draws] = logits[masks.draws].clamp(min=LAST_RESORT) + torch.where(is_allowed, 0, BANNED)
        return logits

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Draws by the Gumbel-max trick, with noise that is a pure function of the key and the token."""
        best = logits.amax(1, keepdim=True)
        inverse_temperature = draws.floats[:, :1]
        scaled = (logits - best) * inverse_temperature
        noisy = scaled + _gumbel_noise(draws, logits.shape[1])
        candidates = torch.where(scaled >= lowest_kept(scaled, draws), noisy, -math.inf)
        tokens = torch.where(inverse_temperature > 0, candidates, logits).argmax(1)
        return torch.where(best[:, 0].isfinite(), tokens, NO_TOKEN).int()

    def _base_product(self, x: Tensor, weight: Weight) -> Tensor:
        matrix = self.lookup(weight, torch.arange(weight.outputs, device=self.device))
        bias = None if weight.bias is None else weight.bias.float()
        ordered = x if weight.scaling is None else weight.scaling.ordered(x)
        return functional.linear(ordered, matrix, bias)

    def _expert_product(self, x: Tensor, stack: Stack, *, expert: int, slots: Tensor, pool: PagedPool) -> Tensor:
        assert isinstance(stack, RowMajorStack)
        y = self._base_product(x, stack.expert(expert))
        for slot in set(slots.tolist()):
            own = slots == slot
            y[own] = _with_adapter(x[own], y[own], pool, slot, pool.expert_entry(slot, stack.module, expert))
        return y


def _with_adapter(x: Tensor, y: Tensor, pool: PagedPool, slot: int, fields: Tensor) -> Tensor:
    """Returns one module's base product `y` as the formula in pool.py changes it. `fields` is the module's entry."""
    entry = fields.tolist()
    inputs = x.shape[1]
    outputs = y.shape[1]
    rank = entry[Field.RANK]
    if rank:
        a = pool.read(slot, entry[Field.A], vectors=rank, width=inputs)
        b = pool.read(slot, entry[Field.B], vectors=rank, width=outputs)
        scale = fields[Field.SCALE].view(torch.float32)
        y = y + (x @ a.T @ b) * scale
    if entry[Field.DENSE]:
        y = y + x @ pool.read(slot, entry[Field.DENSE], vectors=outputs, width=inputs).T
    if entry[Field.GAIN]:
        y = y * (1 + pool.read(slot, entry[Field.GAIN], vectors=1, width=outputs))
    if entry[Field.SHIFT]:
        y = y + pool.read(slot, entry[Field.SHIFT], vectors=1, width=outputs)
    return y


def _adapted(base: Tensor, module: int | None, field: Field, segments: Segments) -> Tensor:
    """Returns [tokens, vectors, width]: `base` plus each token's adapter's change to it."""
    vectors, width = base.shape
    values = base.repeat(len(segments.slots), 1, 1)
    if module is None:
        return values
    for first, count, slot in segments.tiles.tolist():
        address = int(segments.pool.directory[slot, module, field])
        if address:
            values[first : first + count] += segments.pool.read(slot, address, vectors, width)
    return values


def _kept_input(state: Tensor, pages: Tensor, position: int) -> Tensor:
    """Returns a view of the place where a convolution's state keeps one position of a row."""
    page, offset = divmod(position, PAGE_TOKENS)
    return state[pages[page], offset % state.shape[1]]


def _delta_inputs(qkv: Tensor, gates: Tensor, rule: DeltaRule, segments: Segments) -> tuple[Tensor, Tensor]:
    """Returns q, and then k, v, g and beta side by side. Both are [tokens, value heads, width]."""
    qk, v = qkv.tensor_split([2 * rule.key_heads * rule.key_dim], dim=1)
    qk = qk.unflatten(1, (-1, rule.key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + LENGTH_EPS)
    q, k = qk.repeat_interleave(rule.value_heads // rule.key_heads, dim=1).chunk(2, dim=1)
    v = v.unflatten(1, (-1, rule.value_dim))

    b, a = gates.chunk(2, dim=1)
    decay_log = _adapted(rule.decay_log[None], rule.decay_module, Field.DENSE, segments)[:, 0]
    step_bias = _adapted(rule.step_bias[None], rule.step_bias_module, Field.DENSE, segments)[:, 0]
    g = -decay_log.exp() * functional.softplus(a + step_bias)
    beta = b.sigmoid()
    return q / math.sqrt(rule.key_dim), torch.cat([k, v, g[..., None], beta[..., None]], dim=2)


def _recur(queries: Tensor, inputs: Tensor, state: Tensor, rule: DeltaRule, span: RowSpan) -> Tensor:
    """Runs the delta rule over one span, and updates its row's state. Returns [tokens, value heads, value_dim]."""
    matrix_size = rule.key_dim * rule.value_dim
    kept_matrices = state[:, :matrix_size].unflatten(1, (rule.key_dim, rule.value_dim))
    kept_guesses = state[:, matrix_size:].unflatten(1, (rule.draft_tokens, rule.guess_size)).transpose(0, 1)
    if span.position == 0:
        kept_matrices.zero_()
    for guess in kept_guesses[: span.accepted]:
        kept_matrices.copy_(_take_in(kept_matrices, guess, rule))

    certain = span.tokens - span.drafted
    kept_guesses[: span.drafted] = inputs[certain:]
    matrices = kept_matrices
    outputs = []
    for token in range(span.tokens):
        matrices = _take_in(matrices, inputs[token], rule)
        outputs.append(torch.einsum("hk,hkv->hv", queries[token], matrices))
        if token == certain - 1:
            kept_matrices.copy_(matrices)
    return torch.stack(outputs)


def _take_in(matrices: Tensor, inputs: Tensor, rule: DeltaRule) -> Tensor:
    """Returns the matrices [value heads, key_dim, value_dim] after one more token."""
    k, v, g, beta = torch.split(inputs, [rule.key_dim, rule.value_dim, 1, 1], dim=1)
    decayed = matrices * g.exp()[..., None]
    correction = beta * (v - torch.einsum("hk,hkv->hv", k, decayed))
    return decayed + k[:, :, None] * correction[:, None, :]


def _rotate(x: Tensor, rope: Tensor | None) -> Tensor:
    """Applies RoPE to the first values of each head of `x`, which is [tokens, heads, dim]."""
    if rope is None:
        return x
    pairs = rope.shape[1] // 2
    cos, sin = rope[:, None].tensor_split([pairs], dim=-1)
    low, high, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _write_cache(cache: Tensor, kv: Tensor, heads: Heads, step: Step) -> None:
    """Stores `kv`, which is [tokens, KV heads, 2, dim]."""
    pages = step.page_table[step.rows, step.positions // PAGE_TOKENS]
    offsets = step.positions % PAGE_TOKENS
    if cache.dtype == FP8_CACHE:
        cache[pages, :, :, offsets] = narrow_to_fp8(kv / _fp8_scales(heads))
    else:
        cache[pages, :, :, offsets] = kv.to(cache.dtype)


def _read_cache(cache: Tensor, pages: Tensor, positions: Tensor, heads: Heads) -> Tensor:
    """Returns one row's keys and values, as float32 [positions, KV heads, 2, dim]."""
    stored = cache[pages[positions // PAGE_TOKENS], :, :, positions % PAGE_TOKENS]
    if cache.dtype == FP8_CACHE:
        return widen_values(stored, Code.FP8) * _fp8_scales(heads)
    return stored.float()


def _fp8_scales(heads: Heads) -> Tensor | float:
    if heads.kv_scales is None:
        return 1.0
    return heads.kv_scales.T[:, :, None]


def _attend(q: Tensor, history: Tensor, heads: Heads, first_position: int) -> Tensor:
    """Returns [tokens, heads, dim] for the queries of consecutive tokens. Positions count from `history`'s start."""
    group = heads.count // history.shape[1]
    keys, values = history.repeat_interleave(group, dim=1).unbind(2)
    scores = torch.einsum("qhd,khd->hqk", q, keys) * heads.scale
    if heads.softcap is not None:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)

    key_positions = torch.arange(len(history), device=q.device)
    query_positions = key_positions[first_position : first_position + len(q)]
    distance = key_positions - query_positions[:, None]
    hidden = (distance > heads.ahead) | (distance < -heads.behind)
    scores.masked_fill_(hidden, -math.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    weights = scores.softmax(-1)[:, :, : len(history)]
    return torch.einsum("hqk,khd->qhd", weights, values)


def _replace(logits: Tensor, tokens: Tensor, values: Tensor) -> None:
    """Sets the logits of `tokens` to `values`, kept finite. A token that was banned stays banned."""
    is_allowed = logits[tokens] != BANNED
    logits[tokens] = torch.where(is_allowed, values.clamp(-EXTREME, EXTREME), BANNED)


def lowest_kept(scaled: Tensor, draws: Draws) -> Tensor:
    """Returns [n, 1]: the least value that survives top-k, then top-p, then min-p. Each row's maximum is 0."""
    _, top_p, log_min_p = draws.floats.split(1, dim=1)
    top_k = draws.integers[:, :1].long()
    width = scaled.shape[1]
    ordered = scaled.sort(descending=True).values

    kept_count = torch.where(top_k > 0, top_k, width).clamp(max=width)
    kth_value = ordered.gather(1, kept_count - 1)
    ordered = torch.where(ordered >= kth_value, ordered, -math.inf)

    shares = ordered.softmax(1)
    share_before = shares.cumsum(1) - shares
    within_top_p = (share_before < top_p) | (top_p >= 1)
    kept = within_top_p & (ordered > -math.inf)
    lowest = torch.where(kept, ordered, 0).amin(1, keepdim=True)
    return torch.maximum(lowest, log_min_p)


def _gumbel_noise(draws: Draws, width: int) -> Tensor:
    keys = draws.integers[:, 1:].long() & LOW_32_BITS
    first_key, second_key = keys.split(1, dim=1)
    tokens = torch.arange(width, device=keys.device)
    bits = _mix(_mix(tokens ^ first_key) ^ second_key)
    top_bits = bits >> (32 - UNIFORM_BITS)
    uniform = (top_bits.float() + 0.5) / 2**UNIFORM_BITS
    return -torch.log(-torch.log(uniform))


def _mix(bits: Tensor) -> Tensor:
    """A 32-bit hash, with MurmurHash3's finalising constants."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & LOW_32_BITS
    return bits ^ (bits >> 16)
