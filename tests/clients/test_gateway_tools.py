"""Tool calls and reasoning through the openai package, from a real server whose model recites a script."""

import json
from itertools import pairwise
from typing import Literal

import openai
import pydantic
import pytest
import torch

from scripts.server import Server
from tests.support import tiny
from tests.support.gateway import Gateway

TEMPLATE = """
{%- if tools %}<|turn|>tools{% for tool in tools %} {{ tool | tojson }}{% endfor %}</s>{% endif -%}
{%- if reasoning_effort %}<|turn|>effort {{ reasoning_effort }}</s>{% endif -%}
{%- for m in messages -%}
    <|turn|>{{ m.role }} {{ m.tool_call_id }} {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>
    {%- endif -%}
    {{- m.content -}}
    {%- for call in m.tool_calls -%}
        <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
    {%- endfor -%}
    </s>
{%- endfor -%}
<|turn|>assistant
{%- if enable_thinking is false %}<think></think>
{%- elif tools and messages[-1].role == "user" %}?
{%- else %}!
{%- endif -%}
"""
# Each piece is a token, and follows the one before it. A script starts with the last token of a prompt.
SCRIPTS = [
    [
        "?",
        "<think>Two ",
        "cities.</th",
        'ink><tool_call>\n{"name": "weather", "argu',
        'ments": {"city": "Zürich"}}\n</tool_',
        'call>\n<tool_call>\n{"name": "weather", ',
        '"arguments": {"city": "Oslo"}}\n</tool_call>\n',
    ],
    ["!", "<think>I know ", "enough.</think>It is ", "foggy."],
    [">", "Quick ", "answer."],
]
CALLS = [("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"})]
QUESTION = [{"role": "user", "content": "the fox"}]


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": schema}}


TOOLS = [tool("weather", city={"type": "string"}), tool("clock", zone={"enum": ["UTC"]})]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([piece for script in SCRIPTS for piece in script[1:]])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def gateway(tokenizer, tmp_path_factory):
    """The model's layers add nothing, so its head sees only the last token."""
    folder = tiny.save_model(tmp_path_factory.mktemp("scripted"), vocab_size=len(tokenizer), tie_word_embeddings=False)
    model = tiny.load_model(folder).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            parameter.zero_()
    model.model.norm.weight.fill_(1)
    directions = torch.nn.functional.normalize(model.model.embed_tokens.weight)
    for script in SCRIPTS:
        for token, following in pairwise([*tokenizer.convert_tokens_to_ids(script), tiny.EOS]):
            model.lm_head.weight[following] += 10 * directions[token]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    with Server(folder, "--served-model-name", "parrot") as server, Gateway(server.address) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log + server.log


@pytest.fixture(scope="module")
def api(gateway):
    with gateway.sdk() as api:
        yield api


def answer(api, messages=QUESTION, **fields):
    """Returns the whole reply, once the SDK is seen to rebuild the same from a stream."""
    options = {"model": "parrot", "messages": messages, "extra_body": {"max_tokens": 200, "temperature": 0} | fields}
    whole = api.chat.completions.create(**options)
    with api.chat.completions.stream(**options) as stream:
        for _ in stream:
            pass
        rebuilt = stream.current_completion_snapshot.choices[0]

    choice = whole.choices[0]
    assert rebuilt.finish_reason == choice.finish_reason
    assert rebuilt.message.content == (choice.message.content or "")
    assert calls_of(rebuilt.message) == calls_of(choice.message)
    for name in ("reasoning", "reasoning_content"):
        assert getattr(rebuilt.message, name, None) == getattr(choice.message, name) == choice.message.reasoning
    return whole


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_a_loop_of_calls_results_and_an_answer(api, gateway, tokenizer):
    first = answer(api, tools=TOOLS).choices[0]
    assert (first.finish_reason, first.message.content, first.message.reasoning) == ("tool_calls", None, "Two cities.")
    assert calls_of(first.message) == CALLS
    ids = [call.id for call in first.message.tool_calls]
    assert len(set(ids)) == 2

    results = [{"role": "tool", "tool_call_id": id_, "content": "fog"} for id_ in ids]
    history = [*QUESTION, first.message.model_dump(), *results]
    second = answer(api, history, tools=TOOLS, return_token_ids=True)
    choice = second.choices[0]
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "It is foggy.", None)
    assert choice.message.reasoning == "I know enough."
    assert second.usage.completion_tokens_details.reasoning_tokens == 2

    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    called = {"role": "assistant", "content": "", "reasoning_content": "Two cities.", "tool_calls": calls}
    expected = tokenizer.apply_chat_template([*QUESTION, called, *results], tools=TOOLS, return_dict=False)
    assert second.prompt_token_ids == expected
    assert json.loads(gateway.ask("/tokenize", {"messages": history, "tools": TOOLS}).body)["tokens"] == expected


def test_one_call_at_a_time(api):
    choice = answer(api, tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", CALLS[:1])


def test_no_tool_may_be_called(api):
    choice = answer(api, tools=TOOLS, tool_choice="none").choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert choice.message.content.count("<tool_call>") == 2


def test_a_call_that_is_cut_short_is_text(api):
    choice = answer(api, tools=TOOLS, max_tokens=3).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content == '<tool_call>\n{"name": "weather", "argu'


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}},
        {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False},
    ],
    ids=["named", "required"],
)
def test_a_call_may_be_forced(api, fields):
    choice = answer(api, reasoning_effort="none", **fields).choices[0]
    assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", [("clock", {"zone": "UTC"})])


def test_the_sdks_parsed_calls_can_be_sent_back(api):
    class Clock(pydantic.BaseModel):
        zone: Literal["UTC"]

    options = {"model": "parrot", "tools": [openai.pydantic_function_tool(Clock)], "temperature": 0}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    message = api.chat.completions.parse(messages=QUESTION, **options, **forced).choices[0].message
    [call] = message.tool_calls
    assert call.function.parsed_arguments == Clock(zone="UTC")
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    reply = api.chat.completions.create(messages=history, tool_choice="none", **options)
    assert reply.choices[0].message.content == "It is foggy."


@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, "I know enough.", "It is foggy."),
        ({"reasoning_effort": "high"}, "I know enough.", "It is foggy."),
        ({"reasoning_effort": "none"}, None, "Quick answer."),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None, "Quick answer."),
        ({"include_reasoning": False}, None, "It is foggy."),
        ({"separate_reasoning": False}, None, "<think>I know enough.</think>It is foggy."),
        ({"max_tokens": 1}, "I know", ""),
    ],
)
def test_reasoning(api, fields, reasoning, content):
    message = answer(api, **fields).choices[0].message
    assert (message.reasoning, message.content) == (reasoning, content)


def test_logprobs_cover_reasoning_too(api):
    entries = answer(api, logprobs=True, stop="never").choices[0].logprobs.content
    assert [entry.token for entry in entries] == SCRIPTS[1][1:]


def test_what_open_webui_sends(api):
    """It offers its own tools in every chat, streams, and gives a message of calls an empty content."""
    [model] = api.models.list()
    assert model.id == "parrot"
    no_arguments = {"name": "now", "description": "", "parameters": {"properties": {}, "type": "object"}}
    tools = [*TOOLS, {"type": "function", "function": no_arguments}]
    call = {"id": "call_1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    history = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"hour": 12}'},
    ]
    chunks = api.chat.completions.create(model=model.id, messages=history, tools=tools, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is foggy."


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [TOOLS[0], TOOLS[0]]}, "two tools are named"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]}, "JSON"),
    ],
)
def test_bad_tools_are_refused_by_cause(api, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        api.chat.completions.create(**{"model": "parrot", "messages": QUESTION} | fields)
