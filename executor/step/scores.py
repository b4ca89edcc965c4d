"""The log-probabilities of chosen tokens and of their likeliest alternatives."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.kernels.interface import Draws
from lorakeet.kernels.reference import lowest_kept
from lorakeet.link.plan import Score

SORTED_AT_ONCE = 16  # rows of logits, each of which then takes several times its own memory


@dataclass(frozen=True)
class Scores:
    """The scores of n tokens with k alternatives each. The tensors may still be on their way from the device."""

    chosen: Tensor  # [n]
    top_ids: Tensor  # [n, k]
    top_logprobs: Tensor  # [n, k]

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: int) -> "Scores":
        """Picks the scores of `tokens` from `logprobs`, which has one row over the whole vocabulary for each."""
        vocab_size = logprobs.shape[1]
        top = logprobs.topk(min(alternatives, vocab_size))
        columns = tokens.clamp(min=0).long()  # A failed draw is negative.
        chosen = logprobs.gather(1, columns[:, None])[:, 0]
        return cls(
            chosen=chosen.to("cpu", non_blocking=True),
            top_ids=top.indices.to("cpu", non_blocking=True),
            top_logprobs=top.values.to("cpu", non_blocking=True),
        )

    def tolist(self) -> list[Score]:
        """Reads the scores. The device must have finished the step."""
        per_token = zip(self.chosen.tolist(), self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True)
        return [Score(logprob, top_ids, top_logprobs) for logprob, top_ids, top_logprobs in per_token]


def to_sampled_logprobs(logits: Tensor, draws: Draws, tokens: Tensor) -> Tensor:
    """Turns adjusted logits, in place, into the distribution that `tokens` came from. Greedy rows are not scaled."""
    for first in range(0, len(logits), SORTED_AT_ONCE):
        rows = slice(first, first + SORTED_AT_ONCE)
        part = Draws(draws.floats[rows], draws.integers[rows])
        inverse_temperature = part.floats[:, :1]
        is_random = inverse_temperature > 0
        scaled = (logits[rows] - logits[rows].amax(1, keepdim=True)) * torch.where(is_random, inverse_temperature, 1)

        _, _, log_min_p = part.floats.split(1, dim=1)
        lowest = lowest_kept(scaled, part) if draws.any_cutoff else log_min_p
        # The kernel that drew a token may have rounded its cut-off differently.
        lowest = torch.minimum(lowest, scaled.gather(1, tokens[rows, None].clamp(min=0).long()))
        logits[rows] = scaled.masked_fill(is_random & (scaled < lowest), -math.inf).log_softmax(1)
    return logits
