"""How far one adapter's distribution of next tokens is from another's, along the first one's greedy answer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lorakeet.clients import Client, GenerateOptions
from lorakeet.protos import inference_pb2 as pb

ALTERNATIVES = 256  # the most that the server gives for a position
LEAST_REMAINDER = 1e-6  # Below this, the probability of all other tokens is only the rounding of float32.

# A model's own penalties would part its greedy answer from its likeliest tokens. One user keeps to one side of a split.
GREEDY = GenerateOptions(temperature=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, user="compare")

Prompt = str | list[dict[str, Any]]


class Answer(NamedTuple):
    label: str
    text: str
    scores: list[pb.TokenLogprob]
    prompt_scores: list[pb.TokenLogprob]


class Comparison(NamedTuple):
    first: Answer
    second: Answer
    agreed: int  # tokens of the first answer that the second adapter would have chosen too
    divergences: list[float]  # at each of its tokens


def compare_on(client: Client, prompt: Prompt, first: str, second: str, max_tokens: int) -> Comparison:
    scored = GREEDY | GenerateOptions(logprobs=ALTERNATIVES)
    first_answer = _ask(client, prompt, scored | {"adapter": first, "max_tokens": max_tokens})
    second_answer = _ask(client, prompt, GREEDY | {"adapter": second, "max_tokens": max_tokens})

    # The second adapter may have a chat template of its own. Its last score comes as a sampled token's.
    *followed, _ = (score.token_id for score in first_answer.scores)
    tokens = [*client.tokenize(prompt, adapter=second), *followed]
    following = _ask(client, tokens, scored | {"adapter": second, "max_tokens": 1, "prompt_logprobs": True})
    second_scores = [*following.prompt_scores, *following.scores][-len(first_answer.scores) :]

    pairs = list(zip(first_answer.scores, second_scores, strict=True))
    agreed = sum(ours.token_id == theirs.top[0].token_id for ours, theirs in pairs)
    divergences = [kl_divergence(_logprobs(ours), _logprobs(theirs)) for ours, theirs in pairs]
    return Comparison(first_answer, second_answer, agreed, divergences)


def kl_divergence(ours: dict[int, float], theirs: dict[int, float]) -> float:
    """The tokens that either side leaves out count as one, which can only lower the result."""
    shared = ours.keys() & theirs.keys()
    divergence = sum(math.exp(ours[token]) * (ours[token] - theirs[token]) for token in shared)
    our_rest = _remainder(ours[token] for token in shared)
    their_rest = _remainder(theirs[token] for token in shared)
    return max(0.0, divergence + our_rest * math.log(our_rest / their_rest))


def _remainder(logprobs: Iterable[float]) -> float:
    return max(LEAST_REMAINDER, 1 - sum(map(math.exp, logprobs)))


def _logprobs(score: pb.TokenLogprob) -> dict[int, float]:
    return {entry.token_id: entry.logprob for entry in (score, *score.top) if entry.logprob > -math.inf}


def _ask(client: Client, prompt: Prompt | Sequence[int], options: GenerateOptions) -> Answer:
    responses = list(client.generate(prompt, **options))
    label = options["adapter"] or "base"
    for number in responses[0].header.adapter_versions:
        if number:
            label += f" (version {number})"
    return Answer(
        label=label,
        text="".join(response.text for response in responses),
        scores=[score for response in responses for score in response.logprobs],
        prompt_scores=[score for response in responses for score in response.prompt_logprobs],
    )
