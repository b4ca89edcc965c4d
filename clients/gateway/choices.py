"""Turns one choice's gRPC stream into OpenAI's chunks, and keeps the whole for a reply that is not streamed."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

from lorakeet.clients.gateway.offsets import prompt_offsets
from lorakeet.protos import inference_pb2 as pb

Json = dict[str, Any]
Logprobs = dict[str, list[Any]]
"""OpenAI's `logprobs` object. Each of its lists has one item for each token."""

FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Piece(NamedTuple):
    """What one gRPC message adds to a choice."""

    text: str
    logprobs: Logprobs


class Echo(NamedTuple):
    """A prompt that a completion repeats before its own text."""

    text: str
    first_token: bytes | None  # The server's scores leave it out, because nothing comes before it.


class Choice(ABC):
    """One of a reply's answers. Chats and completions differ in how they lay out text and log-probabilities."""

    def __init__(self, index: int, has_logprobs: bool) -> None:
        self.usage = pb.Usage()
        self._index = index
        self._has_logprobs = has_logprobs
        self._texts: list[str] = []
        self._logprobs: Logprobs = {}
        self._finish_reason: str | None = None
        self._generated_length = 0  # characters of generated text so far
        self._held_entries: deque[pb.TokenLogprob] = deque()  # of tokens whose text may yet be cut by a stop string

    def add(self, response: pb.GenerateResponse) -> Json:
        """Takes the stream's next message, and returns it as this choice's part of a chunk."""
        self._finish_reason = FINISH_REASONS.get(response.finish_reason)
        self.usage = response.usage
        self._generated_length += len(response.text)
        self._held_entries.extend(response.logprobs)
        piece = self._read(response, self._take_settled_entries())
        self._texts.append(piece.text)
        for name, values in piece.logprobs.items():
            self._logprobs.setdefault(name, []).extend(values)
        return self._chunk_fields(piece.text) | self._shared_fields(piece.logprobs)

    def whole(self) -> Json:
        """Returns all that has been added, as a choice of a reply that is not streamed."""
        text = "".join(self._texts)
        return self._whole_fields(text) | self._shared_fields(self._logprobs)

    def _take_settled_entries(self) -> list[pb.TokenLogprob]:
        """Returns the entries of the tokens whose text has begun to arrive, or all that are left at the end."""
        settled = []
        while self._held_entries and (self._finish_reason or self._has_begun(self._held_entries[0])):
            settled.append(self._held_entries.popleft())
        return settled

    def _has_begun(self, entry: pb.TokenLogprob) -> bool:
        return entry.text_offset < self._generated_length

    def _shared_fields(self, logprobs: Logprobs) -> Json:
        return {
            "index": self._index,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": self._finish_reason,
        }

    @abstractmethod
    def _read(self, response: pb.GenerateResponse, entries: list[pb.TokenLogprob]) -> Piece: ...

    @abstractmethod
    def _chunk_fields(self, text: str) -> Json:
        """Returns the fields that carry the text in a chunk."""

    @abstractmethod
    def _whole_fields(self, text: str) -> Json:
        """Returns the fields that carry the text in a reply that is not streamed."""


class ChatChoice(Choice):
    """A choice of /v1/chat/completions."""

    def _read(self, response: pb.GenerateResponse, entries: list[pb.TokenLogprob]) -> Piece:
        in_content = [entry for entry in entries if entry.text_length and self._has_begun(entry)]
        content = []
        for entry in in_content:
            fields = _chat_logprob(entry)
            fields["top_logprobs"] = [_chat_logprob(alternative) for alternative in entry.top]
            content.append(fields)
        return Piece(response.text, {"content": content})

    def _chunk_fields(self, text: str) -> Json:
        return {"delta": {"content": text}}  # The role goes in an opening chunk of its own.

    def _whole_fields(self, text: str) -> Json:
        return {"message": {"content": text, "role": "assistant"}}


class TextChoice(Choice):
    """A choice of /v1/completions."""

    def __init__(self, index: int, has_logprobs: bool, echo: Echo | None) -> None:
        super().__init__(index, has_logprobs)
        self._echo = echo
        self._echo_text = echo.text if echo else ""
        self._last_offset = 0  # in the generated text
        self._prompt_entries: list[pb.TokenLogprob] = []
        self._awaits_prompt = echo is not None  # Its scores come in several messages, and are laid out together.

    def _read(self, response: pb.GenerateResponse, entries: list[pb.TokenLogprob]) -> Piece:
        text = response.text
        if not self._texts:
            text = self._echo_text + text

        logprobs: Logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._prompt_entries.extend(response.prompt_logprobs)
        if self._awaits_prompt and (response.token_ids or self._finish_reason):
            self._awaits_prompt = False
            self._add_prompt(logprobs)
        for entry in entries:
            offset = min(entry.text_offset, self._generated_length)  # A stop string may have cut the text before it.
            self._last_offset = max(self._last_offset, offset)  # A hidden token can come inside a character.
            _add_token(logprobs, entry.token, len(self._echo_text) + self._last_offset, entry)
        return Piece(text, logprobs)

    def _add_prompt(self, logprobs: Logprobs) -> None:
        if not self._has_logprobs or self._echo is None or self._echo.first_token is None:
            return
        tokens = [self._echo.first_token, *(entry.token for entry in self._prompt_entries)]
        offsets = prompt_offsets(self._echo.text, tokens)
        for token, offset, entry in zip(tokens, offsets, [None, *self._prompt_entries], strict=True):
            _add_token(logprobs, token, offset, entry)

    def _chunk_fields(self, text: str) -> Json:
        return {"text": text}

    def _whole_fields(self, text: str) -> Json:
        return {"text": text}


def _add_token(logprobs: Logprobs, token: bytes, offset: int, entry: pb.TokenLogprob | None) -> None:
    """Adds a token to a completion's lists. A prompt's first token has no entry."""
    logprobs["tokens"].append(_spell(token))
    logprobs["token_logprobs"].append(_finite_logprob(entry) if entry else None)
    logprobs["top_logprobs"].append(_top_logprobs(entry) if entry else None)
    logprobs["text_offset"].append(offset)


def _chat_logprob(entry: pb.TokenLogprob) -> Json:
    return {"token": _spell(entry.token), "logprob": _finite_logprob(entry), "bytes": list(entry.token)}


def _top_logprobs(entry: pb.TokenLogprob) -> dict[str, float]:
    """Returns the log-probabilities of a token and its alternatives, by their spellings, best first."""
    by_spelling = {_spell(entry.token): _finite_logprob(entry)}
    for alternative in reversed(entry.top):  # Where two tokens are spelt alike, the likelier is written last.
        by_spelling[_spell(alternative.token)] = _finite_logprob(alternative)
    best_first = sorted(by_spelling.items(), key=lambda item: item[1], reverse=True)
    return dict(best_first)


def _finite_logprob(entry: pb.TokenLogprob) -> float:
    return max(entry.logprob, LOWEST_LOGPROB)


def _spell(token: bytes) -> str:
    """Returns a token's text, or OpenAI's escaped form for a token that holds only part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
