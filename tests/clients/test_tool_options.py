"""How the Python client writes tools, calls, results and a prompt's options into a request."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage

from lorakeet.clients.messages import generate_request
from lorakeet.protos import inference_pb2 as pb

QUESTION = [{"role": "user", "content": "Is it warm in Århus?"}]
TOOL = {"type": "function", "function": {"name": "weather", "description": "In °C.", "parameters": {"type": "object"}}}
CALL = pb.ToolCall(id="c1", name="weather", arguments='{"city": "Århus"}')
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": CALL.arguments}}


def chat_of(messages=QUESTION, **options):
    return generate_request(messages, options).prompt.chat


def test_a_tool_is_a_mapping_or_text_that_is_sent_as_written():
    text = json.dumps(TOOL, indent=1)
    assert chat_of(tools=[TOOL, text]).tools == [json.dumps(TOOL, ensure_ascii=False), text]


@pytest.mark.parametrize(
    ("given", "choice", "name"),
    [
        (None, pb.TOOL_CHOICE_UNSPECIFIED, ""),
        ("auto", pb.TOOL_CHOICE_AUTO, ""),
        ("none", pb.TOOL_CHOICE_NONE, ""),
        ("required", pb.TOOL_CHOICE_REQUIRED, ""),
        ("weather", pb.TOOL_CHOICE_REQUIRED, "weather"),
        ({"type": "function", "function": {"name": "weather"}}, pb.TOOL_CHOICE_REQUIRED, "weather"),
        ({"type": "function", "function": {"name": "none"}}, pb.TOOL_CHOICE_REQUIRED, "none"),
    ],
)
def test_tool_choice(given, choice, name):
    chat = chat_of(tools=[TOOL], tool_choice=given)
    assert (chat.tool_choice, chat.required_tool) == (choice, name)


def test_false_is_sent_and_none_is_not():
    chat = chat_of(parallel_tool_calls=False, separate_reasoning=None)
    assert chat.HasField("parallel_tool_calls")
    assert not chat.parallel_tool_calls
    assert not chat.HasField("separate_reasoning")


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": pb.GenerateResponse(tool_calls=[CALL]).tool_calls},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": {"city": "Århus"}}}],
        },
        ChatCompletionMessage(role="assistant", tool_calls=[OPENAI_CALL]).model_dump(exclude_none=True),
    ],
)
def test_every_form_of_a_call_gives_the_same_message(message):
    result = {"role": "tool", "tool_call_id": "c1", "content": "19"}
    assert chat_of([*QUESTION, message, result]).messages[1:] == [
        pb.Message(role="assistant", tool_calls=[CALL]),
        pb.Message(role="tool", tool_call_id="c1", parts=[pb.Part(text="19")]),
    ]


@pytest.mark.parametrize("keys", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
def test_reasoning_has_two_names(keys):
    message = {"role": "assistant", "content": "Yes."} | dict.fromkeys(keys, "Hm.")
    assert chat_of([message]).messages[0].reasoning == "Hm."


def test_a_text_prompt_takes_the_options_that_are_not_a_chats():
    truncation = {"max_tokens": 7, "keep_start": True}
    options = {"add_special_tokens": False, "truncation": truncation, "grammar": 'start: "a"', "keep_stop_string": True}
    request = generate_request("fox", options)
    assert request.prompt == pb.Prompt(text="fox", add_special_tokens=False, truncation=pb.Truncation(**truncation))
    assert request.grammar == 'start: "a"'
    assert request.stopping.keep_stop_string


def test_options_replace_those_of_a_ready_prompt_in_a_copy():
    ready = pb.Prompt(chat=pb.Chat(tools=["{}"], required_tool="old"))
    chat = chat_of(ready, tools=["{ }"], tool_choice="auto")
    assert chat == pb.Chat(tools=["{ }"], tool_choice=pb.TOOL_CHOICE_AUTO)
    assert ready.chat == pb.Chat(tools=["{}"], required_tool="old")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("fox", {"tools": [TOOL]}, "only a chat takes tools"),
        ("fox", {"grammar": "a", "regex": "b"}, "not grammar and regex"),
        ("fox", {"truncation": 5}, "truncation takes a mapping"),
        ("fox", {"truncation": {"max_token": 5}}, "max_token"),
        (QUESTION, {"tools": TOOL}, "tools takes a list"),
        (QUESTION, {"tools": [print]}, "a tool must be a mapping or JSON text"),
        (QUESTION, {"tool_choice": ""}, "tool_choice takes"),
        (QUESTION, {"tool_choice": {"type": "custom", "function": {"name": "f"}}}, "tool_choice takes"),
        ([{"role": "assistant"}], {}, "needs role and content"),
        ([{"role": "assistant", "tool_calls": OPENAI_CALL}], {}, "tool_calls takes a list"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], {}, "a tool call is"),
        ([{"role": "assistant", "content": "", "reasoning": "a", "reasoning_content": "b"}], {}, "differ"),
        ([{"role": "tool", "content": {"degrees": 19}}], {}, "not dict"),
        ([{"role": "tool", "content": 19}], {}, "not int"),
    ],
)
def test_mistakes_are_named(prompt, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        generate_request(prompt, options)
