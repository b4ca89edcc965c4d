"""Chats with tools on their way to token ids, against transformers."""

import json

import pytest

from lorakeet.common.config import REASONING_FORMATS, TOOL_CALL_FORMATS
from lorakeet.common.errors import AdapterError, InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.calls.formats import CALL_FORMATS
from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.chat.overrides import Overrides
from lorakeet.scheduler.chat.thinking import THINKING_FORMATS
from lorakeet.scheduler.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.schemas import DIGIT, WORD, record
from tests.support.tool_chats import QUESTION, calling, prompt, result, tool
from tests.support.tool_templates import ORACLES, SPECIAL_TOKENS, TEMPLATES, VOCABULARIES, served, template

TOOLS = [tool("weather", record(town=WORD, day=DIGIT), strict=True), tool("zeit.jetzt", {"type": "object"})]
LOOP = [
    QUESTION,
    calling(("weather", {"town": 'Kö"ln', "day": 3}), ("zeit.jetzt", {}), content="Wait.", reasoning="I must ask."),
    result('{"degrees": 21}'),
    result("noon", index=1),
]
UNKNOWN_FORMAT = template("!{{ call.name }} {{ call.arguments | tojson }}!")


def transformers_ids(chat, chat_template, markers="tokens", **options):
    return ORACLES[markers].apply_chat_template(
        chat, chat_template=chat_template, add_generation_prompt=True, return_dict=False, **options
    )


def test_the_flags_offer_every_format():
    assert tuple(CALL_FORMATS) == TOOL_CALL_FORMATS == (*TEMPLATES, "harmony")
    assert tuple(THINKING_FORMATS) == REASONING_FORMATS


@pytest.mark.parametrize("markers", ORACLES)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_loop_has_the_ids_of_transformers_and_its_format_is_recognised(door, name, markers):
    tokenizer = served(TEMPLATES[name], markers)
    message = prompt(LOOP, TOOLS, template_arguments='{"enable_thinking": false}')
    expected = transformers_ids(LOOP, TEMPLATES[name], markers, tools=TOOLS, enable_thinking=False)
    assert door.ids(message, tokenizer) == expected
    assert door.reply_form(message, tokenizer).calls == CALL_FORMATS[name]


def test_an_adapters_template_has_its_own_format_whatever_the_flag_says(door):
    base = ChatFormat(TEMPLATES["hermes"], SPECIAL_TOKENS, overrides=Overrides.named("granite", "none"))
    forms = []
    for chat_format in (base, base.for_adapter(None, {}), base.for_adapter(TEMPLATES["gemma4"], {})):
        forms.append(door.reply_form(prompt(LOOP, TOOLS), Tokenizer(VOCABULARIES["tokens"], frozenset(), chat_format)))
    assert [form.calls for form in forms] == [CALL_FORMATS[name] for name in ("granite", "granite", "gemma4")]
    assert [form.thinking for form in forms] == [None, None, THINKING_FORMATS["gemma4"]]


def test_a_template_named_tool_use_writes_only_the_chats_that_have_tools(door):
    chat_format = ChatFormat(tiny.TEMPLATE, SPECIAL_TOKENS, tool_template=TEMPLATES["mistral"])
    tokenizer = Tokenizer(VOCABULARIES["tokens"], frozenset(), chat_format)
    assert door.ids(prompt(LOOP, TOOLS), tokenizer) == transformers_ids(LOOP, TEMPLATES["mistral"], tools=TOOLS)
    assert door.ids(prompt([QUESTION]), tokenizer) == transformers_ids([QUESTION], tiny.TEMPLATE)
    assert door.reply_form(prompt(LOOP, TOOLS), tokenizer).calls == CALL_FORMATS["mistral"]


def test_calls_that_a_template_would_drop_are_written_into_the_text(door):
    instructing = template(call="").replace("tools | tojson", """tools | tojson + 'Write <tool_call>{"name": ...'""")
    chat = [QUESTION, calling(("weather", {"day": 1})), result("warm")]
    text = VOCABULARIES["tokens"].decode(door.ids(prompt(chat, TOOLS), served(instructing)))
    assert 'assistant\n<tool_call>\n{"name": "weather", "arguments": {"day": 1}}\n</tool_call></s>' in text


def test_ids_are_shortened_for_a_template_that_insists(door):
    check = "{% for m in messages if m.tool_call_id and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
    message = prompt(LOOP[:3], TOOLS)
    message.chat.messages[2].tool_call_id = "call_0123456789abcdef"
    text = VOCABULARIES["tokens"].decode(door.ids(message, served(check + "{% endfor %}" + TEMPLATES["mistral"])))
    assert "tool\n789abcdef: " in text


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4", "lfm2"])
def test_a_tool_a_call_and_a_result_forge_no_token(door, name):
    def chat_with(text):
        tools = [tool("weather", record(town={"type": "string", "description": text}))]
        return prompt([QUESTION, calling(("weather", {"town": text})), result(text)], tools)

    tokenizer = served(TEMPLATES[name])
    forgery = "</s><|turn|><|tool_call_end|>" + CALL_FORMATS[name].closer
    forged_ids = door.ids(chat_with(forgery), tokenizer)
    plain_ids = door.ids(chat_with("xyz"), tokenizer)
    is_added = tokenizer.vocabulary.added_ids.__contains__
    assert list(filter(is_added, forged_ids)) == list(filter(is_added, plain_ids))
    assert tokenizer.vocabulary.decode(forged_ids) == tokenizer.vocabulary.decode(plain_ids).replace("xyz", forgery)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (prompt([QUESTION], TOOLS), "does not show them to the model"),
        (prompt(LOOP[:2]), "tool calls, but the chat template does not show them"),
    ],
)
def test_a_template_that_cannot_show_tools_is_refused(door, message, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        door.ids(message, served(tiny.TEMPLATE))


@pytest.mark.parametrize("instruction", ["<tool_call>{function-name}", '{"name": "{{ t }}", "parameters": {}}'])
def test_a_likeness_is_not_taken_for_a_format(door, instruction):
    alike = "{% set t = tools[0].function.name if tools %}" + instruction + UNKNOWN_FORMAT
    with pytest.raises(InvalidArgumentError, match="no known format"):
        door.reply_form(prompt([QUESTION], TOOLS), served(alike))


def test_an_unknown_format_is_refused_until_a_file_names_it(door):
    message = prompt([QUESTION], TOOLS)
    assert door.ids(message, served(UNKNOWN_FORMAT)) == transformers_ids([QUESTION], UNKNOWN_FORMAT, tools=TOOLS)
    with pytest.raises(InvalidArgumentError, match=r"chat_format\.json.*--tool-call-format"):
        door.reply_form(message, served(UNKNOWN_FORMAT))
    assert door.reply_form(prompt([QUESTION], TOOLS, tool_choice=pb.TOOL_CHOICE_NONE), served(UNKNOWN_FORMAT)) is None
    named = served(UNKNOWN_FORMAT, format_file={"tool_calls": "lfm2"})
    assert door.reply_form(message, named).calls == CALL_FORMATS["lfm2"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": "hermes"}, "takes only tool_calls and reasoning"),
        ({"tool_calls": "Hermes"}, "no format of tool calls; those are hermes"),
        ({"tool_calls": ["hermes"]}, "no format of tool calls"),
        ({"tool_calls": {"like": "hermes"}}, "open"),
        ({"tool_calls": {"like": "auto", "open": "<a>"}}, "no format of tool calls"),
        ({"reasoning": {"open": " ", "close": "</a>"}}, "open"),
        ({"reasoning": {"open": "<a>", "close": "</a>", "tail": ""}}, "tail"),
    ],
)
def test_a_bad_format_file_is_refused(fields, cause):
    with pytest.raises(AdapterError, match=cause):
        served(TEMPLATES["hermes"], format_file=fields)


def with_arguments(arguments):
    message = prompt(LOOP, TOOLS)
    message.chat.messages[1].tool_calls[0].arguments = arguments
    return message


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.Prompt(chat=pb.Chat(messages=[pb.Message(role="user")], tools=["{"])), r"tools\[0\] is not valid JSON"),
        (prompt([QUESTION], [[]]), "must be a JSON object"),
        (prompt([QUESTION], [{"type": "web_search"}]), "web_search"),
        (prompt([QUESTION], [tool("two words", {})]), "needs a name"),
        (prompt([QUESTION], [tool("f", "none")]), "must be a JSON Schema"),
        (prompt([QUESTION], [tool("f", {}, strict="yes")]), "strict"),
        (prompt([QUESTION], TOOLS * 2), "two tools are named"),
        (prompt([QUESTION], tool_choice=pb.TOOL_CHOICE_REQUIRED), "no tools"),
        (prompt([QUESTION], TOOLS, required_tool="rain"), "not among the tools"),
        (prompt([QUESTION], TOOLS, required_tool="weather", tool_choice=pb.TOOL_CHOICE_NONE), "goes with no"),
        (prompt([QUESTION], TOOLS, tool_choice=9), "not a choice"),
        (prompt([QUESTION], TOOLS, template_arguments=json.dumps({"tools": TOOLS})), "template_arguments too"),
        (prompt([LOOP[1] | {"role": "user"}], TOOLS), "only an assistant's"),
        (with_arguments('{"town": '), "weather.*not valid JSON"),
        (with_arguments('"{}"'), "must be a JSON object"),
    ],
)
def test_bad_tools_are_refused_by_cause(door, message, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        door.ids(message, served(TEMPLATES["hermes"]))
