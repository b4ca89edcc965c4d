"""With SentencePiece, a chat's reply starts with a space that is not part of its text."""

import json
from random import Random

import pytest
import tokenizers

from lorakeet.scheduler.decoding.grammar_tokenizer import grammar_tokenizer
from lorakeet.scheduler.decoding.matcher import Matcher
from lorakeet.scheduler.decoding.messages import Rule
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support.matching import allowed_tokens, sample

END = 0
PIECES = ["</s>", "▁Yes", "▁No", "Yes", "No", "▁▁", "▁true", "▁[", *"▁YesNothrua[],1"]


def make_backend():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=END))
    backend.add_special_tokens(["</s>"])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.Fuse(), tokenizers.decoders.Strip(" ", 1)]
    )
    return backend


BACKEND = make_backend()
TOKENIZER = grammar_tokenizer(Vocabulary(BACKEND), len(PIECES))


def matcher_of(field, texts, drops_first_space):
    return Matcher(Rule(field, texts, [END], drops_first_space), TOKENIZER)


@pytest.mark.parametrize(
    ("field", "texts", "word"),
    [
        ("choices", ["Yes", "No"], "▁Yes"),
        ("choices", ["Yes"], "▁Yes"),
        ("regex", ["(Yes|No)+"], "▁No"),
        ("json_schema", ['{"type": "boolean"}'], "▁true"),
        ("json_schema", ['{"type": "array"}'], "▁["),
    ],
)
def test_only_a_reply_that_drops_the_space_may_have_it(field, texts, word):
    assert PIECES.index(word) in allowed_tokens(matcher_of(field, texts, True).compute_mask())
    assert PIECES.index(word) not in allowed_tokens(matcher_of(field, texts, False).compute_mask())


@pytest.mark.parametrize(
    ("field", "texts", "expected"),
    [
        ("choices", ["Yes", " No", "Yes No"], {"Yes", " No", "Yes No"}),
        ("regex", [" Yes|No|  a"], {" Yes", "No", "  a"}),
        ("regex", ["(Yes)?"], {"", "Yes"}),
        ("json_schema", [json.dumps({"enum": [True, 1, [1, 1]]})], {"true", "1", "[1, 1]"}),
    ],
)
def test_the_decoded_text_matches(field, texts, expected):
    random = Random(0)
    replies = [sample(matcher_of(field, texts, True), random, [1] * len(PIECES), END) for _ in range(100)]
    assert {BACKEND.decode(reply) for reply in replies} == expected
