"""A choice of the formats of calls and of thinking, in place of those that the chat template shows."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from lorakeet.common.adapter_files import CHAT_FORMAT
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.scheduler.chat.calls.formats import CALL_FORMATS, CallFormat, Syntax
from lorakeet.scheduler.chat.thinking import THINKING_FORMATS, Thinking

T = TypeVar("T")

Auto = Literal["auto"]
AUTO: Auto = "auto"
NONE = "none"

Tag = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)]


class ThinkingTags(BaseModel):
    model_config = ConfigDict(extra="forbid")

    open: Tag
    close: Tag


class CallTags(BaseModel):
    model_config = ConfigDict(extra="forbid")

    like: str  # the format whose syntax stands between the tags
    open: Tag
    close: Tag | None = None


@dataclass(frozen=True)
class Overrides:
    """None means that the model makes no calls, or does not think."""

    calls: CallFormat | Auto | None = AUTO
    thinking: Thinking | Auto | None = AUTO

    @classmethod
    def named(cls, calls: str, thinking: str) -> Self:
        return cls(_call_format(calls), _thinking(thinking))

    def with_file(self, fields: dict[str, Any]) -> Self:
        """Applies the contents of an adapter's file."""
        unknown = fields.keys() - {"tool_calls", "reasoning"}
        if unknown:
            raise AdapterError(f"its {CHAT_FORMAT} has {quoted(min(unknown))}, but takes only tool_calls and reasoning")
        try:
            calls = _call_format(fields["tool_calls"]) if "tool_calls" in fields else self.calls
            thinking = _thinking(fields["reasoning"]) if "reasoning" in fields else self.thinking
        except ValidationError as error:
            fault = error.errors()[0]
            raise AdapterError(f"its {CHAT_FORMAT} has bad tags: {quoted(fault['loc'][0])}: {fault['msg']}") from None
        except ValueError as error:
            raise AdapterError(f"its {CHAT_FORMAT} is wrong: {error}") from None
        return replace(self, calls=calls, thinking=thinking)


def _call_format(choice: Any) -> CallFormat | Auto | None:
    if not isinstance(choice, dict):
        return _choose(choice, CALL_FORMATS, "tool calls")
    tags = CallTags.model_validate(choice)
    like = _look_up(tags.like, CALL_FORMATS, "tool calls")
    if like.syntax is Syntax.HARMONY:
        raise ValueError("harmony's calls are messages, and take no other tags")
    return CallFormat(like.syntax, tags.open, tags.close or "", like.padding, like.inner_markers)


def _thinking(choice: Any) -> Thinking | Auto | None:
    if not isinstance(choice, dict):
        return _choose(choice, THINKING_FORMATS, "reasoning")
    tags = ThinkingTags.model_validate(choice)
    return Thinking(tags.open, tags.close)


def _choose(name: Any, formats: dict[str, T], kind: str) -> T | Auto | None:
    if name == AUTO:
        return AUTO
    if name == NONE:
        return None
    return _look_up(name, formats, kind)


def _look_up(name: Any, formats: dict[str, T], kind: str) -> T:
    if not isinstance(name, str) or name not in formats:
        raise ValueError(f"{quoted(name)} is no format of {kind}; those are {', '.join(formats)}")
    return formats[name]
