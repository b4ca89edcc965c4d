"""The prompts of a completion or an embedding, which are text or token ids."""

from typing import Any

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Count, Items
from lorakeet.protos import inference_pb2 as pb

Texts = str | Items[str] | Items[Count] | Items[Items[Count]]
"""One prompt or several."""


def as_prompts(param: str, texts: Texts, limit: int, add_special_tokens: bool) -> list[pb.Prompt]:
    is_one_prompt = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    prompts: Any = [texts] if is_one_prompt else texts
    if len(prompts) > limit:
        raise BadRequestError(param, f"{param} has {len(prompts)} prompts, past the limit of {limit}")
    return [_as_prompt(prompt, add_special_tokens) for prompt in prompts]


def _as_prompt(prompt: str | list[int], add_special_tokens: bool) -> pb.Prompt:
    if isinstance(prompt, str):
        return pb.Prompt(text=prompt, add_special_tokens=add_special_tokens)
    return pb.Prompt(tokens=pb.TokenIds(ids=prompt))  # As in vLLM, ids run as they are given.
