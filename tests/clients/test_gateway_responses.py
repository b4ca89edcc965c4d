"""/v1/responses, held to the openai package's types and stream helper.

A stand-in for the server shows what each request becomes, and plays replies that a tiny model could not write.
"""

import base64
import json

import grpc
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from lorakeet.protos import inference_pb2 as pb
from tests.support.calls import ask
from tests.support.gateway import Gateway, StandIn

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "The sky.", "parameters": CITY, "strict": True}
CLOCK = {"type": "function", "name": "clock"}
PARIS = pb.ToolCall(id="call_1", name="weather", arguments='{"city": "Paris"}')
ROME = pb.ToolCall(id="call_2", name="weather", arguments='{"city": "Rome"}')
USAGE = pb.Usage(prompt_tokens=20, cached_prompt_tokens=16, generated_tokens=7, reasoning_tokens=3)


class Player(StandIn):
    """Replies with `script`, in which a status ends the call."""

    def Generate(self, request, context):
        self.calls.append(request)
        for step in self.script:
            if isinstance(step, grpc.StatusCode):
                context.abort(step, "it went wrong")
            yield step


def end(reason=pb.FINISH_REASON_STOP, **fields):
    return pb.GenerateResponse(finish_reason=reason, usage=USAGE, **fields)


@pytest.fixture(scope="module")
def player():
    with Player() as running:
        yield running


@pytest.fixture(scope="module")
def gateway(player):
    with Gateway(player.address) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def api(gateway):
    return gateway.sdk()


@pytest.fixture(scope="module")
def sent_for(gateway, player):
    """Returns the Generate request that a body becomes. The reply, which repeats much of the body, must be valid."""

    def send(**fields):
        player.script = [end(text="ok")]
        whole(gateway, **fields)
        return player.calls[-1]

    return send


def whole(gateway, **fields):
    answer = gateway.ask(PATH, {"input": "hi", **fields})
    assert answer.status == 200, answer.body
    return Response.model_validate_json(answer.body, strict=True)


def streamed(gateway, **fields):
    answer = gateway.ask(PATH, {"input": "hi", "stream": True, **fields})
    assert answer.headers["content-type"].startswith("text/event-stream")
    events = []
    for block in answer.body.decode().removesuffix("\n\n").split("\n\n"):
        label, data = block.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "), strict=True)
        assert label == f"event: {event.type}"
        events.append(event)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def gist(items):
    """Returns the type, the status and the text of each item."""
    return [
        (item.type, item.status, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in items
    ]


def said(role, *texts, **fields):
    return pb.Message(role=role, parts=[pb.Part(text=text) for text in texts], **fields)


def test_instructions_and_opening_system_messages_become_one(sent_for):
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]},
        {"role": "developer", "content": "Hurry."},
    ]
    assert list(sent_for(instructions="Be brief.", input=items).prompt.chat.messages) == [
        said("system", "Be brief.\n\nBe kind."),
        said("user", "a", "b"),
        said("system", "Hurry."),
    ]


def test_an_image_arrives_as_its_bytes(sent_for):
    url = "data:image/png;base64," + base64.b64encode(b"\x89PNG").decode()
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    (message,) = sent_for(input=[{"role": "user", "content": content}]).prompt.chat.messages
    assert list(message.parts) == [pb.Part(image=b"\x89PNG")]


def test_a_replys_items_go_back_as_one_message(api, player):
    player.script = [end(pb.FINISH_REASON_TOOL_CALLS, reasoning="Hm.", text="Wait.", tool_calls=[PARIS, ROME])]
    items = [{"role": "user", "content": "hi"}]
    items += api.responses.parse(model="m", input=items, tools=[WEATHER]).output
    items.append({"type": "function_call_output", "call_id": "call_1", "output": "fog"})
    items.append(
        {"type": "function_call_output", "call_id": "call_2", "output": [{"type": "input_text", "text": "sun"}]}
    )
    api.responses.create(model="m", input=items, tools=[WEATHER])

    assert list(player.calls[-1].prompt.chat.messages) == [
        said("user", "hi"),
        said("assistant", "Wait.", reasoning="Hm.", tool_calls=[PARIS, ROME]),
        said("tool", "fog", tool_call_id="call_1"),
        said("tool", "sun", tool_call_id="call_2"),
    ]


def test_tools_are_nested_as_a_chat_template_expects(sent_for):
    chat = sent_for(tools=[WEATHER, CLOCK], parallel_tool_calls=False).prompt.chat
    assert list(chat.tools) == [
        '{"type": "function", "function": {"name": "weather", "description": "The sky.", '
        f'"parameters": {json.dumps(CITY)}, "strict": true}}}}',
        '{"type": "function", "function": {"name": "clock"}}',
    ]
    assert chat.HasField("parallel_tool_calls")
    assert not chat.parallel_tool_calls


@pytest.mark.parametrize(
    ("choice", "mode", "required_tool", "tool_count"),
    [
        ("auto", pb.TOOL_CHOICE_AUTO, "", 2),
        ("none", pb.TOOL_CHOICE_NONE, "", 2),
        ("required", pb.TOOL_CHOICE_REQUIRED, "", 2),
        (CLOCK, pb.TOOL_CHOICE_UNSPECIFIED, "clock", 2),
        ({"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}, pb.TOOL_CHOICE_REQUIRED, "", 1),
    ],
)
def test_tool_choice(sent_for, choice, mode, required_tool, tool_count):
    chat = sent_for(tools=[WEATHER, CLOCK], tool_choice=choice).prompt.chat
    assert (chat.tool_choice, chat.required_tool, len(chat.tools)) == (mode, required_tool, tool_count)


def test_a_format_goes_together_with_tools(api, player):
    class Place(BaseModel):
        city: str

    player.script = [end(reasoning="Hm.", text='{"city": "Rome"}')]
    response = api.responses.parse(model="m", input="hi", tools=[CLOCK], text_format=Place)
    assert response.output_parsed == Place(city="Rome")
    assert json.loads(player.calls[-1].json_schema)["required"] == ["city"]
    assert len(player.calls[-1].prompt.chat.tools) == 1


def test_settings_reach_the_server(sent_for):
    request = sent_for(
        model="pirate",
        max_output_tokens=9,
        temperature=0.5,
        top_k=3,
        seed=4,
        stop=["x"],
        reasoning={"effort": "none", "summary": "auto"},
        chat_template_kwargs={"tone": "dry"},
        text={"format": {"type": "json_object"}},
        include=["reasoning.encrypted_content"],
        store=False,
    )
    assert request.adapter == "pirate"
    assert request.sampling == pb.Sampling(temperature=0.5, top_k=3, seed=4)
    assert request.stopping == pb.Stopping(max_tokens=9, stop=["x"])
    assert json.loads(request.json_schema) == {"type": "object"}
    assert request.prompt.chat.separate_reasoning
    arguments = json.loads(request.prompt.chat.template_arguments)
    assert arguments == {"reasoning_effort": "none", "enable_thinking": False, "tone": "dry"}


def test_a_reply_has_its_usage_id_and_digest(gateway, player):
    player.script = [end(text="ok", header=pb.ReplyHeader(adapter_digests=["abc"]))]
    answer = gateway.ask(PATH, {"model": "pirate", "input": "hi", "request_id": "mine", "metadata": {"a": "b"}})
    response = Response.model_validate_json(answer.body)
    assert (response.id, response.model, response.metadata) == ("resp_mine", "pirate", {"a": "b"})
    assert (answer.headers["x-request-id"], answer.headers["x-adapter-digest"]) == ("mine", "abc")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (20, 7, 27)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (16, 3)


def test_the_events_of_a_stream_come_in_order(gateway, player):
    player.script = [
        pb.GenerateResponse(reasoning="Hm."),
        pb.GenerateResponse(text="Wa"),
        end(pb.FINISH_REASON_TOOL_CALLS, text="it.", tool_calls=[PARIS]),
    ]
    steps = [event.type.removeprefix("response.") for event in streamed(gateway, tools=[WEATHER])]
    opening = ["output_item.added", "content_part.added"]
    closing = ["content_part.done", "output_item.done"]
    assert steps == [
        *("created", "in_progress"),
        *(*opening, "reasoning_text.delta", "reasoning_text.done", *closing),
        *(*opening, "output_text.delta", "output_text.delta", "output_text.done", *closing),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


PIECES = st.text("a \né\u2028🦜", min_size=1, max_size=3)


@settings(max_examples=25)
@given(thoughts=st.lists(PIECES, max_size=3), rest=st.lists(PIECES | st.sampled_from([PARIS, ROME]), min_size=1))
def test_a_stream_adds_up_to_the_whole_reply(gateway, api, player, thoughts, rest):
    player.script = [pb.GenerateResponse(reasoning=thought) for thought in thoughts]
    for index, step in enumerate(rest):
        if isinstance(step, str):
            player.script.append(pb.GenerateResponse(text=step))
        else:
            call = pb.ToolCall(id=f"call_{index}", name=step.name, arguments=step.arguments)
            player.script.append(pb.GenerateResponse(tool_calls=[call]))
    player.script.append(end())

    texts = {"reasoning": "".join(thoughts), "message": "".join(step for step in rest if isinstance(step, str))}
    expected = [(kind, "completed", text) for kind, text in texts.items() if text]
    expected += [("function_call", "completed", step.arguments) for step in rest if not isinstance(step, str)]
    assert gist(whole(gateway).output) == expected

    added_up = [""] * len(expected)
    with api.responses.stream(model="m", input="hi") as stream:
        for event in stream:
            if event.type.endswith(".delta"):
                added_up[event.output_index] += event.delta
        assert gist(stream.get_final_response().output) == expected
    assert added_up == [text for _, _, text in expected]


@pytest.mark.parametrize(
    ("last", "status", "expected"),
    [
        (end(), "completed", [("message", "completed", "")]),
        (end(pb.FINISH_REASON_LENGTH), "incomplete", []),
        (end(pb.FINISH_REASON_LENGTH, reasoning="Hm"), "incomplete", [("reasoning", "incomplete", "Hm")]),
        (
            end(pb.FINISH_REASON_LENGTH, text="<tool_call>{", tool_calls=[PARIS]),
            "incomplete",
            [("message", "incomplete", "<tool_call>{"), ("function_call", "completed", PARIS.arguments)],
        ),
    ],
)
def test_a_reply_that_is_empty_or_cut_short(gateway, player, last, status, expected):
    player.script = [last]
    last_event = streamed(gateway)[-1]
    assert last_event.type == f"response.{status}"
    for response in (whole(gateway), last_event.response):
        assert (response.status, gist(response.output)) == (status, expected)
        if status == "incomplete":
            assert response.incomplete_details.reason == "max_output_tokens"


def test_a_failure_in_a_stream_keeps_what_was_written(gateway, player):
    player.script = [pb.GenerateResponse(text="So"), grpc.StatusCode.UNAVAILABLE]
    last_event = streamed(gateway)[-1]
    assert last_event.type == "response.failed"
    assert (last_event.response.error.code, last_event.response.error.message) == ("server_error", "it went wrong")
    assert gist(last_event.response.output) == [("message", "incomplete", "So")]


@pytest.mark.parametrize("stream", [False, True])
def test_the_servers_refusal_has_its_own_status(api, player, stream):
    player.script = [grpc.StatusCode.NOT_FOUND]
    with pytest.raises(openai.NotFoundError, match="it went wrong"):
        api.responses.create(model="m", input="hi", stream=stream)


def from_user(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "nothing is stored"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "nothing is stored"),
        ({"store": True}, "store", "nothing is stored"),
        ({"background": True}, "background", "nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "item_reference"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content", "not supported"),
        ({"input": [{"type": ["message"]}]}, "input", "needs a type"),
        ({"input": [{"type": "function_call_output", "output": "fog"}]}, "input", "call_id"),
        ({"input": None}, "input", "required"),
        (from_user({"type": "input_file", "file_id": "file_1"}), "input", "input_file"),
        (from_user({"type": "input_image", "file_id": "file_1"}), "file_id", "not supported"),
        (from_user({"type": "input_image", "image_url": "a.png"}), "input", "data URL"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [{"type": "custom", "name": "sql"}]}, "tools", "custom"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "name"),
        ({"tools": [CLOCK], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "other"),
        ({"tool_choice": "required"}, "tool_choice", "without tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "needs a schema"),
        ({"text": {"format": {"type": "json_object"}}, "structured_outputs": {"regex": "a"}}, "text.format", "one"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"temperature": "warm"}, "temperature", "number"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(gateway, player, fields, param, cause):
    calls_before = len(player.calls)
    answer = gateway.ask(PATH, {"input": "hi", **fields})
    assert (answer.status, answer.error["param"]) == (400, param)
    assert cause in answer.error["message"]
    assert len(player.calls) == calls_before


def test_a_number_that_json_lacks_is_refused_even_in_a_tool_that_is_not_allowed(gateway):
    tools = [CLOCK, WEATHER | {"parameters": {"maximum": float("inf")}}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}
    answer = gateway.ask(PATH, {"input": "hi", "tools": tools, "tool_choice": choice})
    assert (answer.status, answer.error["param"]) == (400, "tools")


def test_a_stored_response_is_never_found(api):
    for ask_for in (api.responses.retrieve, api.responses.delete, api.responses.cancel):
        with pytest.raises(openai.NotFoundError, match="not stored"):
            ask_for("resp_1")


def test_a_real_server_answers_as_it_does_over_grpc(server):
    chat = [{"role": "system", "content": "the dog"}, {"role": "user", "content": "the fox"}]
    expected = ask(server, chat, adapter="r4", seed=5, max_tokens=12, min_tokens=12)
    body = {"model": "r4", "instructions": "the dog", "input": "the fox"}
    body |= {"seed": 5, "max_output_tokens": 12, "min_tokens": 12}
    with Gateway(server.address) as gateway:
        for response in (whole(gateway, **body), streamed(gateway, **body)[-1].response):
            assert (response.status, response.output_text) == ("incomplete", expected.text)
            assert response.usage.output_tokens == 12
