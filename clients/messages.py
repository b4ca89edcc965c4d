"""Builds both clients' requests."""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from lorakeet.clients.prompts import Image, Prompt, PromptOptions, prompt_message
from lorakeet.protos import inference_pb2 as pb

CONSTRAINTS = {"json_schema", "regex", "choices", "grammar"}

Pooling = Literal["last", "mean"]


class GenerateOptions(PromptOptions, total=False):
    """The fields of GenerateRequest and the messages in it, under the same names. None leaves one unset."""

    images: Sequence[Image] | None
    adapter: str | None
    blend: Mapping[str, float] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    keep_special_tokens: bool | None
    keep_stop_string: bool | None
    logprobs: int | None
    prompt_logprobs: bool | None
    processed_logprobs: bool | None
    cache_salt: str | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tenant: str | None
    user: str | None
    request_id: str | None
    resume: pb.ResumePoint | None


def generate_request(prompt: Prompt, options: GenerateOptions) -> pb.GenerateRequest:
    """Sorts a flat set of options into a GenerateRequest and the messages inside it."""
    unknown = options.keys() - GenerateOptions.__optional_keys__
    if unknown:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    constraints = fields.keys() & CONSTRAINTS
    if len(constraints) > 1:
        raise ValueError(f"a request takes one constraint, not {' and '.join(sorted(constraints))}")

    if "stop" in fields:
        fields["stop"] = _as_list(fields["stop"])
    if "choices" in fields:
        fields["choices"] = pb.Choices(options=_as_list(fields["choices"]))
    if isinstance(fields.get("json_schema"), Mapping):
        fields["json_schema"] = json.dumps(fields["json_schema"])

    images = fields.pop("images", None)
    blend = fields.pop("blend", None)
    prompt_options = _take(fields, PromptOptions.__optional_keys__)
    sampling = _take(fields, pb.Sampling.DESCRIPTOR.fields_by_name)
    stopping = _take(fields, pb.Stopping.DESCRIPTOR.fields_by_name)
    return pb.GenerateRequest(
        prompt=prompt_message(prompt, images, prompt_options),
        blend=_weighted_adapters(blend),
        sampling=pb.Sampling(**sampling),
        stopping=pb.Stopping(**stopping),
        **fields,
    )


def embed_request(
    inputs: Sequence[Prompt],
    *,
    adapter: str,
    normalize: bool,
    blend: Mapping[str, float] | None = None,
    pooling: Pooling | None = None,
    user: str = "",
) -> pb.EmbedRequest:
    if isinstance(inputs, str):
        raise TypeError("inputs takes a list of prompts")
    pooling_name = (pooling or "unspecified").upper()
    return pb.EmbedRequest(
        inputs=[prompt_message(prompt) for prompt in inputs],
        adapter=adapter,
        blend=_weighted_adapters(blend),
        pooling=pb.Pooling.Value(f"POOLING_{pooling_name}"),
        normalize=normalize,
        user=user,
    )


def classify_request(inputs: Sequence[Prompt], *, adapter: str, user: str) -> pb.ClassifyRequest:
    if isinstance(inputs, str):
        raise TypeError("inputs takes a list of prompts")
    return pb.ClassifyRequest(inputs=[_whole_prompt(prompt) for prompt in inputs], adapter=adapter, user=user)


def _whole_prompt(prompt: Prompt) -> pb.Prompt:
    """A reward model scores a chat as it stands, without the start of another reply."""
    message = prompt_message(prompt)
    if message.HasField("chat") and not isinstance(prompt, pb.Prompt):
        message.chat.add_generation_prompt = False
    return message


def split_request(name: str, weights: Mapping[int, float] | Mapping[str, float]) -> pb.SplitAdapterRequest:
    parts = [pb.WeightedVersion(version=str(version), weight=weight) for version, weight in weights.items()]
    return pb.SplitAdapterRequest(name=name, weights=parts)


def whole_answer(responses: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    whole = pb.GenerateResponse()
    texts = []
    thoughts = []
    for response in responses:
        whole.MergeFrom(response)
        texts.append(response.text)
        thoughts.append(response.reasoning)
    whole.text = "".join(texts)
    whole.reasoning = "".join(thoughts)
    return whole


def vectors(response: pb.EmbedResponse) -> list[list[float]]:
    """Unpacks a response's embeddings, one for each input."""
    width = response.embeddings.shape[1]
    rows = struct.iter_unpack(f"<{width}f", response.embeddings.data)
    return [list(row) for row in rows]


def _as_list(strings: str | Sequence[str]) -> Sequence[str]:
    if isinstance(strings, str):
        return [strings]
    return strings


def _take(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Removes those of `names` that are in `fields`, and returns them with their values."""
    return {name: fields.pop(name) for name in names if name in fields}


def _weighted_adapters(blend: Mapping[str, float] | None) -> list[pb.WeightedAdapter]:
    if not blend:
        return []
    return [pb.WeightedAdapter(name=name, weight=weight) for name, weight in blend.items()]
