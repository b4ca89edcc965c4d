"""Lays out log-probabilities in the three shapes that replies have: a chat's, a completion's and a prompt's."""

from collections.abc import Sequence
from typing import Any

from lorakeet.clients.gateway.display import Display
from lorakeet.protos import inference_pb2 as pb

Logprobs = dict[str, list[Any]]
"""OpenAI's `logprobs` object. Each of its lists has one item for each token."""

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def chat_logprobs(entries: Sequence[pb.TokenLogprob], display: Display) -> Logprobs:
    content = []
    for entry in entries:
        fields = _chat_fields(entry, display)
        fields["top_logprobs"] = [_chat_fields(alternative, display) for alternative in entry.top[: display.logprobs]]
        content.append(fields)
    return {"content": content}


class CompletionLogprobs:
    """Builds a completion's four lists."""

    def __init__(self, display: Display) -> None:
        self.lists: Logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._display = display

    def add(self, entry: pb.TokenLogprob, offset: int) -> None:
        self.lists["tokens"].append(_label(entry, self._display))
        self.lists["token_logprobs"].append(_finite_logprob(entry))
        self.lists["top_logprobs"].append(self._top_logprobs(entry))
        self.lists["text_offset"].append(offset)

    def add_unscored(self, entry: pb.TokenLogprob, offset: int) -> None:
        """Adds a prompt's first token, which has no score, since nothing comes before it."""
        self.lists["tokens"].append(_label(entry, self._display))
        self.lists["token_logprobs"].append(None)
        self.lists["top_logprobs"].append(None)
        self.lists["text_offset"].append(offset)

    def _top_logprobs(self, entry: pb.TokenLogprob) -> dict[str, float]:
        """Returns the log-probabilities of a token and its alternatives, by their labels, best first."""
        by_label = {_label(entry, self._display): _finite_logprob(entry)}
        alternatives = entry.top[: self._display.logprobs]
        for alternative in reversed(alternatives):  # Where two tokens are spelt alike, the likelier is written last.
            by_label[_label(alternative, self._display)] = _finite_logprob(alternative)
        best_first = sorted(by_label.items(), key=lambda item: item[1], reverse=True)
        return dict(best_first)


def prompt_logprobs(entries: Sequence[pb.TokenLogprob], display: Display) -> list[dict[int, Any] | None] | None:
    """Returns vLLM's `prompt_logprobs`: for each token but the first, it and its alternatives by their ids."""
    if display.prompt_logprobs is None:
        return None
    positions: list[dict[int, Any] | None] = [None]
    for entry in entries:
        ranks = {alternative.token_id: rank for rank, alternative in enumerate(entry.top, start=1)}
        by_id = {}
        for candidate in (entry, *entry.top[: display.prompt_logprobs]):
            by_id[candidate.token_id] = {
                "logprob": _finite_logprob(candidate),
                "rank": ranks.get(candidate.token_id),  # The server ranks only the alternatives.
                "decoded_token": _spell(candidate.token),
            }
        positions.append(by_id)
    return positions


def _chat_fields(entry: pb.TokenLogprob, display: Display) -> dict[str, Any]:
    return {"token": _label(entry, display), "logprob": _finite_logprob(entry), "bytes": list(entry.token)}


def _finite_logprob(entry: pb.TokenLogprob) -> float:
    return max(entry.logprob, LOWEST_LOGPROB)


def _label(entry: pb.TokenLogprob, display: Display) -> str:
    if display.tokens_as_ids:
        return f"token_id:{entry.token_id}"
    return _spell(entry.token)


def _spell(token: bytes) -> str:
    """Returns a token's text, or OpenAI's escaped form for a token that holds only part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
