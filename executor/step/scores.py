"""The log-probabilities of chosen tokens and of their likeliest alternatives."""

from dataclasses import dataclass

from torch import Tensor

from lorakeet.link.plan import Score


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
