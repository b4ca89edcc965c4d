"""gpt-oss's replies: how they are read, what their grammar allows, and how earlier calls reach the template."""

from functools import cache
from random import Random

import jsonschema
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat import harmony
from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.decoding.grammar_tokenizer import grammar_tokenizer
from lorakeet.scheduler.decoding.matcher import Matcher
from lorakeet.scheduler.decoding.rules import rule_of
from lorakeet.scheduler.policy.request import End
from lorakeet.scheduler.replies.harmony_parser import HarmonyParser
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.matching import allowed_tokens, sample
from tests.support.schemas import DIGIT, WORD, record
from tests.support.tool_chats import QUESTION, calling, calls_of, prompt, read, result, tool

# Model-written. As the published one does, it shows a message's first call alone, and names a result after that.
TEMPLATE = """
{%- set last = namespace(name=none) -%}
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif -%}
{%- for message in messages -%}
    {%- if message.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif -%}
    {%- if message.tool_calls -%}
        {%- set call = message.tool_calls[0].function -%}
        {%- set last.name = call.name -%}
        <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
        {{- call.arguments | tojson }}<|call|>
    {%- elif message.role == "tool" %}<|start|>functions.{{ last.name }}<|message|>{{ message.content }}<|end|>
    {%- else %}<|start|>{{ message.role }}<|channel|>final<|message|>{{ message.content }}<|end|>
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<|start|>assistant{% endif -%}
"""
WEATHER = record(town=WORD, day=DIGIT)
TOOLS = [tool("f", WEATHER), tool("f.g", record())]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
AS_TEMPLATE = " to=functions.f<|channel|>commentary json<|message|>"
AS_MODEL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
ARGUMENTS = '{"town": "Ulm", "day": 3}'
CALL = ("f", {"town": "Ulm", "day": 3})


@cache
def served(markers):
    oracle = tiny.make_tokenizer()
    if markers == "tokens":
        oracle.add_tokens(list(harmony.MARKERS), special_tokens=True)
    vocabulary = Vocabulary(tokenizers.Tokenizer.from_str(oracle.backend_tokenizer.to_str()))
    return oracle, Tokenizer(vocabulary, frozenset([tiny.EOS]), ChatFormat(TEMPLATE, {}))


class Model:
    def __init__(self, door, markers="tokens", tools=TOOLS, messages=(QUESTION,), constraint=None, **fields):
        self.oracle, self.tokenizer = served(markers)
        self.message = pb.GenerateRequest(prompt=prompt(messages, tools, **fields), **constraint or {})
        self.form = door.reply_form(self.message.prompt, self.tokenizer)

    def encode(self, text, **options):
        return self.oracle.encode(text, add_special_tokens=False, **options)

    def read(self, tokens, end=End.STOP):
        answer = read(self.message, self.form, self.tokenizer, tokens + [tiny.EOS] * (end is End.STOP), end)
        return answer.reasoning, answer.text, calls_of(answer)

    def matcher(self):
        rule = rule_of(self.message, self.form, [tiny.EOS], drops_first_space=False)
        marker_ids = frozenset(self.form.marker_ids.values())
        return Matcher(rule, grammar_tokenizer(self.tokenizer.vocabulary, len(self.oracle), marker_ids))

    def may_write(self, text):
        matcher = self.matcher()
        for token in self.encode(text):
            if token not in allowed_tokens(matcher.compute_mask()):
                return False
            matcher.consume([token])
        return tiny.EOS in allowed_tokens(matcher.compute_mask())


PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
UNKNOWN = "<|channel|>analysis to=python<|message|>print(1)"
REPLIES = {
    f"{THOUGHT}{FINAL} Yes.\n<|return|>": ("Hm.", " Yes.\n", []),
    f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}": ("Hm.\nHm.", "{}", []),
    f"{AS_TEMPLATE}{ARGUMENTS}<|call|>and no more": ("", "", [CALL]),
    f"{THOUGHT}{PREAMBLE}{AS_MODEL}{ARGUMENTS}": ("Hm.", "Wait.", [CALL]),
    f'{AS_MODEL}{{"town": "<|end|>"}}<|call|>': ("", "", [("f", {"town": "<|end|>"})]),
    f"{AS_MODEL}{{oops<|call|>": ("", f"{AS_MODEL}{{oops", []),
    f"{UNKNOWN}<|call|>": ("", UNKNOWN, []),
    "today, with no header": ("", "today, with no header", []),
}


@pytest.mark.parametrize("markers", ["tokens", "spelled"])
def test_replies(door, markers):
    model = Model(door, markers)
    assert {reply: model.read(model.encode(reply)) for reply in REPLIES} == REPLIES


def test_what_is_cut_short_keeps_all_but_bare_markup(door):
    model = Model(door)
    assert model.read(model.encode(f"{THOUGHT}<|channel|>fin"), End.LENGTH) == ("Hm.", "", [])
    assert model.read(model.encode(AS_MODEL + ARGUMENTS), End.LENGTH) == ("", AS_MODEL + ARGUMENTS, [])


def test_a_spelled_marker_is_text(door):
    model = Model(door)
    quoted = f"<|end|>{AS_MODEL}{ARGUMENTS}"
    assert model.read(model.encode(FINAL) + model.encode(quoted, split_special_tokens=True)) == ("", quoted, [])


def test_channels_are_parted_unless_the_caller_says_no(door):
    model = Model(door, tools=())
    assert model.read(model.encode(f"{THOUGHT}{FINAL}Yes.")) == ("Hm.", "Yes.", [])
    assert Model(door, tools=(), separate_reasoning=False).form is None
    model = Model(door, separate_reasoning=False)
    assert model.read(model.encode(f"{THOUGHT}{FINAL}Yes.")) == ("", "Hm.\nYes.", [])
    model = Model(door, messages=[QUESTION, calling(content="It is")], continue_final_message=True)
    assert model.read(model.encode(" to=day.<|return|>")) == ("", " to=day.", [])


@settings(max_examples=200)
@given(
    pieces=st.lists(st.sampled_from([*harmony.MARKERS, THOUGHT, FINAL, AS_MODEL, ARGUMENTS, *'" t<', "x" * 130])),
    size=st.integers(1, 9),
)
def test_any_split_gives_the_same_parts(door, pieces, size):
    text = "".join(pieces)
    outcomes = []
    for step in (size, len(text) + 1):
        parser = HarmonyParser(spelled_form(door))
        for start in range(0, len(text), step):
            parser.push(text[start : start + step])
        parser.finish(is_cut_short=False)
        parts = parser.take_parts()
        outcomes.append((parts.reasoning, parts.text, [call.arguments for call in parts.calls]))
    assert outcomes[0] == outcomes[1]


@cache
def spelled_form(door):
    return Model(door, "spelled").form


@pytest.mark.parametrize("markers", ["tokens", "spelled"])
def test_the_grammar_applies_after_the_thought(door, markers):
    required = Model(door, markers, tool_choice=pb.TOOL_CHOICE_REQUIRED)
    assert required.may_write(f"{THOUGHT}{AS_MODEL}{ARGUMENTS}<|call|>")
    assert required.may_write(f"{AS_TEMPLATE}{ARGUMENTS}")
    assert not required.may_write(f"{THOUGHT}{AS_MODEL}{{}}")
    assert not required.may_write(f"{THOUGHT}{FINAL}No.")

    typed = Model(door, markers, constraint={"json_schema": '{"type": "integer"}'})
    assert typed.may_write(f"{THOUGHT}{FINAL}12")
    assert typed.may_write(f"{THOUGHT}{AS_MODEL}{ARGUMENTS}")
    assert not typed.may_write(f"{THOUGHT}{FINAL}twelve")


def test_a_random_model_must_call_within_the_schema(door):
    model = Model(door, required_tool="f")
    weights = [1 if token < tiny.VOCAB else 50 for token in range(len(model.oracle))]
    for seed in range(10):
        _, text, ((name, arguments),) = model.read(sample(model.matcher(), Random(seed), weights, tiny.EOS, 900))
        assert (text, name) == ("", "f")
        jsonschema.validate(arguments, WEATHER)


def test_parallel_calls_reach_the_template_one_by_one(door):
    oracle, tokenizer = served("tokens")
    other = ("f.g", {})
    chat = [QUESTION, calling(CALL, other, content="Wait.", reasoning="Hm."), result("2", 1), result("1", 0)]
    one_by_one = [QUESTION, calling(other), result("2"), calling(CALL) | {"thinking": "Hm.\nWait."}, result("1")]
    expected = oracle.apply_chat_template(
        one_by_one, tools=TOOLS, chat_template=TEMPLATE, add_generation_prompt=True, return_dict=False
    )
    assert door.ids(prompt(chat, TOOLS), tokenizer) == expected
