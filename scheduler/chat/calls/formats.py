"""The formats in which models write tool calls. A format is only data: some tags around one syntax."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from lorakeet.scheduler.chat import harmony

MISTRAL_ARGUMENTS = "[ARGS]"
MISTRAL_CALL_ID = "[CALL_ID]"
GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Syntax(Enum):
    """How the text between the tags is written. Each comment shows a call of f with x="a"."""

    HERMES = auto()  # {"name": "f", "arguments": {"x": "a"}}
    LLAMA = auto()  # {"name": "f", "parameters": {"x": "a"}}
    ARRAY = auto()  # [{"name": "f", "arguments": {"x": "a"}}]
    MISTRAL = auto()  # f[ARGS]{"x": "a"}
    XML = auto()  # <function=f> <parameter=x> a </parameter> </function>, on five lines
    GEMMA = auto()  # call:f{x:<|"|>a<|"|>}
    PYTHON = auto()  # [f(x='a')]
    HARMONY = auto()  # f<|channel|>commentary json<|message|>{"x": "a"}

    @property
    def is_list(self) -> bool:
        """All of a reply's calls share one pair of tags."""
        return self in (Syntax.ARRAY, Syntax.PYTHON)


@dataclass(frozen=True)
class CallFormat:
    syntax: Syntax
    opener: str
    closer: str = ""  # Without one, a call lasts until the next opener or the reply's end.
    padding: str = ""  # inside the tags, and between two calls
    inner_markers: tuple[str, ...] = ()
    handover: str = ""  # With this the model waits for the results. Not every checkpoint lists it as an end token.
    is_unmarked: bool = False  # A reply that starts with a brace is one call, even without the opener.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.opener, self.closer, *self.inner_markers) if marker)


CALL_FORMATS = {
    "hermes": CallFormat(Syntax.HERMES, "<tool_call>", "</tool_call>", padding="\n"),
    "qwen3.5": CallFormat(Syntax.XML, "<tool_call>", "</tool_call>", padding="\n"),
    "llama3": CallFormat(Syntax.LLAMA, "<|python_tag|>", handover="<|eom_id|>", is_unmarked=True),
    "mistral": CallFormat(Syntax.MISTRAL, "[TOOL_CALLS]", inner_markers=(MISTRAL_ARGUMENTS, MISTRAL_CALL_ID)),
    "mistral-array": CallFormat(Syntax.ARRAY, "[TOOL_CALLS]"),
    "granite": CallFormat(Syntax.ARRAY, "<|tool_call|>"),
    "gemma4": CallFormat(
        Syntax.GEMMA, "<|tool_call>", "<tool_call|>", inner_markers=(GEMMA_QUOTE,), handover="<|tool_response>"
    ),
    "lfm2": CallFormat(Syntax.PYTHON, "<|tool_call_start|>", "<|tool_call_end|>"),
    "harmony": CallFormat(
        Syntax.HARMONY, f" {harmony.RECIPIENT}{harmony.FUNCTIONS}", harmony.CALL, inner_markers=harmony.MARKERS
    ),
}
