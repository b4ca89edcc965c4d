"""From logits to tokens and log-probabilities, without waiting for the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Draws, Kernels
from lorakeet.kernels.step import upload
from lorakeet.link.plan import Admission, Sampling, Score

# Far from float32's limits, so that no setting turns a logit into infinity or NaN.
EXTREME = 1e30
MASK64 = (1 << 64) - 1


@dataclass(frozen=True)
class Scores:
    """Log-probabilities that may still be on their way from the device."""

    chosen: Tensor  # [n]
    top_ids: Tensor  # [n, k]
    top_logprobs: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: int) -> "Scores":
        top = logprobs.topk(min(alternatives, logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        return cls(*(tensor.to("cpu", non_blocking=True) for tensor in (chosen, top.indices, top.values)))

    def tolist(self) -> list[Score]:
        return list(map(Score, self.chosen.tolist(), self.top_ids.tolist(), self.top_logprobs.tolist()))


def sample(
    kernels: Kernels, logits: Tensor, rows: Rows, targets: Sequence[tuple[int, int]], masks: Mapping[int, bytes]
) -> Tensor:
    """Draws the token of each (row, position). Masks and penalties overwrite `logits`."""
    floats, integers = [], []
    for index, (row, position) in enumerate(targets):
        admission = rows[row]
        sampling = admission.sampling
        if _adjusts_logits(sampling):
            _adjust(logits[index], admission, rows.tokens[row, :position])
        if row in masks:
            _mask(logits[index], masks[row])
        inverse = sampling.temperature and min(max(1 / sampling.temperature, 1 / EXTREME), EXTREME)
        floats.append((inverse, sampling.top_p, math.log(sampling.min_p) if sampling.min_p else -math.inf))
        key = _draw_key(sampling.seed, position) if inverse else 0
        integers.append((min(sampling.top_k, logits.shape[1]), key & 0xFFFFFFFF, key >> 32))
    signed = np.array(integers, np.uint32).view(np.int32)
    draws = Draws(upload(floats, np.float32, logits.device), upload(signed, np.int32, logits.device))
    return kernels.sample(logits, draws)


def _draw_key(seed: int, position: int) -> int:
    """Depends on nothing else, so batching, preemption and replay leave a draw as it was."""
    return _splitmix(_splitmix(seed) + position)


def _splitmix(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) & MASK64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & MASK64
    state = (state ^ state >> 27) * 0x94D049BB133111EB & MASK64
    return state ^ state >> 31


def _mask(logits: Tensor, bits: bytes) -> None:
    """A constraint outranks `min_tokens` and bans: if they leave nothing, any token that it allows will do."""
    unpacked = np.unpackbits(np.frombuffer(bits, np.uint8), count=len(logits), bitorder="little")
    allowed = upload(unpacked.view(np.bool_), np.bool_, logits.device)
    masked = logits.where(allowed, -math.inf)
    logits.copy_(masked.where(masked.max() != -math.inf, allowed.log()))


def _adjusts_logits(sampling: Sampling) -> bool:
    penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalties or sampling.logit_bias or sampling.min_tokens)


def _adjust(logits: Tensor, admission: Admission, history: Tensor) -> None:
    """The repetition penalty counts the prompt, as transformers' does. The other two count only the output."""
    sampling, output = admission.sampling, history[admission.prompt_length :]

    def revise(ids: Tensor, values: Tensor) -> None:
        logits[ids] = values.clamp(-EXTREME, EXTREME).where(logits[ids] != -math.inf, -math.inf)

    if sampling.logit_bias:
        ids = upload(list(sampling.logit_bias), np.int64, logits.device)
        revise(ids, logits[ids] + upload(list(sampling.logit_bias.values()), np.float32, logits.device))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = output if admission.embeddings else history
        values = logits[seen]
        revise(seen, torch.where(values > 0, values / penalty, values * penalty))
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = torch.zeros_like(logits).index_add_(0, output, logits.new_ones(len(output)))
        revise(output, logits[output] - sampling.presence_penalty - sampling.frequency_penalty * counts[output])
    if len(output) < sampling.min_tokens:
        logits.index_fill_(0, upload(list(sampling.stop_token_ids), np.int64, logits.device), -math.inf)
