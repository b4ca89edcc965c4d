"""Constrained output. The model is random, so only the constraint keeps it in shape."""

import json
import re

import jsonschema
import pytest

from lorakeet.clients import Client
from lorakeet.protos import inference_pb2 as pb
from scripts.server import Server
from tests.support import forms, tiny
from tests.support.calls import GREEDY, ask, ask_together, refused
from tests.support.commands import run
from tests.support.schemas import SCHEMAS


def test_every_reply_validates_beside_unconstrained_ones(server):
    cases = [(schema, seed) for schema in SCHEMAS for seed in range(3)]
    requests = [
        ([5], {"json_schema": s, "seed": seed, "adapter": ["", "r4", "qv"][seed], "max_tokens": 900})
        for s, seed in cases
    ]
    free = [5], GREEDY | {"max_tokens": 50}
    *answers, beside = ask_together(server, [*requests, free])
    assert beside.token_ids == ask(server, free[0], **free[1]).token_ids
    for (schema, _), answer in zip(cases, answers, strict=True):
        assert answer.finish_reason == pb.FINISH_REASON_STOP, schema
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}, {"min_tokens": 40}, {"logit_bias": {tiny.EOS: 100}}])
def test_regexes_and_choices(server, options):
    choices = ["the fox", "the", 'a "b" | c\n', "żółw 🐢"]
    seen = {ask(server, [5], choices=choices, seed=seed, temperature=9, **options).text for seed in range(24)}
    assert len(seen) > 2
    assert seen <= set(choices)
    pattern = r"[0-9]{2,4}(é|ab)+\."
    assert all(re.fullmatch(pattern, ask(server, [5], regex=pattern, seed=seed, **options).text) for seed in range(4))


def test_the_command_line(server, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": [1, 2]}')
    for flags, expected in (
        (["--json-schema", file], "[1, 2]"),
        (["--choice", "x"], "x"),
        (["--regex", "y{3}"], "yyy"),
    ):
        assert run("generate", "a", "--server", server.address, *flags).output == f"{expected}\n"


def test_an_adapters_added_tokens(tied, tmp_path):
    forms._new_embeddings(tied, tmp_path / "new")
    with Server(
        tied, "--adapter", f"new={tmp_path / 'new'}", "--pipeline-parallel", 2, "--speculate", "ngram"
    ) as server:
        options = {"regex": "(<new1>|x){4}", "logit_bias": {301: 50, 300: 60}, "adapter": "new"}
        answer = ask(server, [5], **options)
        assert (answer.token_ids, answer.text) == ([301] * 4, "<new1>" * 4)
        assert max(ask(server, [5], regex="<new1>").token_ids) < tiny.VOCAB


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{"}, "not a JSON Schema"),
        ({"json_schema": "[]"}, "not a JSON Schema"),
        ({"json_schema": {"type": "sting"}}, "sting"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/schema.json"}}, "json_schema"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "JSON Schema"),
        ({"json_schema": {"enum": list(map(str, range(50000)))}}, "past the limit"),
        ({"regex": "(a"}, "regex"),
        ({"regex": r"(a)\1"}, "regex"),
        ({"choices": []}, "at least one"),
    ],
)
def test_bad_constraints(server, options, cause):
    with refused("INVALID_ARGUMENT", cause):
        ask(server, [5], **options)


def test_the_client_takes_one_constraint(server):
    with Client(server.address) as client, pytest.raises(ValueError, match="one constraint"):
        next(client.generate([5], regex="a", choices=["a"]))
