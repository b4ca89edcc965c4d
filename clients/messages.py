"""Builds both clients' requests."""

import copy
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from lorakeet.common.adapter_files import ALL_FILES
from lorakeet.protos import inference_pb2 as pb

UPLOAD_CHUNK = 1 << 20

Image = bytes | str | os.PathLike[str]
"""An image file's contents, or its path on this machine."""
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages | pb.Prompt
"""Raw text, token ids, chat messages such as {"role": "user", "content": "Hello"}, or the message itself."""
Progress = Callable[[int, int], object]
"""Takes the bytes sent so far, and all that there are."""
Pooling = Literal["last", "mean"]


class GenerateOptions(TypedDict, total=False):
    """The fields of GenerateRequest, Sampling and Stopping, under the same names. None leaves one unset."""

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
    logprobs: int | None
    prompt_logprobs: bool | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    tenant: str | None
    request_id: str | None


def as_chat(messages: str | Messages) -> Messages:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def prompt_message(prompt: Prompt, images: Sequence[Image] | None = None) -> pb.Prompt:
    """In a chat, `images` go before the text of the last user's message."""
    message = _bare_prompt(prompt)
    if isinstance(images, str | bytes):
        raise TypeError("images takes a list, of paths or of bytes")
    files = [_read_image(image) for image in images or ()]
    if files and (turns := [turn for turn in message.chat.messages if turn.role == "user"]):
        for file in reversed(files):
            turns[-1].parts.insert(0, pb.Part(image=file))
    else:
        message.images.extend(files)
    return message


def _bare_prompt(prompt: Prompt) -> pb.Prompt:
    if isinstance(prompt, pb.Prompt):
        return copy.copy(prompt)
    if isinstance(prompt, str):
        return pb.Prompt(text=prompt)
    items: Sequence[Any] = prompt
    if not len(items) or not isinstance(items[0], Mapping):
        return pb.Prompt(tokens=pb.TokenIds(ids=items))
    chat = pb.Chat()
    for message in items:
        if set(message) != {"role", "content"}:
            raise ValueError(f"a chat message needs role and content and nothing else, not {sorted(message)}")
        content = message["content"]
        chat.messages.add(role=message["role"], parts=map(_part, [content] if isinstance(content, str) else content))
    return pb.Prompt(chat=chat)


def _part(part: str | Mapping[str, Any]) -> pb.Part:
    if isinstance(part, str):
        return pb.Part(text=part)
    match {key: value for key, value in part.items() if key != "type"}:
        case {"text": str(text), **others} if not others:
            return pb.Part(text=text)
        case {"image": image, **others} if not others:
            return pb.Part(image=_read_image(image))
    raise ValueError(f"a part of a message needs text or image and nothing else, not {sorted(part)}")


def _read_image(image: Image) -> bytes:
    return image if isinstance(image, bytes) else Path(image).read_bytes()


def embed_request(
    inputs: Sequence[Prompt], adapter: str, blend: Mapping[str, float] | None, pooling: Pooling | None, normalize: bool
) -> pb.EmbedRequest:
    if isinstance(inputs, str):
        raise TypeError("inputs takes a list of prompts")
    kind = pb.Pooling.Value(f"POOLING_{(pooling or 'unspecified').upper()}")
    prompts = map(prompt_message, inputs)
    return pb.EmbedRequest(inputs=prompts, adapter=adapter, blend=_weighted(blend), pooling=kind, normalize=normalize)


def vectors(response: pb.EmbedResponse) -> list[list[float]]:
    width = response.embeddings.shape[1]
    return list(map(list, struct.iter_unpack(f"<{width}f", response.embeddings.data)))


def _weighted(blend: Mapping[str, float] | None) -> list[pb.WeightedAdapter]:
    return [pb.WeightedAdapter(name=name, weight=weight) for name, weight in (blend or {}).items()]


def generate_request(prompt: Prompt, options: GenerateOptions) -> pb.GenerateRequest:
    if unknown := options.keys() - GenerateOptions.__optional_keys__:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if len(constraints := fields.keys() & {"json_schema", "regex", "choices"}) > 1:
        raise ValueError(f"a request takes one constraint, not {' and '.join(sorted(constraints))}")
    if isinstance(fields.get("json_schema"), Mapping):
        fields["json_schema"] = json.dumps(fields["json_schema"])
    if "choices" in fields:
        fields["choices"] = pb.Choices(
            options=[fields["choices"]] if isinstance(fields["choices"], str) else fields["choices"]
        )
    fields["blend"] = _weighted(fields.get("blend"))
    for group, kind in (("sampling", pb.Sampling), ("stopping", pb.Stopping)):
        fields[group] = {name: fields.pop(name) for name in kind.DESCRIPTOR.fields_by_name if name in fields}
    return pb.GenerateRequest(prompt=prompt_message(prompt, fields.pop("images", None)), **fields)


def upload_requests(
    name: str, folder: str | os.PathLike[str], pinned: bool, progress: Progress | None = None
) -> Iterator[pb.UploadAdapterRequest]:
    """Only the files that the server reads: a trainer's folder also holds optimizer state."""
    paths = [path for path in Path(folder).iterdir() if path.name in ALL_FILES]
    if not paths:
        inside = sorted(path.name for path in Path(folder).glob("checkpoint-*"))
        raise FileNotFoundError(f"{folder} holds no adapter" + (f"; choose one of {inside}" if inside else ""))
    sizes = {path.name: path.stat().st_size for path in paths}

    def requests() -> Iterator[pb.UploadAdapterRequest]:
        yield pb.UploadAdapterRequest(name=name, pinned=pinned, file_sizes=sizes)
        sent, total = 0, sum(sizes.values())
        for path in paths:
            with path.open("rb") as file:
                while chunk := file.read(UPLOAD_CHUNK):
                    yield pb.UploadAdapterRequest(file=path.name, chunk=chunk)
                    if progress:
                        progress(sent := sent + len(chunk), total)

    return requests()
