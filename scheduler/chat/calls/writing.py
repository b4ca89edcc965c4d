"""Writes calls as a model would have, for a chat template that leaves that to its caller."""

import json
from collections.abc import Sequence
from typing import Any

from lorakeet.scheduler.chat import harmony
from lorakeet.scheduler.chat.calls.formats import GEMMA_QUOTE, MISTRAL_ARGUMENTS, Call, CallFormat, Syntax


def write_calls(calls: Sequence[Call], call_format: CallFormat) -> str:
    bodies = [_write_call(call, call_format.syntax) for call in calls]
    if call_format.syntax.is_list:
        bodies = [f"[{', '.join(bodies)}]"]
    opener = "" if call_format.is_unmarked else call_format.opener
    padding = call_format.padding
    return padding.join(f"{opener}{padding}{body}{padding}{call_format.closer}" for body in bodies)


def json_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def xml_value(value: Any) -> str:
    return value if isinstance(value, str) else json_value(value)


def python_value(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else json_value(value)


def gemma_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    if isinstance(value, dict):
        members = [f"{key}:{gemma_value(item)}" for key, item in value.items()]
        return f"{{{','.join(members)}}}"
    return json_value(value)


def _write_call(call: Call, syntax: Syntax) -> str:
    match syntax:
        case Syntax.HERMES | Syntax.ARRAY:
            return json_value({"name": call.name, "arguments": call.arguments})
        case Syntax.LLAMA:
            return json_value({"name": call.name, "parameters": call.arguments})
        case Syntax.MISTRAL:
            return f"{call.name}{MISTRAL_ARGUMENTS}{json_value(call.arguments)}"
        case Syntax.HARMONY:
            return f"{call.name}{harmony.CHANNEL}commentary json{harmony.MESSAGE}{json_value(call.arguments)}"
        case Syntax.XML:
            members = [
                f"<parameter={key}>\n{xml_value(value)}\n</parameter>\n" for key, value in call.arguments.items()
            ]
            return f"<function={call.name}>\n{''.join(members)}</function>"
        case Syntax.GEMMA:
            return f"call:{call.name}{gemma_value(call.arguments)}"
        case Syntax.PYTHON:
            members = [f"{key}={python_value(value)}" for key, value in call.arguments.items()]
            return f"{call.name}({', '.join(members)})"
