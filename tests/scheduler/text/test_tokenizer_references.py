"""SentencePiece, tekken and transformers' files each give the ids and the text of their own reference."""

import base64
import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from lorakeet.common.errors import InvalidArgumentError, StartupError
from lorakeet.scheduler.inputs.chats.control_tokens import ControlTokens
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support.vocabularies import tokenizer_of, train_sentencepiece

FRAGMENTS = [" ", " ", "   ", "\n", "the", "lazy", "fox", "return", "if x:", "1", "é", "中", "[REF]", "<0x41>"]


@pytest.fixture
def folder(tied, tmp_path):
    shutil.copy(tied / "config.json", tmp_path)
    return tmp_path


def random_texts():
    generator = random.Random(0)
    mixes = ["".join(generator.choices(FRAGMENTS, k=generator.randint(0, 6))) for _ in range(400)]
    return mixes + [" " * length + "the" for length in range(40)]


@pytest.mark.parametrize("config", [None, {}, {"legacy": True}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False},
        {"user_defined_symbols": ["[REF]", "▁if"]},
        {"byte_fallback": False},
        {"remove_extra_whitespaces": True, "normalization_rule_name": "nmt_nfkc"},
        {"model_type": "unigram", "remove_extra_whitespaces": True},
    ],
)
def test_sentencepiece_gives_the_packages_ids(folder, options, config):
    model = train_sentencepiece(**options)
    (folder / "tokenizer.model").write_bytes(model)
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    vocabulary = tokenizer_of(folder).vocabulary
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in random_texts():
        ids = oracle.encode(text)
        assert vocabulary.encode(text, special=True) == [1, *ids], text
        if oracle.unk_id() not in ids:
            assert vocabulary.decode(ids) == oracle.decode(ids), text


def test_runs_of_spaces_with_one_score_merge_from_the_left(folder):
    model = ModelProto.FromString(train_sentencepiece(allow_whitespace_only_pieces=False))
    for length in (2, 4, 8, 5, 16, 6, 12, 13, 10, 14, 3, 9, 7, 11):
        model.pieces.add(piece="▁" * length, score=-1e9)
    (folder / "tokenizer.model.v3").write_bytes(model.SerializeToString())
    vocabulary = tokenizer_of(folder).vocabulary
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    for text in random_texts():
        assert vocabulary.encode(text, special=False) == oracle.encode(text), text


def test_sentencepiece_takes_the_settings_beside_it(folder):
    model = train_sentencepiece(control_symbols=["[INST]"], user_defined_symbols=["[REF]"])
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    end_id = oracle.vocab_size() + 2
    config = {
        "added_tokens_decoder": {end_id: {"content": "<|im_end|>", "special": True}},
        "eos_token": "<|im_end|>",
        "add_bos_token": False,
        "chat_template": "a template",
    }
    (folder / "tokenizer.model").write_bytes(model)
    (folder / "tokenizer_config.json").write_text(json.dumps(config), "utf-16")
    tokenizer = tokenizer_of(folder)
    text = "<s>[INST] the fox<|im_end|>"
    ids = [1, oracle.piece_to_id("[INST]"), *oracle.encode("the fox"), end_id]
    assert tokenizer.vocabulary.encode(text, special=True) == ids
    assert tokenizer.vocabulary.decode(ids) == text
    assert end_id in tokenizer.eos_ids
    assert tokenizer.chat_format.template == "a template"

    tokenizer.vocabulary.backend.encode_special_tokens = True
    assert tokenizer.vocabulary.encode("[REF][INST]", special=False) == oracle.encode("[REF][INST]")


def test_a_piece_that_the_template_spells_stays_text_in_a_message(folder):
    model = train_sentencepiece(user_defined_symbols=["<turn>"])
    (folder / "tokenizer.model").write_bytes(model)
    (folder / "chat_template.jinja").write_text("<turn>{{ messages[0].content }}")
    tokenizer = tokenizer_of(folder)
    assert "<turn>" in ControlTokens(tokenizer.vocabulary, [tokenizer.chat_format.template], []).by_spelling


def test_other_sentencepiece_files_are_refused(folder):
    for model, complaint in ((b"IQ== 0\n", "not a SentencePiece"), (train_sentencepiece(model_type="char"), "CHAR")):
        (folder / "tokenizer.model").write_bytes(model)
        with pytest.raises(StartupError, match=complaint):
            tokenizer_of(folder)


def write_tekken(folder, version):
    words = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"abc", b"xyz", b"aa", b"aaa", b"cut"]
    config = {"pattern": r"\S+|\s", "default_vocab_size": 292, "default_num_special_tokens": 30, "version": version}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(word).decode()} for rank, word in enumerate(words)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}), "utf-8-sig")


def test_an_early_tekken_has_the_default_control_tokens(folder):
    write_tekken(folder, "v3")
    tokenizer = tokenizer_of(folder)
    text = "[INST]abcd xyz aaaaa cut[/INST][TOOL_CONTENT]<SPECIAL_20></s>"
    ranks = [258, *b"d ", 259, *b" ", 260, 261, *b" cut"]
    ids = [3, *(30 + rank for rank in ranks), 4, 19, 20, 2]
    assert tokenizer.vocabulary.encode(text, special=True) == [1, *ids]
    assert tokenizer.vocabulary.decode(ids) == text
    assert 2 in tokenizer.eos_ids


def test_a_later_tekken_must_list_its_control_tokens(folder):
    write_tekken(folder, "v11")
    with pytest.raises(StartupError, match="v11 must list its special_tokens"):
        tokenizer_of(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_files_in_any_unicode_encoding_read_like_clean_ones(tied, tmp_path, encoding, has_tokenizer_json):
    folder = shutil.copytree(tied, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("é\n{{ messages }}\n", "utf-8")
    (folder / "special_tokens_map.json").write_text("{}")
    (folder / "added_tokens.json").write_text("{}")
    if not has_tokenizer_json:
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    clean = tokenizer_of(folder)

    for pattern in ("*.json", "*.jinja", "*.txt"):
        for file in folder.glob(pattern):
            file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    tokenizer = tokenizer_of(folder)
    assert tokenizer.vocabulary.backend.to_str() == clean.vocabulary.backend.to_str()
    assert tokenizer.chat_format == clean.chat_format
    assert tokenizer.chat_format.template == "é\n{{ messages }}\n"


def llama_like():
    pieces = ["▁", "a", "▁a", "t", "h", "e"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [("▁", "a")])
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    return backend


@pytest.mark.parametrize("token", ["▁kubectl", "get▁pods", "▁▁x▁"])
@pytest.mark.parametrize("decoder", [None, decoders.Metaspace()])
def test_a_mark_in_an_added_token_is_a_space(token, decoder):
    backend = llama_like()
    backend.decoder = decoder or backend.decoder
    backend.add_tokens([token])
    assert Vocabulary(backend).decode([2, 6, 2]) == backend.decode([2, 6, 2])
    assert Vocabulary(backend, {6: 9}).decode([2, 9]) == "a" + token.replace("▁", " ")


def test_spaces_that_a_normalizer_adds_are_dropped_again():
    backend = llama_like()
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(["<s>"])
    backend.add_tokens(["kubectl"])
    vocabulary = Vocabulary(backend)
    text = " a<s>a kubectl a<s> a"
    assert vocabulary.decode(vocabulary.encode(text, special=False)) == text


def test_a_panic_is_an_invalid_argument():
    backend = llama_like()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    saved = json.loads(backend.to_str())
    saved["post_processor"]["special_tokens"] = {}
    with pytest.raises(InvalidArgumentError, match="the tokenizer failed"):
        Vocabulary(tokenizers.Tokenizer.from_str(json.dumps(saved))).encode("a", special=True)

    backend.pre_tokenizer = pre_tokenizers.FixedLength(0)
    with pytest.raises(InvalidArgumentError, match="the tokenizer failed"):
        Vocabulary(backend)
