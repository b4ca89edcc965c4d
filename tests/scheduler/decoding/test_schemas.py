"""Every schema is either refused before its first token, or gives only replies that jsonschema accepts."""

import json
from fractions import Fraction
from random import Random

import jsonschema
import pytest

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.decoding.grammar_tokenizer import grammar_tokenizer
from lorakeet.scheduler.decoding.matcher import Matcher
from lorakeet.scheduler.decoding.messages import Rule
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.matching import sample

VOCABULARY = Vocabulary(tiny.make_tokenizer().backend_tokenizer)
TOKENIZER = grammar_tokenizer(VOCABULARY, tiny.VOCAB)
# Replies are short, and try commas, escapes and the names that schemas use.
FAVOURITES = {b'"': 300, b",": 60, b"}": 60, b"]": 60, b"a": 30, b"b": 30, b"\\": 10, b"e": 1e-9, b"E": 1e-9}
WEIGHTS = [FAVOURITES.get(VOCABULARY.token_bytes(token), 1) for token in range(tiny.VOCAB)]

NAMES = ["a", "b", "id", "é", ""]
PATTERNS = ["^a$", "^(a|b)$", "^id$", "^x", "^b+$", "^[ab]{2}$", "^$", "x*", ".*", "^é$", r"^\d$"]
CONSTANTS = [None, True, 0, -3, 2.5, "a", "", "é\n", [], [1, "a"], {}, {"a": 1}]
BOUNDS = [-7, -1, 0, 0.5, 1, 2, 2.5, 4, 10]


def some(random, **choices):
    return {keyword: choose() for keyword, choose in choices.items() if random.random() < 0.45}


def random_schema(random, depth):
    def child():
        return random_schema(random, depth - 1)

    def children():
        return [child() for _ in range(random.randint(1, 3))]

    def one_of(values):
        return lambda: random.choice(values)

    def members(keys):
        return lambda: {key: child() for key in random.sample(keys, random.randint(1, 2))}

    leaves = ["boolean", "number", "string", "enum", "$ref"]
    kind = random.choice([*leaves, *["object"] * 5, "array", "allOf", "anyOf", "oneOf"] if depth else leaves)
    if kind == "boolean":
        return random.choice([True, False, {"type": "boolean"}, {"type": "null"}])
    if kind == "number":
        bounds = dict.fromkeys(random.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], 3))
        keywords = some(random, multipleOf=one_of([0.5, 2, 3, 2.5]), **dict.fromkeys(bounds, one_of(BOUNDS)))
        return {"type": random.choice(["integer", "number"]), **keywords}
    if kind == "string":
        length = one_of(range(4))
        return {"type": "string", **some(random, pattern=one_of(PATTERNS), minLength=length, maxLength=length)}
    if kind == "enum":
        return {"enum": random.sample(CONSTANTS, random.randint(1, 3))}
    if kind == "$ref":
        return {"$ref": random.choice(["#/$defs/leaf", "#/$defs/leaf", "#/$defs/branch"])}
    if kind == "array":
        count = one_of(range(3))
        return {"type": "array", **some(random, items=child, prefixItems=children, minItems=count, maxItems=count)}
    if kind == "object":
        keywords = some(
            random,
            properties=members(NAMES),
            patternProperties=members(PATTERNS),
            required=lambda: random.sample(NAMES, random.randint(1, 2)),
            additionalProperties=lambda: random.choice([False, child()]),
        )
        if random.random() < 0.2:
            keywords |= some(random, minProperties=one_of([0, 1]), maxProperties=one_of([0, 1, 2]))
        return {"type": "object", **keywords}
    return {kind: children()}


def random_document(random):
    leaf = {"type": "integer", "minimum": 0, "maximum": 9}
    branch = {"type": "object", "properties": {"a": random_schema(random, 1)}, "required": random.choice([[], ["a"]])}
    return {"allOf": [random_schema(random, 2)], "$defs": {"leaf": leaf, "branch": branch}}


def compiled(schema):
    matcher = Matcher(Rule("json_schema", [json.dumps(schema)], [tiny.EOS], drops_first_space=False), TOKENIZER)
    matcher.compute_mask()
    return matcher


def count_valid_replies(schema, random, tries):
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Fraction))
    replies = [sample(compiled(schema), random, WEIGHTS, tiny.EOS) for _ in range(tries)]
    texts = [VOCABULARY.decode(tokens) for tokens in replies if tokens is not None]
    for text in texts:
        assert validator.is_valid(json.loads(text, parse_float=Fraction)), (schema, text)
    return len(texts)


def test_random_schemas():
    valid_replies = 0
    for seed in range(300):
        random = Random(seed)
        schema = random_document(random)
        try:
            compiled(schema)
        except InvalidArgumentError:
            continue
        valid_replies += count_valid_replies(schema, random, tries=4)
    assert valid_replies > 600


def closed(**keywords):
    return {"type": "object", "additionalProperties": False, **keywords}


def optional(schema, **keywords):
    return closed(properties={"a": schema}, **keywords)


ONLY_ID = {"^id$": {"type": "null"}}
ENDLESS = closed(properties={"next": {"$ref": "#/$defs/x"}}, required=["next"])


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (closed(required=["id"], patternProperties=ONLY_ID), "patternProperties"),
        (closed(properties={"a": {}, "b": {}}, patternProperties={"^[ab]$": {}}), "patternProperties"),
        ({"allOf": [closed(patternProperties=ONLY_ID), {"required": ["id"]}]}, "patternProperties"),
        ({"items": {"required": ["id"], "patternProperties": ONLY_ID | {"^[^i]": False}} | closed()}, "patternProp"),
        ({"type": "object", "required": ["a"], "patternProperties": {"": False}, "properties": {}}, "json_schema"),
        (optional({"type": "object", "minProperties": 1, "patternProperties": {"": False}}), "patternProperties"),
        (optional({"$ref": "#/$defs/x"}, **{"$defs": {"x": {"$ref": "#/$defs/x"}}}), r"\$ref"),
        (optional({"$ref": "#x"}, **{"$defs": {"x": {"$anchor": "x", "anyOf": [{"$ref": "#x"}]}}}), r"\$ref"),
        (optional({"$ref": "#/$defs/x"}, **{"$defs": {"x": ENDLESS}}), r"\$ref"),
        (closed(patternProperties=ONLY_ID, minProperties=2), "minProperties"),
        ({"enum": [1, 2**53 + 1]}, "enum"),
    ],
)
def test_a_dead_end_is_refused_by_its_keyword(schema, keyword):
    with pytest.raises(InvalidArgumentError, match=keyword):
        compiled(schema)


@pytest.mark.parametrize(
    "schema",
    [
        closed(patternProperties=ONLY_ID),
        closed(required=["id"], patternProperties={"^i": {"type": "null"}}),
        closed(properties={"id": closed(patternProperties=ONLY_ID)}),
        {"type": "object", "required": ["id"], "patternProperties": ONLY_ID},
        {"type": "object", "patternProperties": {".*": {"type": "null"}}},
        optional({"$ref": "#"}),
    ],
)
def test_its_neighbours_are_served(schema):
    assert count_valid_replies(schema, Random(0), tries=20) > 10
