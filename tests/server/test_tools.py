"""Tool calls and reasoning over gRPC, with adapters that have each learnt one loop by heart, in a format of its own."""

import json

import jsonschema
import pytest
import torch
from peft import LoraConfig, get_peft_model

from lorakeet.protos import inference_pb2 as pb
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import ask, ask_together, refused
from tests.support.relay import assert_survives_every_break
from tests.support.schemas import DIGIT, WORD, record
from tests.support.tool_chats import QUESTION, calling, calls_of, prompt, result, tool
from tests.support.tool_templates import ORACLES, TEMPLATES, template

WEATHER = record(town=WORD, day=DIGIT)
TOOLS = [tool("weather", WEATHER)]
CALL = ("weather", {"town": "Ulm", "day": 3})
LOOP = [QUESTION, calling(CALL, reasoning="Ask."), result("21"), calling(content="Yes.", reasoning="So.")]
ADAPTER_TEMPLATES = {
    "inherits": TEMPLATES["hermes"],
    "gemma": TEMPLATES["gemma4"],
    "homemade": template(
        "<<{{ call.name }}[ARGS]{{ call.arguments | tojson }}>>", thought="(({{ message.reasoning_content }}))"
    ),
}
HOMEMADE_FORMAT = {
    "tool_calls": {"like": "mistral", "open": "<<", "close": ">>"},
    "reasoning": {"open": "((", "close": "))"},
}
ORACLE = ORACLES["tokens"]
GREEDY = {"temperature": 0, "max_tokens": 120}


def teach(base, folder, chat_template):
    def ids_of(chat, **options):
        return ORACLE.apply_chat_template(chat, tools=TOOLS, chat_template=chat_template, return_dict=False, **options)

    ids = torch.tensor([ids_of(LOOP)])
    labels = torch.full_like(ids, -100)
    for turn in (1, 3):
        reply = slice(len(ids_of(LOOP[:turn], add_generation_prompt=True)), len(ids_of(LOOP[: turn + 1])))
        labels[0, reply] = ids[0, reply]

    torch.manual_seed(0)
    model = get_peft_model(tiny.load_model(base), LoraConfig(r=16, lora_alpha=32, target_modules=tiny.PROJECTIONS))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    taught = labels[0, 1:] >= 0
    for _ in range(300):
        output = model(input_ids=ids, labels=labels)
        if output.logits[0, :-1].softmax(1).gather(1, ids[0, 1:, None])[taught].min() > 0.6:
            break
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    else:
        pytest.fail("the adapter did not learn its replies")
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tiny.save_model(tmp_path_factory.mktemp("base"), vocab_size=len(ORACLE))
    ORACLE.save_pretrained(base)
    (base / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    root = tmp_path_factory.mktemp("adapters")
    for name, chat_template in ADAPTER_TEMPLATES.items():
        teach(base, root / name, chat_template)
        if name != "inherits":
            (root / name / "chat_template.jinja").write_text(chat_template)
    format_file = root / "homemade" / "chat_format.json"
    format_file.write_text(json.dumps(HOMEMADE_FORMAT, indent=2), encoding="utf-8-sig", newline="\r\n")
    tiny.save_adapter(base, root / "plain")
    (root / "plain" / "chat_template.jinja").write_text(tiny.TEMPLATE)

    with Server(base, "--adapter-dir", root) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("choice", [{}, {"tool_choice": pb.TOOL_CHOICE_REQUIRED}, {"required_tool": "weather"}])
def test_adapters_with_different_formats_run_their_loops_together(server, choice):
    chats = [prompt(LOOP[:1], TOOLS, **choice), prompt(LOOP[:3], TOOLS)]
    requests = [(chat, GREEDY | {"adapter": name}) for name in ADAPTER_TEMPLATES for chat in chats]
    answers = ask_together(server, requests)
    outcomes = [(answer.reasoning, answer.text, calls_of(answer), answer.finish_reason) for answer in answers]
    one_loop = [("Ask.", "", [CALL], pb.FINISH_REASON_TOOL_CALLS), ("So.", "Yes.", [], pb.FINISH_REASON_STOP)]
    assert outcomes == one_loop * len(ADAPTER_TEMPLATES)


@pytest.mark.parametrize("choice", [{}, {"tool_choice": pb.TOOL_CHOICE_REQUIRED}])
def test_a_thought_and_a_call_go_on_at_another_server(server, choice):
    answer = assert_survives_every_break(server, prompt(LOOP[:1], TOOLS, **choice), adapter="inherits", **GREEDY)
    assert (answer.reasoning, answer.text, calls_of(answer)) == ("Ask.", "", [CALL])


def test_a_call_that_is_cut_short_is_text(server):
    whole = ask(server, prompt(LOOP[:1], TOOLS), adapter="inherits", **GREEDY)
    cut = ask(server, prompt(LOOP[:1], TOOLS), adapter="inherits", temperature=0, max_tokens=len(whole.token_ids) - 9)
    assert (cut.reasoning, calls_of(cut), cut.finish_reason) == ("Ask.", [], pb.FINISH_REASON_LENGTH)
    assert cut.text == ORACLE.decode(cut.token_ids).partition("</think>\n\n")[2]


def test_a_chat_without_the_new_fields_gets_all_as_text(server):
    in_arguments = prompt(LOOP[:1], template_arguments=json.dumps({"tools": TOOLS}))
    answer = ask(server, in_arguments, adapter="inherits", **GREEDY)
    assert answer.text == ORACLE.decode(answer.token_ids, skip_special_tokens=True)
    assert answer.text.startswith("<think>\nAsk.\n</think>\n\n<tool_call>")
    assert (answer.reasoning, calls_of(answer), answer.finish_reason) == ("", [], pb.FINISH_REASON_STOP)


def test_a_schema_applies_after_the_thought(server):
    answer = ask(server, prompt(LOOP[:3], TOOLS), adapter="gemma", json_schema={"enum": ["hot", "cold"]}, **GREEDY)
    assert answer.reasoning == "So."
    assert answer.usage.reasoning_tokens == list(answer.token_ids).index(ORACLE.convert_tokens_to_ids("<channel|>")) + 1
    assert answer.tool_calls or json.loads(answer.text) in ("hot", "cold")


def test_a_random_model_must_call_within_the_schema(server):
    chat = prompt(LOOP[:1], TOOLS, required_tool="weather", template_arguments='{"enable_thinking": false}')
    for answer in ask_together(server, [(chat, {"seed": seed, "max_tokens": 400}) for seed in range(4)]):
        ((name, arguments),) = calls_of(answer)
        assert (name, answer.text) == ("weather", "")
        jsonschema.validate(arguments, WEATHER)


def test_a_template_that_shows_no_tools_is_refused(server):
    with refused("INVALID_ARGUMENT", "does not show them"):
        ask(server, prompt(LOOP[:1], TOOLS), adapter="plain")


@pytest.mark.parametrize("grammar", ['start: "a" ("b" | "c"){2}', 'root ::= "a" [bc] [bc]'])
def test_a_grammar_in_lark_or_gbnf(server, grammar):
    assert ask(server, [5], grammar=grammar).text in ("abb", "abc", "acb", "acc")


@pytest.mark.parametrize("grammar", ["", "start: missing", "root ::= (", "start: <[99999]>"])
def test_a_bad_grammar_is_refused(server, grammar):
    with refused("INVALID_ARGUMENT", "grammar"):
        ask(server, [5], grammar=grammar)


def test_a_stop_string_can_be_kept(server):
    options = GREEDY | {"adapter": "inherits", "stop": ["es"]}
    assert ask(server, prompt(LOOP[:3], TOOLS), **options).text == "Y"
    assert ask(server, prompt(LOOP[:3], TOOLS), keep_stop_string=True, **options).text == "Yes"
