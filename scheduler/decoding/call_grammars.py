"""The grammar of a reply's tool calls."""

from typing import Any

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.scheduler.chat import harmony
from lorakeet.scheduler.chat.calls.formats import MISTRAL_ARGUMENTS, CallFormat, Syntax
from lorakeet.scheduler.chat.calls.writing import json_value
from lorakeet.scheduler.chat.tools import Toolset
from lorakeet.scheduler.decoding.argument_grammars import GemmaArguments, PythonArguments, XmlArguments
from lorakeet.scheduler.decoding.dead_ends import refuse_dead_ends
from lorakeet.scheduler.decoding.grammars import schema_error
from lorakeet.scheduler.decoding.lark import Lark, either, literal, regex
from lorakeet.scheduler.schemas.shapes import KEYWORDS
from lorakeet.scheduler.schemas.subschemas import Schema

ANY_ARGUMENTS = {"type": "object"}
GAP = regex(r"[ \n]{1,2}") + "?"  # Templates differ in the white space around their tags.


def calls_after_opener(lark: Lark, call_format: CallFormat, toolset: Toolset) -> str:
    """All of a reply's calls, but for the opener of the first."""
    body = lark.rule(either(one_call(lark, call_format.syntax, name, toolset) for name in toolset.parameters))
    may_repeat = toolset.may_call_several and not call_format.is_unmarked
    if call_format.syntax.is_list:
        more_calls = f'(", " {body})*' if may_repeat else ""
        body = f'"[" {body} {more_calls} "]"'
        may_repeat = False

    block = lark.rule(f"{GAP} {body}")
    if call_format.closer:
        block = lark.rule(f"{block} {GAP} {lark.text(call_format.closer)}")
    if not may_repeat:
        return block
    handover = f"({lark.text(call_format.handover)})?" if call_format.handover else ""
    return lark.rule(f"{block} {GAP} ({lark.text(call_format.opener)} {block} {GAP})* {handover}")


def one_call(lark: Lark, syntax: Syntax, name: str, toolset: Toolset) -> str:
    try:
        schema = ANY_ARGUMENTS
        if name in toolset.enforced:
            schema = _checked(toolset.parameters[name])
        return _call_in_syntax(lark, syntax, name, schema)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the parameters of the tool {quoted(name)} cannot be enforced: {error}") from None


def _call_in_syntax(lark: Lark, syntax: Syntax, name: str, schema: Schema) -> str:
    match syntax:
        case Syntax.HERMES | Syntax.ARRAY:
            return _json_call(lark, name, "arguments", schema)
        case Syntax.LLAMA:
            return _json_call(lark, name, "parameters", schema)
        case Syntax.MISTRAL:
            return f"{lark.text(name + MISTRAL_ARGUMENTS)} {_json_arguments(lark, schema)}"
        case Syntax.HARMONY:
            return f"{_harmony_header(lark, name)} {_json_arguments(lark, schema)} ({lark.text(harmony.CALL)})?"
        case Syntax.XML:
            head = literal(f"<function={name}>\n")
            return f'{head} {XmlArguments(lark, schema).arguments()} "</function>"'
        case Syntax.GEMMA:
            return f"{literal(f'call:{name}')} {GemmaArguments(lark, schema).arguments()}"
        case Syntax.PYTHON:
            return f'{literal(f"{name}(")} {PythonArguments(lark, schema).arguments()} ")"'


def _harmony_header(lark: Lark, name: str) -> str:
    """The template writes the recipient before the channel, and the model usually after it."""
    recipient = f" {harmony.RECIPIENT}{harmony.FUNCTIONS}{name}"
    channel = f"{harmony.CHANNEL}commentary"
    orders = either(lark.text(f"{first}{second} ") for first, second in ((recipient, channel), (channel, recipient)))
    return f"{orders} ({lark.text(harmony.CONSTRAIN)})? {lark.text(f'json{harmony.MESSAGE}')}"


def _json_call(lark: Lark, name: str, key: str, schema: Schema) -> str:
    head = literal(f'{{"name": {json_value(name)}, "{key}": ')
    return f'{head} {_json_arguments(lark, schema)} "}}"'


def _json_arguments(lark: Lark, schema: Schema) -> str:
    """A function takes only the arguments that it lists, even if its schema does not trouble to say so."""
    only_lists = "properties" in schema and schema.keys() & KEYWORDS <= {"type", "properties", "required"}
    closed: dict[str, Any] = {}
    if only_lists and set(schema.get("required", ())) <= schema["properties"].keys():
        closed["additionalProperties"] = False
    return lark.json(schema | closed | ANY_ARGUMENTS)


def _checked(schema: Schema) -> Schema:
    declared = schema.get("type", "object")
    if "object" not in (declared if isinstance(declared, list) else [declared]):
        raise InvalidArgumentError("their type must be object")
    error = schema_error(schema | ANY_ARGUMENTS)
    if error:
        raise InvalidArgumentError(error)
    refuse_dead_ends(schema)
    return schema
