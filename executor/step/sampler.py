"""Draws tokens from logits, without waiting for the device."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Draws, Kernels
from lorakeet.kernels.step import upload
from lorakeet.link.plan import Admission, Sampling

# Far from float32's limits, so that no setting turns a logit into infinity or NaN.
EXTREME = 1e30
BANNED = -math.inf
LAST_RESORT = -1e38  # At any temperature, a token with this logit is drawn only if no other has more.
LOW_32_BITS = (1 << 32) - 1
LOW_64_BITS = (1 << 64) - 1


def sample(
    kernels: Kernels, logits: Tensor, rows: Rows, targets: Sequence[tuple[int, int]], masks: Mapping[int, bytes]
) -> Tensor:
    """Draws a token for each (row, position) in `targets`, from its row of `logits`, which this may overwrite."""
    for index, (row, position) in enumerate(targets):
        admission = rows[row]
        if _adjusts_logits(admission.sampling):
            _adjust(logits[index], admission, history=rows.tokens[row, :position])
    if masks:
        _apply_masks(logits, {index: masks[row] for index, (row, _) in enumerate(targets) if row in masks})
    draws = _describe_draws(rows, targets, vocab_size=logits.shape[1], device=logits.device)
    return kernels.sample(logits, draws)


def _describe_draws(rows: Rows, targets: Sequence[tuple[int, int]], vocab_size: int, device: torch.device) -> Draws:
    """Puts each draw's settings and random key on the device, in the layout that the kernels read."""
    floats = []
    integers = []
    for row, position in targets:
        sampling = rows[row].sampling
        if sampling.temperature == 0:  # A greedy draw needs no randomness.
            inverse_temperature = 0.0
            key = 0
        else:
            inverse_temperature = min(max(1 / sampling.temperature, 1 / EXTREME), EXTREME)
            key = _draw_key(sampling.seed, position)
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        top_k = min(sampling.top_k, vocab_size)
        floats.append((inverse_temperature, sampling.top_p, log_min_p))
        integers.append((top_k, key & LOW_32_BITS, key >> 32))

    signed_integers = np.array(integers, np.uint32).view(np.int32)
    return Draws(floats=upload(floats, np.float32, device), integers=upload(signed_integers, np.int32, device))


def _draw_key(seed: int, position: int) -> int:
    """Returns a draw's random key. It depends on nothing else, so batching, preemption and replay change no draw."""
    return _splitmix64(_splitmix64(seed) + position)


def _splitmix64(state: int) -> int:
    """Scrambles 64 bits, as one step of the SplitMix64 generator does."""
    state = (state + 0x9E3779B97F4A7C15) & LOW_64_BITS
    state ^= state >> 30
    state = (state * 0xBF58476D1CE4E5B9) & LOW_64_BITS
    state ^= state >> 27
    state = (state * 0x94D049BB133111EB) & LOW_64_BITS
    return state ^ (state >> 31)


def _apply_masks(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """Bans every token that a constraint does not allow. `masks` has a bit for each token, by row of `logits`."""
    # A constraint outranks `min_tokens` and the request's bans: if they leave no token, any allowed one will do.
    floors = [[LAST_RESORT if index in masks else BANNED] for index in range(len(logits))]
    logits.clamp_(min=upload(floors, np.float32, logits.device))

    bans = _unpack_bans(masks.values(), vocab_size=logits.shape[1], device=logits.device)
    logits.index_add_(0, upload(list(masks), np.int64, logits.device), bans)


def _unpack_bans(masks: Iterable[bytes], vocab_size: int, device: torch.device) -> Tensor:
    """Returns a row for each mask, with 0 for an allowed token and minus infinity for the rest."""
    width = math.ceil(vocab_size / 8)
    # A mask is shorter than the logits if another row's adapter adds tokens.
    packed = [np.frombuffer(bits.ljust(width, b"\0"), np.uint8, count=width) for bits in masks]
    bans = functional.embedding(upload(packed, np.int32, device), _bans_by_byte(device))
    return bans.flatten(1)[:, :vocab_size]


@cache
def _bans_by_byte(device: torch.device) -> Tensor:
    """Returns the eight bans that each value of a mask's byte stands for."""
    values = np.arange(256, dtype=np.uint8)
    allowed = np.unpackbits(values[:, None], axis=1, bitorder="little")
    return upload(np.where(allowed, 0, BANNED), np.float32, device)


def _adjusts_logits(sampling: Sampling) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.repetition_penalty != 1
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.min_tokens
    )


def _adjust(logits: Tensor, admission: Admission, history: Tensor) -> None:
    """Applies a request's bias, penalties and `min_tokens` to one row of logits. `history` is its tokens so far."""
    sampling = admission.sampling
    output = history[admission.prompt_length :]

    if sampling.logit_bias:
        _add_bias(logits, sampling.logit_bias)
    if sampling.repetition_penalty != 1:
        # This penalty counts the prompt too, as transformers' does. A prompt of embeddings has no tokens to count.
        seen = output if admission.embeddings else history
        _penalize_repetition(logits, seen, sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        _penalize_presence_and_frequency(logits, output, sampling)
    if len(output) < sampling.min_tokens:
        stop_tokens = upload(list(sampling.stop_token_ids), np.int64, logits.device)
        logits.index_fill_(0, stop_tokens, BANNED)


def _add_bias(logits: Tensor, logit_bias: Mapping[int, float]) -> None:
    tokens = upload(list(logit_bias), np.int64, logits.device)
    biases = upload(list(logit_bias.values()), np.float32, logits.device)
    _replace(logits, tokens, logits[tokens] + biases)


def _penalize_repetition(logits: Tensor, seen: Tensor, penalty: float) -> None:
    values = logits[seen]
    _replace(logits, seen, torch.where(values > 0, values / penalty, values * penalty))


def _penalize_presence_and_frequency(logits: Tensor, output: Tensor, sampling: Sampling) -> None:
    counts = torch.zeros_like(logits)
    counts.index_add_(0, output, logits.new_ones(len(output)))
    penalized = logits[output] - sampling.presence_penalty - sampling.frequency_penalty * counts[output]
    _replace(logits, output, penalized)


def _replace(logits: Tensor, tokens: Tensor, values: Tensor) -> None:
    """Sets the logits of `tokens` to `values`, kept finite. A token that was banned stays banned."""
    is_allowed = logits[tokens] != BANNED
    logits[tokens] = torch.where(is_allowed, values.clamp(-EXTREME, EXTREME), BANNED)
