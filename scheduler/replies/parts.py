"""Collects the parts of a reply for its next message, without the white space that only sets them apart."""

import json
import re
from dataclasses import dataclass, field

from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.calls.formats import Call, CallFormat
from lorakeet.scheduler.chat.calls.ids import new_call_id
from lorakeet.scheduler.replies.form import WHITE_SPACE

STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*+"|Infinity|NaN')


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[pb.ToolCall] = field(default_factory=list)


class Trimmer:
    """Holds back a text's last white space until more follows it."""

    def __init__(self, trims_start: bool) -> None:
        self.trims_start = trims_start
        self.has_begun = False
        self.held = ""

    def push(self, new_text: str) -> str:
        text = self.held + new_text
        if self.trims_start and not self.has_begun:
            text = text.lstrip(WHITE_SPACE)
        sent = text.rstrip(WHITE_SPACE)
        self.held = text[len(sent) :]
        if sent:
            self.has_begun = True
        return sent


def call_message(call: Call, call_format: CallFormat) -> pb.ToolCall:
    """Raises ValueError if JSON cannot hold the arguments."""
    arguments = STRING_OR_CONSTANT.sub(_as_json, json.dumps(call.arguments, ensure_ascii=False))
    # protobuf refuses half of a surrogate pair.
    return pb.ToolCall(id=new_call_id(call_format), name=call.name, arguments=arguments)


def _as_json(word: re.Match[str]) -> str:
    if word[0] == "NaN":
        raise ValueError("NaN is not JSON")
    if word[0] == "Infinity":  # A number was too large for a float.
        return "1e999"
    return word[0]
