"""Turns one choice's gRPC stream into OpenAI's chunks, and keeps the whole for a reply that is not streamed."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

from lorakeet.clients.gateway.display import Display, ShownPrompt
from lorakeet.clients.gateway.logprobs import CompletionLogprobs, Logprobs, chat_logprobs, prompt_logprobs
from lorakeet.clients.gateway.offsets import prompt_offsets
from lorakeet.protos import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Piece(NamedTuple):
    """What one gRPC message adds to a choice."""

    fields: Json
    logprobs: Logprobs


class Choice(ABC):
    """One of a reply's answers. Chats and completions differ in how they lay out text and log-probabilities."""

    def __init__(self, index: int, display: Display, prompt: ShownPrompt) -> None:
        self.usage = pb.Usage(prompt_tokens=len(prompt.token_ids))  # so far, until the server's count replaces it
        self.timing = pb.Timing()
        self._index = index
        self._display = display
        self._prompt = prompt
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: Logprobs = {}
        self._finish_reason: str | None = None
        self._generated_length = 0  # characters of generated text so far
        self._held_entries: deque[pb.TokenLogprob] = deque()  # of tokens whose text may yet be cut by a stop string
        self._prompt_entries: list[pb.TokenLogprob] = []

    def add(self, response: pb.GenerateResponse) -> Json:
        """Takes the stream's next message, and returns it as this choice's part of a chunk."""
        self._finish_reason = FINISH_REASONS.get(response.finish_reason)
        self.usage.generated_tokens += len(response.token_ids)
        if self._finish_reason:
            self.usage = response.usage
            self.timing = response.timing
        self._generated_length += len(response.text)
        self._prompt_entries.extend(response.prompt_logprobs)
        if self._display.logprobs is not None:
            self._held_entries.extend(response.logprobs)

        text = response.text
        if not self._texts:
            text = self._prompt.echo + text
        piece = self._read(response, text)
        self._texts.append(text)
        for name, values in piece.logprobs.items():
            self._logprobs.setdefault(name, []).extend(values)

        chunk = piece.fields | self._shared_fields(piece.logprobs)
        if self._display.token_ids:
            self._token_ids.extend(response.token_ids)
            chunk["token_ids"] = list(response.token_ids)
        return chunk

    def whole(self) -> Json:
        """Returns all that has been added, as a choice of a reply that is not streamed."""
        whole = self._whole_fields("".join(self._texts)) | self._shared_fields(self._logprobs)
        whole["token_ids"] = self._token_ids if self._display.token_ids else None
        return whole

    def prompt_fields(self) -> Json:
        """Returns vLLM's fields on the prompt. A completion has them in each choice, and a chat has them once."""
        return {
            "prompt_logprobs": prompt_logprobs(self._prompt_entries, self._display),
            "prompt_token_ids": self._prompt.token_ids if self._display.token_ids else None,
        }

    def _take_entries(self, take_all: bool) -> list[pb.TokenLogprob]:
        """Returns the held entries: all of them, or those of the tokens whose text has begun to arrive."""
        taken = []
        while self._held_entries and (take_all or self._held_entries[0].text_offset < self._generated_length):
            taken.append(self._held_entries.popleft())
        return taken

    def _shared_fields(self, logprobs: Logprobs) -> Json:
        return {
            "index": self._index,
            "logprobs": None if self._display.logprobs is None else logprobs,
            "finish_reason": self._finish_reason,
        }

    @abstractmethod
    def _read(self, response: pb.GenerateResponse, text: str) -> Piece:
        """Lays out a message. `text` is its text, after the echo if it is the first."""

    @abstractmethod
    def _whole_fields(self, text: str) -> Json:
        """Returns the fields that carry the answer in a reply that is not streamed."""


class ChatChoice(Choice):
    """A choice of /v1/chat/completions."""

    def __init__(self, index: int, display: Display, prompt: ShownPrompt) -> None:
        super().__init__(index, display, prompt)
        self._thoughts: list[str] = []
        self._calls: list[Json] = []
        self._has_markup = False  # reasoning or calls, which the entries' offsets count and the text leaves out

    def _read(self, response: pb.GenerateResponse, text: str) -> Piece:
        delta: Json = {}  # The role goes in an opening chunk of its own.
        if response.reasoning and self._display.reasoning:
            self._thoughts.append(response.reasoning)
            delta |= _reasoning_fields(response.reasoning)
        for call in response.tool_calls:
            fields = _call_fields(call)
            delta.setdefault("tool_calls", []).append({"index": len(self._calls)} | fields)
            self._calls.append(fields)
        if text or not delta:
            delta["content"] = text

        if response.reasoning or response.tool_calls or response.usage.reasoning_tokens:
            self._has_markup = True
        # Only where the offsets are places in the text can they show which tokens a stop string has cut.
        can_see_cut = self._display.has_stop_strings and not self._has_markup
        shown = [entry for entry in self._take_entries(take_all=not can_see_cut) if entry.text_length]
        return Piece({"delta": delta}, chat_logprobs(shown, self._display))

    def _whole_fields(self, text: str) -> Json:
        message: Json = {"content": text, "role": "assistant"} | _reasoning_fields("".join(self._thoughts) or None)
        if self._calls:
            message["content"] = text or None
            message["tool_calls"] = self._calls
        return {"message": message}


class TextChoice(Choice):
    """A choice of /v1/completions."""

    def __init__(self, index: int, display: Display, prompt: ShownPrompt) -> None:
        super().__init__(index, display, prompt)
        self._last_offset = 0  # in the generated text
        # The prompt's scores come in several messages, and are laid out together.
        self._awaits_prompt = display.echo and display.logprobs is not None

    def _read(self, response: pb.GenerateResponse, text: str) -> Piece:
        logprobs = CompletionLogprobs(self._display)
        if self._awaits_prompt and (response.token_ids or self._finish_reason):
            self._awaits_prompt = False
            self._add_prompt(logprobs)
        for entry in self._take_entries(take_all=self._finish_reason is not None):
            offset = min(entry.text_offset, self._generated_length)  # A stop string may have cut the text before it.
            self._last_offset = max(self._last_offset, offset)  # A hidden token can come inside a character.
            logprobs.add(entry, len(self._prompt.echo) + self._last_offset)

        fields: Json = {"text": text}
        if self._display.token_ids and not self._texts:
            fields["prompt_token_ids"] = self._prompt.token_ids
        return Piece(fields, logprobs.lists)

    def _add_prompt(self, logprobs: CompletionLogprobs) -> None:
        first = pb.TokenLogprob(token_id=self._prompt.token_ids[0], token=self._prompt.first_token)
        tokens = [entry.token for entry in (first, *self._prompt_entries)]
        first_offset, *offsets = prompt_offsets(self._prompt.echo, tokens)
        logprobs.add_unscored(first, first_offset)
        for entry, offset in zip(self._prompt_entries, offsets, strict=True):
            logprobs.add(entry, offset)

    def _whole_fields(self, text: str) -> Json:
        return {"text": text} | self.prompt_fields()


def _reasoning_fields(reasoning: str | None) -> Json:
    """Clients read one name or the other: vLLM's, or the older one that DeepSeek's API has."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def _call_fields(call: pb.ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
