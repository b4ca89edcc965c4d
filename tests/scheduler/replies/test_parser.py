"""Replies parted into reasoning, text and calls. transformers runs the template that writes each."""

import json
import re
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.policy.request import End
from lorakeet.scheduler.replies.parser import ReplyParser
from tests.support import tiny
from tests.support.tool_chats import QUESTION, calling, calls_of, prompt, read, respond, tool
from tests.support.tool_templates import ORACLES, TEMPLATES, THINKERS, served

TYPES = {"text": "string", "whole-number": "integer", "ratio": "number", "flag": "boolean", "items": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [tool("f", PARAMETERS), tool("files.read-all", PARAMETERS)]

FRAGMENTS = [*"\"'\\\n ,:=(){}[]<>", "fox", "é", "🐢", "5", "true", "None", "\\n", "f(", "call:", "</function>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
SCALARS = TEXTS | st.integers() | st.booleans() | st.none()
VALUES = st.recursive(
    SCALARS, lambda values: st.lists(values) | st.dictionaries(st.sampled_from("ab"), values), max_leaves=4
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "whole-number": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
        "items": st.lists(VALUES, max_size=2),
    },
)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "files.read-all"]), ARGUMENTS), max_size=3)
PROSE = st.sampled_from(["", "Sure, print(x=1) works.", "a < b\n\n[1] é"])


class Model:
    """One format, as a server reads it."""

    def __init__(self, door, name, markers="tokens", tools=TOOLS, format_file=None, **fields):
        self.name = name
        self.oracle = ORACLES[markers]
        self.tokenizer = served(TEMPLATES[name], markers, format_file)
        self.message = pb.GenerateRequest(prompt=prompt([QUESTION], tools, **fields))
        self.form = door.reply_form(self.message.prompt, self.tokenizer)

    def write(self, reply):
        """Returns the text with which the model would give this message."""
        render = self.oracle.apply_chat_template
        opening = render([QUESTION], chat_template=TEMPLATES[self.name], tokenize=False, add_generation_prompt=True)
        whole = render([QUESTION, reply], chat_template=TEMPLATES[self.name], tokenize=False)
        assert whole.startswith(opening)
        return whole.removeprefix(opening).removesuffix("</s>")

    def encode(self, text, **options):
        return self.oracle.encode(text, add_special_tokens=False, **options)

    def read(self, text, end=End.STOP):
        tokens = self.encode(text) + [tiny.EOS] * (end is End.STOP)
        return read(self.message, self.form, self.tokenizer, tokens, end)


model_of = cache(Model)


@pytest.mark.parametrize("markers", ORACLES)
@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=30)
@given(calls=CALLS, content=PROSE, reasoning=PROSE)
def test_what_a_template_writes_is_read_back(door, name, markers, calls, content, reasoning):
    if name == "llama3" and calls:
        calls, content = calls[:1], ""
    if name not in THINKERS:
        reasoning = ""
    if name == "qwen3.5":
        reasoning = reasoning or "Its prompt opens a thought."
    model = model_of(door, name, markers)
    answer = model.read(model.write(calling(*calls, content=content, reasoning=reasoning)))
    assert (answer.reasoning, answer.text, calls_of(answer)) == (reasoning, content, calls)
    assert answer.finish_reason == (pb.FINISH_REASON_TOOL_CALLS if calls else pb.FINISH_REASON_STOP)
    assert len({call.id for call in answer.tool_calls}) == len(calls)


def parts_of(form, pieces, is_cut_short):
    parser = ReplyParser(form)
    taken = []
    for piece in pieces:
        parser.push(piece)
        taken.append(parser.take_parts())
    parser.finish(is_cut_short)
    taken.append(parser.take_parts())
    calls = [(call.name, call.arguments) for parts in taken for call in parts.calls]
    return "".join(parts.reasoning for parts in taken), "".join(parts.text for parts in taken), calls


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=80)
@given(data=st.data(), is_cut_short=st.booleans(), is_parallel=st.booleans())
def test_deltas_add_up_to_the_whole_wherever_a_marker_is_split(door, name, data, is_cut_short, is_parallel):
    model = model_of(door, name, "spelled", parallel_tool_calls=is_parallel)
    whole_call = model.write(calling(("f", {"text": "a"}), reasoning="r" * (name == "qwen3.5"))).split("\n\n")[-1]
    markers = [*model.form.markers, "thought"]
    pieces = st.sampled_from([whole_call, whole_call[:-3], *markers, *(marker[:3] for marker in markers)]) | TEXTS
    text = "".join(data.draw(st.lists(pieces, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))

    expected = parts_of(model.form, [text], is_cut_short)
    assert parts_of(model.form, text, is_cut_short) == expected
    split = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert parts_of(model.form, split, is_cut_short) == expected


@pytest.mark.parametrize("markers", ORACLES)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_short_anywhere_comes_back_as_text(door, name, markers):
    model = Model(door, name, markers, template_arguments='{"enable_thinking": false}')
    written = model.write(calling(("f", {"text": "a}", "flag": True}), reasoning="r" * (name == "qwen3.5")))
    tokens = model.encode(written.split("</think>\n\n")[-1])
    for length in range(1, len(tokens)):
        answer = read(model.message, model.form, model.tokenizer, tokens[:length], End.LENGTH)
        assert (answer.text, calls_of(answer)) == (model.oracle.decode(tokens[:length]), [])
        assert answer.finish_reason == pb.FINISH_REASON_LENGTH


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"text": }}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": ["f"], "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"ratio": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}} and more</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 3000 + "</tool_call>"),
        ("hermes", "<tool_call></tool_call>"),
        ("qwen3.5", "<tool_call>\n<function=f>\nstray\n</function>\n</tool_call>"),
        ("llama3", '{"name": "Ada", "age": 3}'),
        ("llama3", '{"name": "f", "age": 3}'),
        ("mistral", "[TOOL_CALLS]f"),
        ("mistral-array", "[TOOL_CALLS][]"),
        ("gemma4", "<|tool_call>call:f{text:a b}<tool_call|>"),
        ("lfm2", "<|tool_call_start|>[f('positional')]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[f(text=open('x'))]<|tool_call_end|>"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_comes_back_as_text(door, name, text):
    answer = Model(door, name, template_arguments='{"enable_thinking": false}').read(text)
    assert (answer.text, calls_of(answer), answer.finish_reason) == (text, [], pb.FINISH_REASON_STOP)


CALL = '<tool_call>\n{"name": "f", "arguments": {"text": "a"}}\n</tool_call>'
READ_CALL = ("f", {"text": "a"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Before.\n{CALL}\nAfter.", ("", "Before.\n\nAfter.", [READ_CALL])),
        (f"<tool_call>oops</tool_call>\n{CALL}", ("", "<tool_call>oops</tool_call>", [READ_CALL])),
        (f"<think>I call {CALL}", ("I call", "", [READ_CALL])),
        (f"<think>Not {CALL}.</think>No.", (f"Not {CALL}.", "No.", [])),
        (CALL.removesuffix("</tool_call>"), ("", "", [READ_CALL])),
        ("Use <think> and </think>. ", ("", "Use <think> and </think>. ", [])),
        ("<think>Never done", ("Never done", "", [])),
        (CALL.replace('"a"', '"</tool_call>"'), ("", "", [("f", {"text": "</tool_call>"})])),
        (CALL.replace('{"text": "a"}', json.dumps('{"text": "a"}')), ("", "", [READ_CALL])),
    ],
)
@pytest.mark.parametrize("markers", ORACLES)
def test_what_models_really_write(door, markers, text, expected):
    answer = model_of(door, "hermes", markers).read(text)
    assert (answer.reasoning, answer.text, calls_of(answer)) == expected


def test_a_marker_that_is_only_spelled_is_text_if_the_model_has_its_token(door):
    model = model_of(door, "hermes", "tokens")
    text = f"<think>a</think>{CALL}"
    answer = read(model.message, model.form, model.tokenizer, ORACLES["spelled"].encode(text, add_special_tokens=False))
    assert (answer.reasoning, answer.text, calls_of(answer)) == ("", text, [])


def test_parts_are_sent_as_soon_as_they_are_certain(door):
    model = model_of(door, "hermes", "tokens")
    tokens = model.encode(f"<think>the fox</think>the dog{CALL}")
    responses = respond(model.message, model.form, model.tokenizer, [*tokens, tiny.EOS])
    end_of_thought = tokens.index(model.encode("</think>")[0])
    assert "".join(response.reasoning for response in responses[:end_of_thought]) == "the fox"
    assert "".join(response.text for response in responses[: tokens.index(model.encode("<tool_call>")[0])]) == "the dog"
    assert responses[len(tokens) - 1].tool_calls
    assert responses[-1].usage.reasoning_tokens == end_of_thought + 1


def test_without_parallel_calls_the_first_ends_the_reply(door):
    answer = Model(door, "hermes", parallel_tool_calls=False).read(f"{CALL}\n{CALL}")
    assert (calls_of(answer), answer.finish_reason) == ([READ_CALL], pb.FINISH_REASON_TOOL_CALLS)
    assert answer.token_ids == ORACLES["tokens"].encode(CALL, add_special_tokens=False)


@pytest.mark.parametrize("keeps_stop", [False, True])
@pytest.mark.parametrize("markers", ORACLES)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", '<|python_tag|>{"name": "f", "parameters": {"text": "a"}}<|eom_id|>invented'),
        ("gemma4", '<|tool_call>call:f{text:<|"|>a<|"|>}<tool_call|><|tool_response>invented'),
    ],
)
def test_a_model_that_waits_for_its_result_is_stopped(door, name, text, markers, keeps_stop):
    model = Model(door, name, markers)
    model.message.stopping.keep_stop_string = keeps_stop
    answer = model.read(text)
    assert (answer.text, calls_of(answer), answer.finish_reason) == ("", [READ_CALL], pb.FINISH_REASON_TOOL_CALLS)


def test_mistrals_ids_have_nine_letters_and_digits(door):
    (call,) = Model(door, "mistral").read("[TOOL_CALLS]f[ARGS]{}").tool_calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)


def test_a_file_gives_a_format_other_tags(door):
    tags = {"tool_calls": {"like": "hermes", "open": "«", "close": "»"}, "reasoning": {"open": "Hm:", "close": "So:"}}
    answer = Model(door, "hermes", format_file=tags).read('Hm: warm So: «{"name": "f", "arguments": {"text": "a"}}»')
    assert (answer.reasoning, answer.text, calls_of(answer)) == ("warm", "", [READ_CALL])


@pytest.mark.parametrize(
    ("fields", "reasoning", "text"),
    [
        ({"tools": []}, "", f"<think>\na\n</think>\n\n{CALL}"),  # as in the first release
        ({"tools": [], "separate_reasoning": True}, "a", CALL),
        ({"tool_choice": pb.TOOL_CHOICE_NONE}, "a", CALL),
        ({"separate_reasoning": False}, "", "<think>\na\n</think>"),
    ],
)
def test_only_what_is_asked_for_is_taken_out_of_the_text(door, fields, reasoning, text):
    answer = Model(door, "hermes", **fields).read(f"<think>\na\n</think>\n\n{CALL}")
    assert (answer.reasoning, answer.text) == (reasoning, text)


@pytest.mark.parametrize(
    ("begun", "expected"), [("<think>It is", (" so", "Yes")), ("<think>a</think>It is", ("", " so</think>Yes"))]
)
def test_a_continued_message_goes_on_where_it_is(door, begun, expected):
    tokenizer = served(TEMPLATES["hermes"])
    chat = prompt([QUESTION, calling(content=begun)], continue_final_message=True, separate_reasoning=True)
    tokens = tokenizer.vocabulary.encode(" so</think>Yes", special=False)
    answer = read(pb.GenerateRequest(prompt=chat), door.reply_form(chat, tokenizer), tokenizer, tokens)
    assert (answer.reasoning, answer.text) == expected
