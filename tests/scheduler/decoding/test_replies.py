"""Random replies within the grammar of a chat that has tools. The server's parser reads them, and jsonschema judges."""

import json
import re
from functools import cache
from random import Random

import jsonschema
import pytest

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.decoding.grammar_tokenizer import grammar_tokenizer
from lorakeet.scheduler.decoding.matcher import Matcher
from lorakeet.scheduler.decoding.rules import rule_of
from tests.support import tiny
from tests.support.matching import allowed_tokens, sample
from tests.support.schemas import DIGIT, SCHEMAS, TREE, WORD, record
from tests.support.tool_chats import QUESTION, calling, calls_of, prompt, read, tool
from tests.support.tool_templates import ORACLES, TEMPLATES, THINKERS, VOCABULARIES, served

NO_THINKING = {"template_arguments": '{"enable_thinking": false}', "separate_reasoning": False}
REQUIRED = {"tool_choice": pb.TOOL_CHOICE_REQUIRED}
WEATHER = record(town=WORD, day=DIGIT)
TOOLS = [tool("weather", WEATHER), tool("weather.now", record())]
MORE_SCHEMAS = [
    {"type": "string"},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"enum": ["5", 5, "true", "it's", " padded ", "a\nb", [1], {"a": "b"}]},
    {"anyOf": [WORD, DIGIT, {"type": "null"}]},
    {"type": "array", "items": {"enum": ["a", True]}, "maxItems": 3},
    {"type": "object", "additionalProperties": DIGIT},
]
PARAMETERS = [record(value=schema) | {"$defs": {"tree": TREE}} for schema in SCHEMAS + MORE_SCHEMAS]
PARAMETERS += [
    {"type": "object", "properties": {"a": DIGIT, "B": WORD, "c-d": DIGIT}, "required": ["B"]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    record(word={"$ref": "#/definitions/word"}) | {"definitions": {"word": WORD}},
]


@cache
def prepared(markers, marker_ids):
    return grammar_tokenizer(VOCABULARIES[markers], len(ORACLES[markers]), marker_ids)


class Writer:
    """Stands in for a model."""

    def __init__(self, door, name, markers, tools, constraint=None, **fields):
        self.oracle = ORACLES[markers]
        self.tokenizer = served(TEMPLATES[name], markers)
        self.message = pb.GenerateRequest(prompt=prompt([QUESTION], tools, **fields), **constraint or {})
        self.form = door.reply_form(self.message.prompt, self.tokenizer)
        self.rule = rule_of(self.message, self.form, [tiny.EOS], drops_first_space=False)
        self.grammar_tokenizer = prepared(markers, frozenset(self.form.marker_ids.values()))
        # Tokens that end something are likelier, or few replies would end.
        spellings = map(self.tokenizer.vocabulary.token_bytes, range(len(self.oracle)))
        self.weights = [25 if re.search(rb'["\'\]})>,]', spelling) else 1 for spelling in spellings]

    def random_answers(self, count):
        answers = []
        for seed in range(count):
            tokens = sample(Matcher(self.rule, self.grammar_tokenizer), Random(seed), self.weights, tiny.EOS, 600)
            if tokens is not None:
                answers.append(read(self.message, self.form, self.tokenizer, tokens))
        return answers

    def may_write(self, text):
        matcher = Matcher(self.rule, self.grammar_tokenizer)
        for token in self.oracle.encode(text, add_special_tokens=False):
            if token not in allowed_tokens(matcher.compute_mask()):
                return False
            matcher.consume([token])
        return tiny.EOS in allowed_tokens(matcher.compute_mask())


def as_template_writes(name, reply):
    chat = [QUESTION, reply]
    text = ORACLES["tokens"].apply_chat_template(chat, chat_template=TEMPLATES[name], tokenize=False)
    return text.split("assistant\n")[1].removesuffix("</s>")


@pytest.mark.parametrize(
    ("name", "markers"),
    [("hermes", "spelled"), ("qwen3.5", "tokens"), ("gemma4", "tokens"), ("gemma4", "spelled"), ("lfm2", "tokens")],
)
def test_required_arguments_fit_their_schema(door, name, markers):
    """The formats that are left out write JSON, as Hermes does."""
    checked = 0
    for parameters in PARAMETERS:
        writer = Writer(door, name, markers, [tool("f", parameters)], required_tool="f", **NO_THINKING)
        for answer in writer.random_answers(3):
            assert (answer.text, len(answer.tool_calls)) == ("", 1), parameters
            ((_, arguments),) = calls_of(answer)
            jsonschema.validate(arguments, parameters, format_checker=jsonschema.FormatChecker())
            checked += 1
    assert checked > 2.5 * len(PARAMETERS)


@pytest.mark.parametrize("markers", ORACLES)
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_takes_calls_as_the_template_writes_them(door, name, markers):
    def text_of(*calls):
        return as_template_writes(name, calling(*calls))

    good = ("weather", {"town": "Kö ln", "day": 3})
    parallel = [good] if name == "llama3" else [good, ("weather.now", {}), good]
    strict_tools = [tool("weather", WEATHER, strict=True), TOOLS[1]]
    for tools, choice in ((TOOLS, REQUIRED), (strict_tools, {})):
        writer = Writer(door, name, markers, tools, **choice, **NO_THINKING)
        assert writer.may_write(text_of(*parallel))
        assert not writer.may_write(text_of(("weather", {"town": "Köln", "day": 10})))
        assert not writer.may_write(text_of(("weather", {"day": 3})))
        assert not writer.may_write(text_of(("rain", {})))
        assert writer.may_write("It is warm.") == (choice != REQUIRED)

    single = Writer(door, name, markers, TOOLS, parallel_tool_calls=False, **REQUIRED, **NO_THINKING)
    assert single.may_write(text_of(good))
    assert not single.may_write(text_of(good, good))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_takes_lists_as_the_template_writes_them(door, name):
    lists = {"type": "array", "items": {"type": "array", "items": {"type": ["string", "boolean", "integer"]}}}
    writer = Writer(door, name, "tokens", [tool("f", record(lists=lists))], **REQUIRED, **NO_THINKING)
    assert writer.may_write(as_template_writes(name, calling(("f", {"lists": [["a", "it's", True, 12], []]}))))
    assert not writer.may_write(as_template_writes(name, calling(("f", {"lists": [[None]]}))))


@pytest.mark.parametrize("markers", ORACLES)
@pytest.mark.parametrize("name", THINKERS)
def test_a_schema_applies_after_the_thought_and_leaves_room_for_a_call(door, name, markers):
    def text_of(*calls, content=""):
        text = as_template_writes(name, calling(*calls, content=content, reasoning="Any {text} at all."))
        return text.removeprefix("<think>\n") if name == "qwen3.5" else text

    writer = Writer(door, name, markers, TOOLS, constraint={"json_schema": json.dumps(record(ok=DIGIT))})
    assert writer.may_write(text_of(content='{"ok": 1}'))
    assert writer.may_write(text_of(("weather.now", {})))
    assert not writer.may_write(text_of(content='{"ok": 10}'))
    assert not writer.may_write(text_of())
    assert writer.may_write('{"ok": 1}') == (name != "qwen3.5")  # whose prompt has opened the thought


@pytest.mark.parametrize("name", THINKERS)
def test_the_parser_agrees_with_the_grammar_about_where_a_thought_ends(door, name):
    schema = record(ok=WORD)
    writer = Writer(door, name, "tokens", [], constraint={"json_schema": json.dumps(schema)}, separate_reasoning=True)
    answers = writer.random_answers(20)
    assert any(answer.reasoning for answer in answers)
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize("name", TEMPLATES)
def test_many_tools_make_one_grammar(door, name):
    tools = [tool(f"tool_{index}", record(**{f"key_{index}": WORD}, day=DIGIT)) for index in range(128)]
    writer = Writer(door, name, "tokens", tools, parallel_tool_calls=False, **REQUIRED, **NO_THINKING)
    assert writer.may_write(as_template_writes(name, calling(("tool_127", {"key_127": "a", "day": 1}))))


@pytest.mark.parametrize(
    ("name", "parameters", "cause"),
    [
        ("hermes", {"type": "string"}, "must be object"),
        ("hermes", record(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("gemma4", record(a=False), "nsatisfiable"),
        ("qwen3.5", record(**{"a>b": DIGIT}), "cannot write the name"),
        ("lfm2", {"type": "object", "minProperties": 1}, "minProperties"),
    ],
)
def test_parameters_that_cannot_be_enforced_are_refused_with_the_tools_name(door, name, parameters, cause):
    writer = Writer(door, name, "tokens", [*TOOLS, tool("odd", parameters)], **REQUIRED)
    with pytest.raises(InvalidArgumentError, match=f"odd.*{cause}"):
        writer.may_write("")
