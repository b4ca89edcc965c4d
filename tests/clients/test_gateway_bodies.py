"""The gRPC messages that bodies become, and the refusals of those that become none."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorakeet.clients.gateway import bodies, embeddings, routes, shape, tokens
from lorakeet.clients.gateway.errors import EXPECTED_ERRORS, BadRequestError, Failure, describe
from lorakeet.protos import inference_pb2 as pb

CONTEXT = 100
TURN = {"role": "user", "content": "a"}
CHAT = {"messages": [TURN]}
COMPLETION = {"prompt": "a"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
VLLM_DEFAULTS = {
    "length_penalty": 1.0,
    "use_beam_search": False,
    "include_stop_str_in_output": False,
    "spaces_between_special_tokens": True,
    "priority": 0,
    "continue_final_message": False,
    "echo": False,
    "session_id": "s1",
    "prompt_cache_retention": "24h",
    "structured_outputs": {"disable_any_whitespace": False},
}


def outcome(kind, data):
    """Returns the messages that a body's bytes become, or the failure that its sender is told of."""
    try:
        shape.Shape().add(data)
        if kind is embeddings.TextEmbeddings:
            return [embeddings.read_embeddings(data, CONTEXT).request]
        if kind is tokens.TokenizeChat:
            return [tokens.read_tokenize(data)[1]]
        body = kind.parse(data)
        if kind is routes.AdapterChange:
            return [pb.LoadAdapterRequest(name=body.lora_name, source=body.lora_path)]
        return [pb.GenerateRequest.FromString(message) for message in body.batch(CONTEXT).messages()]
    except EXPECTED_ERRORS as error:
        return describe(error)


def chat(**fields):
    return outcome(bodies.Chat, json.dumps(CHAT | fields).encode())


def completion(**fields):
    return outcome(bodies.Completion, json.dumps(COMPLETION | fields).encode())


def test_defaults_and_labels_change_nothing():
    assert chat(**VLLM_DEFAULTS, add_special_tokens=False) == chat()
    assert completion(**VLLM_DEFAULTS, add_special_tokens=True) == completion()
    hinted = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    history = {"role": "user", "content": [hinted], "parsed": {"a": 1}, "provider_specific_fields": {"refusal": None}}
    assert chat(messages=[history]) == chat()


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (chat, {"temprature": 0}, "temprature"),
        (chat, {"length_penalty": 2}, "length_penalty"),
        (chat, {"cache_salt": 7}, "cache_salt"),
        (chat, {"logit_bias": {"1": 1, "fox": 1}}, "the entry 'fox'"),
        (chat, {"blend": {"a": 1, "b": "half"}}, "the entry 'b'"),
        (chat, {"spaces_between_special_tokens": False}, "spaces_between_special_tokens"),
        (chat, {"priority": 1}, "priority"),
        (chat, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (chat, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (chat, {"include_reasoning": False, "logprobs": True}, "include_reasoning"),
        (chat, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (chat, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (chat, {"truncate_prompt_tokens": CONTEXT + 1}, "past the context"),
        (chat, {"truncate_prompt_tokens": -1, "max_tokens": CONTEXT}, "leaves no room"),
        (chat, {"tool_choice": "required"}, "without tools"),
        (chat, {"tools": [TOOL], "tool_choice": "any"}, "tool_choice must be"),
        (chat, {"tools": [TOOL], "tool_choice": {"type": "function"}}, "tool_choice must be"),
        (chat, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "'g', which is not among"),
        (chat, {"functions": [TOOL["function"]]}, "functions"),
        (completion, {"tools": [TOOL]}, "tools"),
        (chat, {"stream_options": {"include_usag": True}}, "include_usag"),
        (chat, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (chat, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "one constraint"),
        (chat, {"structured_outputs": {"regex": "a"}, "guided_regex": "b"}, "one constraint"),
        (chat, {"structured_outputs": {"json": {}}, "response_format": {"type": "json_object"}}, "one constraint"),
        (chat, {"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "needs the type"),
        (chat, {"chat_template_kwargs": {"a": float("nan")}}, "NaN"),
        (chat, {"messages": [TURN | {"reasoning": "a", "reasoning_content": "b"}]}, "differ"),
        (chat, {"messages": [TURN | {"content": [{"type": "text", "image_url": {"url": "a"}}]}]}, "must not have"),
        (chat, {"messages": [TURN | {"content": [{"type": "audio"}]}]}, "messages.0.content.0.type"),
        (completion, {"continue_final_message": True}, "continue_final_message"),
        (completion, {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
    ],
)
def test_what_would_be_ignored_is_refused(route, fields, cause):
    failure = route(**fields)
    assert failure.status == 400
    assert cause in failure.message


@pytest.mark.parametrize("route", [chat, completion])
def test_structured_outputs(route):
    assert route(structured_outputs={"regex": "a+"})[0].regex == "a+"
    assert route(structured_outputs={"choice": ["a", "b"]})[0].choices.options == ["a", "b"]
    for given_fields in ({"json": {"type": "object"}}, {"json": '{"type":"object"}'}, {"json_object": True}):
        assert json.loads(route(structured_outputs=given_fields)[0].json_schema) == {"type": "object"}


@pytest.mark.parametrize("reasoning_field", ["reasoning_content", "reasoning"])
def test_what_the_template_needs_is_passed_on(reasoning_field):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    [request] = chat(
        messages=[{"role": "user", "name": "ana", "content": parts}, {"role": "assistant", reasoning_field: "hm"}],
        chat_template_kwargs={"enable_thinking": False, "tone": None},
        continue_final_message=True,
        add_generation_prompt=False,
    )
    assert request.prompt.chat == pb.Chat(
        messages=[
            pb.Message(role="user", name="ana", parts=[pb.Part(text="a"), pb.Part(text="b")]),
            pb.Message(role="assistant", reasoning="hm", parts=[pb.Part(text="")]),
        ],
        template_arguments='{"enable_thinking": false, "tone": null}',
        continue_final_message=True,
        add_generation_prompt=False,
        separate_reasoning=True,
    )
    assert not chat()[0].prompt.chat.HasField("add_generation_prompt")


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low", "enable_thinking": True}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": False}},
            {"reasoning_effort": "low", "enable_thinking": False},
        ),
        ({"documents": [{"title": "a"}]}, {"documents": [{"title": "a"}]}),
    ],
)
def test_fields_that_become_template_arguments(fields, arguments):
    assert json.loads(chat(**fields)[0].prompt.chat.template_arguments) == arguments


def test_allowed_tools_leave_the_others_out():
    other = {"type": "function", "function": {"name": "g"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    [request] = chat(tools=[TOOL, other], tool_choice=choice)
    assert [json.loads(tool) for tool in request.prompt.chat.tools] == [other]
    assert request.prompt.chat.tool_choice == pb.TOOL_CHOICE_REQUIRED


@pytest.mark.parametrize(("fields", "kept"), [({}, CONTEXT - 1), ({"max_completion_tokens": 30}, CONTEXT - 30)])
def test_truncating_to_what_fits_leaves_room_for_the_output(fields, kept):
    assert chat(truncate_prompt_tokens=-1, **fields)[0].prompt.truncation == pb.Truncation(max_tokens=kept)


def test_each_choice_has_its_prompt_and_its_seed():
    requests = completion(prompt=["a", "b"], n=2, seed=-1, logit_bias={"7": float("-inf")})
    choices = [(request.prompt.text, request.sampling.seed) for request in requests]
    assert choices == [("a", 2**64 - 1), ("a", 0), ("b", 2**64 - 1), ("b", 0)]
    assert requests[3].sampling.logit_bias == {7: float("-inf")}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def trees(leaves, keys):
    return st.recursive(leaves, lambda tree: st.lists(tree, max_size=4) | st.dictionaries(keys, tree), max_leaves=8)


TEXTS = st.text(max_size=8) | st.sampled_from(["\ud800", "a\udfff", "\0", "x" * 5000, "9" * 5000, "data:;base64,é"])
HUGE = st.sampled_from([-1, 2**31, 2**32, 2**63, 2**64, -(2**64), 10**400, 10**4000, 1e39, 1e308])
LEAVES = st.none() | st.booleans() | st.integers(0, 5) | HUGE | st.floats() | TEXTS
VALUES = LEAVES | trees(LEAVES, TEXTS) | st.sampled_from([100, 157, 199, 300]).map(nested)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "auto"}}
SPOKEN = {"role": "assistant", "name": "a", "reasoning": "a", "content": [{"type": "text", "text": "a"}, IMAGE]}
SAMPLING = {"n": 2, "seed": 1, "logit_bias": {"1": 1}, "stop": ["a"], "stop_token_ids": [1], "temperature": 1}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
LOOP = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "a", "content": "a"}]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
VALID = [
    (bodies.Chat, {"messages": LOOP, "tools": [TOOL], "tool_choice": {"function": {"name": "f"}}}),
    (bodies.Chat, CHAT | {"tools": [TOOL], "tool_choice": ALLOWED, "blend": {"a": 1}, "truncate_prompt_tokens": 1}),
    (tokens.TokenizeChat, CHAT | {"tools": [TOOL], "documents": [{"title": "a"}]}),
    (bodies.Chat, {"messages": [TURN, SPOKEN], "chat_template_kwargs": {"a": 1}, "response_format": SCHEMA}),
    (bodies.Chat, CHAT | SAMPLING | {"structured_outputs": {"json": {"const": 1}}, "stream_options": {}}),
    (bodies.Completion, SAMPLING | {"prompt": [[1, 2], [3]], "structured_outputs": {"choice": ["a"]}}),
    (bodies.Completion, {"prompt": ["a", "b"], "guided_json": {"const": 1}, "echo": True}),
    (embeddings.TextEmbeddings, {"input": [[1], [2]], "dimensions": 4}),
    (routes.AdapterChange, {"lora_name": "a", "lora_path": "a"}),
]


def places(value):
    """Yields each container in a JSON value, with each of its keys or indexes."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def damaged_bodies(draw):
    """Takes a valid body, and changes one of its values, adds a field, or changes a few of its bytes."""
    kind, valid = draw(st.sampled_from(VALID))
    body = json.loads(json.dumps(valid))
    damage = draw(st.sampled_from(["value", "field", "bytes"]))
    if damage == "value":
        container, key = draw(st.sampled_from(list(places(body))))
        container[key] = draw(VALUES)
    if damage == "field":
        body[draw(st.sampled_from([*kind.model_fields, *kind.neutral_values]) | TEXTS)] = draw(VALUES)
    data = json.dumps(body).encode()
    if damage == "bytes":
        start = draw(st.integers(0, len(data)))
        inserted = draw(st.binary(max_size=3) | st.sampled_from([b"1e999", b"9" * 5000, b"\\ud800", b"\xed\xa0\x80"]))
        data = data[:start] + inserted + data[start + draw(st.integers(0, 3)) :]
    return kind, data


@settings(max_examples=200, suppress_health_check=[HealthCheck.too_slow])
@given(damaged_bodies())
def test_a_body_becomes_messages_or_a_clear_refusal(damaged):
    result = outcome(*damaged)
    if isinstance(result, Failure):
        assert result.status == 400
        assert result.message
        assert len(json.dumps(result.as_json(), ensure_ascii=False).encode()) < 4000
    else:
        assert result
        assert all(message.IsInitialized() for message in result)


def depth_of(value):
    if isinstance(value, dict):
        return depth_of(list(value.values()))
    if isinstance(value, list):
        return 1 + max(map(depth_of, value), default=0)
    return 0


LIKE_JSON = st.text('\\"[]{},a', max_size=6)


@settings(max_examples=150, suppress_health_check=[HealthCheck.too_slow])
@given(trees(LIKE_JSON, LIKE_JSON), st.integers(1, 7))
def test_depth_is_exact_however_a_body_is_cut(value, piece_size):
    def measure(depth):
        wrappers = depth - depth_of(value)
        data = ("[" * wrappers + json.dumps(value) + "]" * wrappers).encode()
        measured = shape.Shape()
        for start in range(0, len(data), piece_size):
            measured.add(data[start : start + piece_size])

    measure(shape.MAX_DEPTH)
    with pytest.raises(BadRequestError, match="nesting"):
        measure(shape.MAX_DEPTH + 1)
