"""Turns one choice's gRPC stream into OpenAI's chunks, and keeps the whole for a reply that is not streamed."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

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

    def add(self, response: pb.GenerateResponse) -> Json:
        """Takes the stream's next message, and returns it as this choice's part of a chunk."""
        self._finish_reason = FINISH_REASONS.get(response.finish_reason)
        self.usage = response.usage
        piece = self._read(response)
        is_first = not self._texts
        self._texts.append(piece.text)
        for name, values in piece.logprobs.items():
            self._logprobs.setdefault(name, []).extend(values)
        return self._chunk_fields(piece.text, is_first) | self._shared_fields(piece.logprobs)

    def whole(self) -> Json:
        """Returns all that has been added, as a choice of a reply that is not streamed."""
        text = "".join(self._texts)
        return self._whole_fields(text) | self._shared_fields(self._logprobs)

    def _shared_fields(self, logprobs: Logprobs) -> Json:
        return {
            "index": self._index,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": self._finish_reason,
        }

    @abstractmethod
    def _read(self, response: pb.GenerateResponse) -> Piece: ...

    @abstractmethod
    def _chunk_fields(self, text: str, is_first: bool) -> Json:
        """Returns the fields that carry the text in a chunk."""

    @abstractmethod
    def _whole_fields(self, text: str) -> Json:
        """Returns the fields that carry the text in a reply that is not streamed."""


class ChatChoice(Choice):
    """A choice of /v1/chat/completions."""

    def _read(self, response: pb.GenerateResponse) -> Piece:
        entries = list(response.logprobs)
        if _ends_with_hidden_stop_token(response):
            entries.pop()

        content = []
        for entry in entries:
            fields = _chat_logprob(entry)
            fields["top_logprobs"] = [_chat_logprob(alternative) for alternative in entry.top]
            content.append(fields)
        return Piece(response.text, {"content": content})

    def _chunk_fields(self, text: str, is_first: bool) -> Json:
        delta = {"content": text}
        if is_first:
            delta["role"] = "assistant"
        return {"delta": delta}

    def _whole_fields(self, text: str) -> Json:
        return {"message": {"content": text, "role": "assistant"}}


class TextChoice(Choice):
    """A choice of /v1/completions."""

    def __init__(self, index: int, has_logprobs: bool, echo: Echo | None) -> None:
        super().__init__(index, has_logprobs)
        self._unsent_echo = echo
        self._text_offset = 0  # of the next token, in characters

    def _read(self, response: pb.GenerateResponse) -> Piece:
        text = response.text
        logprobs: Logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        echo = self._unsent_echo
        if echo is not None:
            self._unsent_echo = None
            text = echo.text + text
            if echo.first_token is not None:
                self._add_token(logprobs, echo.first_token, logprob=None, top=None)

        for entry in (*response.prompt_logprobs, *response.logprobs):
            self._add_token(logprobs, entry.token, logprob=_finite_logprob(entry), top=_top_logprobs(entry))
        return Piece(text, logprobs)

    def _add_token(self, logprobs: Logprobs, token: bytes, logprob: float | None, top: dict[str, float] | None) -> None:
        logprobs["tokens"].append(_spell(token))
        logprobs["token_logprobs"].append(logprob)
        logprobs["top_logprobs"].append(top)
        logprobs["text_offset"].append(self._text_offset)
        self._text_offset += _characters_begun(token)

    def _chunk_fields(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _whole_fields(self, text: str) -> Json:
        return {"text": text}


def _ends_with_hidden_stop_token(response: pb.GenerateResponse) -> bool:
    """Says whether the last scored token ended the reply without becoming part of its text."""
    if response.finish_reason != pb.FINISH_REASON_STOP or not response.logprobs:
        return False
    return not response.text.encode().endswith(response.logprobs[-1].token)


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


def _characters_begun(token: bytes) -> int:
    """Counts the characters that begin in a token. In UTF-8, a character's later bytes all start with the bits 10."""
    return sum(1 for byte in token if byte >> 6 != 0b10)


def _spell(token: bytes) -> str:
    """Returns a token's text, or OpenAI's escaped form for a token that holds only part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
