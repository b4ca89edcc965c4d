"""Vocabularies, streamed text, and adapters' changes to the tokenizer."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import ModelSpec
from lorakeet.scheduler.text.stream import TextStream
from lorakeet.scheduler.text.tokenizer import Tokenizers
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny

ORACLE = tiny.make_tokenizer()
VOCABULARY = Vocabulary(ORACLE.backend_tokenizer)
LETTERS = "ab é🦜"


@given(st.lists(st.integers(0, tiny.VOCAB - 1), max_size=30), st.booleans())
def test_streamed_text_equals_decoding_all_at_once(ids, keep_special):
    stream = TextStream(VOCABULARY, [], keep_special, starts_text=False)
    assert "".join(map(stream.push, ids)) + stream.finish() == ORACLE.decode(ids, skip_special_tokens=not keep_special)


@given(st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_piece_splits_a_character_or_leaks_a_stop_string(text, stops):
    stream = TextStream(VOCABULARY, stops, keep_special=False, starts_text=False)
    sent = ""
    ids = VOCABULARY.encode(text, special=False)
    for count, token in enumerate(ids, 1):
        sent += stream.push(token)
        if stream.stopped:
            seen = ORACLE.decode(ids[:count])
            assert sent == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
            return
        assert not any(stop in sent for stop in stops)
    assert sent + stream.finish() == text
    assert not any(stop in text for stop in stops)


def test_sentencepiece_spaces_and_byte_fallback():
    pieces = ["<unk>", "▁", "▁a", "a", "t", "h", "e", "<0xC3>", "<0xA9>"]
    model = tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    steps = tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    vocabulary = Vocabulary(backend)
    ids = vocabulary.encode("a é a", special=False)
    assert [vocabulary.token_bytes(id_) for id_ in ids] == [b" a", b" ", b"\xc3", b"\xa9", b" a"]
    assert vocabulary.decode(ids) == backend.decode(ids) == "a é a"
    assert vocabulary.token_bytes(99) == b""
    for starts_text, expected in ((True, "a é a"), (False, " a é a")):
        stream = TextStream(vocabulary, [], keep_special=False, starts_text=starts_text)
        assert "".join(map(stream.push, ids)) == expected


def test_an_adapters_copy_of_the_tokenizer_costs_nothing(tied):
    known = Tokenizers(ModelSpec.from_pretrained(tied))
    texts = {
        name: (tied / name).read_text() for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    }
    assert known.for_adapter(texts, tiny.VOCAB) == (known.base, [])


def test_added_tokens_may_follow_unused_embedding_rows(tied):
    tokenizer, _ = Tokenizers(ModelSpec.from_pretrained(tied)).for_adapter({"added_tokens.json": '{"<x>": 320}'}, 321)
    assert tokenizer.vocabulary.encode("<x>", special=False) == [320]
    assert [tokenizer.vocabulary.token_bytes(id_) for id_ in (300, 320)] == [b"", b"<x>"]


def test_a_tokenizer_with_a_regex_of_its_own_is_refused(tied):
    file = json.loads((tied / "tokenizer.json").read_text())
    file["normalizer"] = {"type": "Replace", "pattern": {"Regex": "(a+)+$"}, "content": ""}
    with pytest.raises(AdapterError, match="regex"):
        Tokenizers(ModelSpec.from_pretrained(tied)).for_adapter({"tokenizer.json": json.dumps(file)}, tiny.VOCAB)


def test_an_end_token_adds_no_text_even_if_it_is_not_marked_special():
    word, end = VOCABULARY.encode("xy", special=False)
    for keep_special, expected in ((False, "x"), (True, "xy")):
        stream = TextStream(VOCABULARY, [], keep_special, starts_text=False, end_ids=frozenset({end}))
        assert stream.push(word) + stream.push(end) + stream.finish() == expected
