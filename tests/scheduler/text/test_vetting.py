"""An adapter's tokenizer is refused if it could swell, stall or crash the scheduler, and served otherwise."""

import json
from random import Random

import pytest
import tokenizers

from lorakeet.common.errors import AdapterError
from lorakeet.scheduler.text.adapter_vocabularies import AdapterVocabularies
from lorakeet.scheduler.text.growth import worst_growth
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny

BASE = Vocabulary(tiny.make_tokenizer().backend_tokenizer)
SAVED = json.loads(BASE.backend.to_str())
BYTES = SAVED["pre_tokenizer"]
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
START = {"SpecialToken": {"id": "<s>", "type_id": 0}}


def replace(pattern, content):
    return {"type": "Replace", "pattern": {"String": pattern}, "content": content}


def normalizer(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def template(*pieces, ids=(1,)):
    special_tokens = {"<s>": {"id": "<s>", "ids": ids, "tokens": ["<s>"] * len(ids)}} if ids else {}
    processor = {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special_tokens}
    return {"post_processor": processor}


@pytest.fixture
def vocabularies(tmp_path):
    return AdapterVocabularies(BASE, tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (normalizer(*[replace("z", "z" * 10)] * 6), "normalizer.* 1000000 times"),
        (normalizer(replace("q", "ZZZZ"), {"type": "Lowercase"}, replace("z", "yyyy")), "16 times"),
        (normalizer({"type": "Prepend", "prepend": "z" * 1000}), "1001 times"),
        (normalizer(*[{"type": "Lowercase"}] * 1000), "steps"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTES] * 10}}, "pre_tokenizer.* times"),
        ({"decoder": {"type": "Sequence", "decoders": [replace("z", "z" * 10)] * 7}}, "decoder.* times"),
        (template(TEXT, TEXT), "post_processor"),
        (template(START, TEXT, ids=[1] * 1000), "post_processor"),
        ({"model": SAVED["model"] | {"end_of_word_suffix": "z" * 1000}}, "end_of_word_suffix"),
        ({"model": SAVED["model"] | {"vocab": SAVED["model"]["vocab"] | {"z" * 9999: 300}}}, "9999 characters"),
        (template(START, TEXT, ids=()), "unsafe to run"),
        ({"pre_tokenizer": {"type": "FixedLength", "length": 0}}, "unsafe to run"),
    ],
)
def test_a_dangerous_file_is_refused(vocabularies, changes, cause):
    with pytest.raises(AdapterError, match=cause) as refusal:
        vocabularies.get(json.dumps(SAVED | changes), {})
    assert refusal.value.status == "INVALID_ARGUMENT"


@pytest.mark.parametrize("token", [{"content": "z" * 9999}, {"content": "\t\t", "rstrip": True}])
def test_a_dangerous_added_token_is_refused(vocabularies, token):
    with pytest.raises(AdapterError, match="token"):
        vocabularies.get(None, {tiny.VOCAB: token})


@pytest.mark.parametrize(
    "changes",
    [
        normalizer({"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")) | template(START, TEXT, START),
        normalizer({"type": "NFKC"}, {"type": "Lowercase"}, replace("\t", "    "), replace("&", " and ")),
    ],
)
def test_a_harmless_file_encodes_as_the_library_does(vocabularies, changes):
    file = json.dumps(SAVED | changes)
    text = "The fox\t& ﬁve dogs"
    assert vocabularies.get(file, {}).encode(text, special=True) == tokenizers.Tokenizer.from_str(file).encode(text).ids


def test_very_many_added_tokens(vocabularies):
    added = {id_: {"content": f"<audio_{id_}>"} for id_ in range(tiny.VOCAB, 30_000)}
    assert vocabularies.get(None, added).encode("<audio_29999><audio_300>", special=False) == [29_999, 300]


def test_no_text_grows_past_the_bound():
    random = Random(0)

    def word(shortest):
        return "".join(random.choices("abA", k=random.randint(shortest, 3)))

    for _ in range(1000):
        steps = [replace(word(1), word(0)) for _ in range(4)]
        steps.insert(random.randrange(4), random.choice([{"type": "Lowercase"}, replace("b", "aa")]))
        text = expanded = word(1) * 3
        for step in steps:
            is_replacement = step["type"] == "Replace"
            expanded = (
                expanded.replace(step["pattern"]["String"], step["content"]) if is_replacement else expanded.lower()
            )
        assert len(expanded) <= len(text) * worst_growth(steps) + 1e-6
