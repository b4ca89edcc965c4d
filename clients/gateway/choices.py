"""Turns one choice's gRPC stream into OpenAI's chunks, and keeps the whole for a reply that is not streamed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from lorakeet.protos import inference_pb2 as pb

Json = dict[str, Any]
REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Choice(ABC):
    def __init__(self, index: int, has_logprobs: bool) -> None:
        self.usage = pb.Usage()
        self._index, self._has_logprobs = index, has_logprobs
        self._texts: list[str] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._reason: str | None = None

    def add(self, response: pb.GenerateResponse) -> Json:
        """Returns the chunk."""
        self._reason, self.usage = REASONS.get(response.finish_reason), response.usage
        text, logprobs = self._read(response)
        for name, values in logprobs.items():
            self._logprobs.setdefault(name, []).extend(values)
        chunk = self._shape(text, "delta") | self._common(logprobs)
        self._texts.append(text)
        return chunk

    def whole(self) -> Json:
        return self._shape("".join(self._texts), "message") | self._common(self._logprobs)

    def _common(self, logprobs: Json) -> Json:
        return {
            "index": self._index,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": self._reason,
        }

    @abstractmethod
    def _read(self, response: pb.GenerateResponse) -> tuple[str, dict[str, list[Any]]]: ...

    @abstractmethod
    def _shape(self, text: str, key: str) -> Json: ...


class ChatChoice(Choice):
    def _read(self, response: pb.GenerateResponse) -> tuple[str, dict[str, list[Any]]]:
        entries = list(response.logprobs)
        if self._reason == "stop" and entries and not response.text.encode().endswith(entries[-1].token):
            entries.pop()  # The token that ended the reply is not part of it.
        return response.text, {
            "content": [_chat_entry(e) | {"top_logprobs": [*map(_chat_entry, e.top)]} for e in entries]
        }

    def _shape(self, text: str, key: str) -> Json:
        return {key: {"content": text} | ({"role": "assistant"} if key == "message" or not self._texts else {})}


class TextChoice(Choice):
    def __init__(self, index: int, has_logprobs: bool, echo: str = "", first_token: bytes | None = None) -> None:
        """`first_token` is that of an echoed prompt, which has no log-probability."""
        super().__init__(index, has_logprobs)
        self._echo, self._first_token, self._offset = echo, first_token, 0

    def _read(self, response: pb.GenerateResponse) -> tuple[str, dict[str, list[Any]]]:
        rows: list[Sequence[Any]] = [] if self._first_token is None else [(self._first_token, None, None)]
        for entry in (*response.prompt_logprobs, *response.logprobs):
            top = {_spell(one.token): max(one.logprob, LOWEST_LOGPROB) for one in (entry, *reversed(entry.top))}
            rows.append(
                (entry.token, max(entry.logprob, LOWEST_LOGPROB), dict(sorted(top.items(), key=lambda i: -i[1])))
            )
        offsets = []
        for token, _, _ in rows:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token)  # Each character has one such byte.
        text, self._echo, self._first_token = self._echo + response.text, "", None
        columns = {"tokens": [_spell(row[0]) for row in rows], "token_logprobs": [row[1] for row in rows]}
        return text, {**columns, "top_logprobs": [row[2] for row in rows], "text_offset": offsets}

    def _shape(self, text: str, key: str) -> Json:
        return {"text": text}


def total_usage(choices: Sequence[Choice], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompts, generated = (
        [choice.usage for choice in choices[::n]],
        sum(choice.usage.generated_tokens for choice in choices),
    )
    prompted, cached = (
        sum(usage.prompt_tokens for usage in prompts),
        sum(usage.cached_prompt_tokens for usage in prompts),
    )
    counts = {"prompt_tokens": prompted, "completion_tokens": generated, "total_tokens": prompted + generated}
    return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


def _chat_entry(entry: pb.TokenLogprob) -> Json:
    return {"token": _spell(entry.token), "logprob": max(entry.logprob, LOWEST_LOGPROB), "bytes": list(entry.token)}


def _spell(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # Part of a character.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
