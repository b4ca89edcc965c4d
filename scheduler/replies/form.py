"""What one chat's reply may hold besides text. Its parser and its grammar both follow this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lorakeet.scheduler.chat import harmony
from lorakeet.scheduler.chat.calls.formats import CALL_FORMATS, CallFormat
from lorakeet.scheduler.chat.messages import Conversation
from lorakeet.scheduler.chat.thinking import THINKING_FORMATS, Thinking
from lorakeet.scheduler.chat.tools import Toolset
from lorakeet.scheduler.text.vocabulary import Vocabulary

WHITE_SPACE = " \t\r\n"
ENDING_TOKENS = 128  # of a prompt. They hold any tag, even a byte at a time.


class Start(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()  # The template has opened a thought.
    MID_THOUGHT = auto()  # The caller has written a part of one.
    ANSWERING = auto()


@dataclass(frozen=True)
class ReplyForm:
    start: Start
    thinking: Thinking | None  # None if no thought is to be set apart
    calls: CallFormat | None  # None if it may call no tool
    toolset: Toolset
    marker_ids: Mapping[str, int]  # A marker that is a token counts only as that token, and not when it is spelled.

    @property
    def is_harmony(self) -> bool:
        return _is_harmony(self.thinking, self.calls)

    @property
    def markers(self) -> list[str]:
        if self.is_harmony:
            return list(harmony.MARKERS)
        return _markers_of([self.thinking], [self.calls])


def reply_form(
    conversation: Conversation,
    prompt: Sequence[int],
    thinking: Thinking | None,
    calls: CallFormat | None,
    vocabulary: Vocabulary,
    vocab_size: int,
) -> ReplyForm | None:
    """Returns None if all of the reply is text."""
    start = Start.ANSWERING
    if _is_harmony(thinking, calls):
        if not conversation.continue_final_message:
            start = Start.MAY_THINK
        if not _separates_channels(conversation, vocabulary):
            thinking = None
    else:
        if thinking and conversation.separates_reasoning:
            start = _start_of(conversation, vocabulary.decode(prompt[-ENDING_TOKENS:]), thinking)
        if start is Start.ANSWERING:
            thinking = None
    if not thinking and not calls:
        return None

    # Every format's are listed, so that requests of all formats can share one preparation of the vocabulary.
    all_calls = [calls, *CALL_FORMATS.values()]
    markers = _markers_of([thinking, *THINKING_FORMATS.values()], all_calls)
    markers += [known.handover for known in CALL_FORMATS.values() if known.handover]
    marker_ids = {}
    for marker in markers:
        token = vocabulary.token_id(marker)
        if token is not None and token in vocabulary.added_ids and token < vocab_size:
            marker_ids[marker] = token
    return ReplyForm(start, thinking, calls, conversation.toolset, marker_ids)


def _is_harmony(thinking: Thinking | None, calls: CallFormat | None) -> bool:
    return thinking == THINKING_FORMATS["harmony"] or calls == CALL_FORMATS["harmony"]


def _separates_channels(conversation: Conversation, vocabulary: Vocabulary) -> bool:
    """Where its markers are hidden tokens, harmony's raw text cannot be read, so only a caller who asks gets that."""
    if conversation.separate_reasoning is None and vocabulary.token_id(harmony.CHANNEL) in vocabulary.special_ids:
        return True
    return conversation.separates_reasoning


def _markers_of(thinkings: Iterable[Thinking | None], call_formats: Iterable[CallFormat | None]) -> list[str]:
    markers: list[str] = []
    for thinking in filter(None, thinkings):
        markers += [thinking.opener, thinking.closer]
    for call_format in filter(None, call_formats):
        markers += call_format.markers
    return markers


def _start_of(conversation: Conversation, prompt_end: str, thinking: Thinking) -> Start:
    """Only the reply's own beginning counts, since any earlier message may spell a marker."""
    begun = conversation.messages[-1].text if conversation.continue_final_message else ""
    if begun.strip():
        is_open = begun.lstrip().startswith(thinking.start) and thinking.closer not in begun
        return Start.MID_THOUGHT if is_open else Start.ANSWERING
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(thinking.start):
        return Start.THINKING
    if prompt_end.endswith(thinking.closer):
        return Start.ANSWERING
    return Start.MAY_THINK
