"""The tokenizer inside a GGUF file gives llama.cpp's ids."""

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import ModelSpec
from lorakeet.scheduler.text.formats.gguf_splitting import RULES
from lorakeet.scheduler.text.stream import TextStream
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.support.vocabularies import tokenizer_of, train_sentencepiece, write_gguf

ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
BEGIN = "<\uff5cbegin▁of▁sentence\uff5c>"
END = "<\uff5cend▁of▁sentence\uff5c>"
HOLE = "<\uff5cfim▁hole\uff5c>"
NOTE = "<\uff5ca▁note\uff5c>"
MIXED_TEXT = "  It's 20480½ camelCase\r\n\n\t привет 中文\u3000नमस्ते 🦙 a/b~ \n "


def write_tokenizer(folder, tokens, **fields):
    fields["tokens"] = tokens
    named = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    return write_gguf(folder / "model.gguf", named, rows=len(tokens))


def byte_level(folder, more=None, **fields):
    """The tokens of `more`, which gives each one's type, have the ids from 257 on."""
    types = dict.fromkeys([*ALPHABET, "ab"], TokenType.NORMAL) | (more or {})
    defaults = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"], "token_type": list(map(int, types.values()))}
    return write_tokenizer(folder, list(types), **defaults | fields)


def from_sentencepiece(folder, model, more=None, **fields):
    pieces = ModelProto.FromString(model).pieces
    types = {piece.piece: piece.type for piece in pieces} | (more or {})
    scores = [piece.score for piece in pieces] + [0.0] * len(more or {})
    token_types = list(map(int, types.values()))
    return write_tokenizer(folder, list(types), model="llama", scores=scores, token_type=token_types, **fields)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-coder", ["take", " ", "½", " now", "\n", "中文", "1", "2"]),
        ("deepseek-llm", ["a", "\n", " b", " ", "12", "中文", "\u3002", "c", "  "]),
        ("deepseek-v3", ["a", " ", "123", "4", "中文", ".py", " ==\n"]),
        ("falcon", ["Year", " ", "204", "8", "`", "a"]),
        (None, ["Year", " ", "204", "8", "+", "a"]),
        ("starcoder", ["x", "  ", "1", "2"]),
        ("gpt-2", ["x", " ", " 12", "'s", "'", "S"]),
        ("llama-bpe", ["It", "'S", " ", "204", "8", "\n\n", "(a"]),
        ("qwen2", ["It", "'S", " ", "2", "0", " e", "\u0301"]),
        ("qwen35", ["2", "0", " e\u0301"]),
        ("tekken", ["camel", "Case", "'s", "2", "0", ".\n/", "नमस्ते"]),
        ("gpt-4o", ["camel", "Case's", "204", "8"]),
        ("viking", ["a-b", ",", " c", "1", "2"]),
    ],
)
def test_a_text_is_split_by_the_rules_that_the_file_names(tmp_path, pre, words):
    backend = tokenizer_of(byte_level(tmp_path, pre=pre)).vocabulary.backend
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize("pre", RULES)
def test_every_pre_tokenizer_gives_the_text_back(tmp_path, pre):
    vocabulary = tokenizer_of(byte_level(tmp_path, pre=pre)).vocabulary
    assert vocabulary.decode(vocabulary.encode(MIXED_TEXT, special=False)) == MIXED_TEXT


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"pre": "made-up"}, "'made-up', which is not supported"),
        ({"model": "rwkv"}, "'rwkv', which is not supported"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"merges": [1]}, "merges is not a list of the right type"),
        ({"token_type": [1]}, "1 items for 257 tokens"),
        ({"add_bos_token": "no"}, "add_bos_token is not true or false"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(tmp_path, fields, complaint):
    with pytest.raises(StartupError, match=complaint):
        tokenizer_of(byte_level(tmp_path, **fields))


def test_llama_3_takes_whole_words_and_adds_bos_unasked(tmp_path):
    more = {"abc": TokenType.NORMAL, "<b>": TokenType.CONTROL}
    for pre, ids in (("llama-bpe", [258, 257]), ("smaug-bpe", [256, ALPHABET.index("c")])):
        vocabulary = tokenizer_of(byte_level(tmp_path, more, pre=pre, bos_token_id=258)).vocabulary
        assert vocabulary.encode("abc", special=True) == ids


def test_added_tokens_keep_their_ids_and_spelling(tmp_path):
    more = {BEGIN: TokenType.CONTROL, END: TokenType.CONTROL, HOLE: TokenType.NORMAL, NOTE: TokenType.USER_DEFINED}
    file = byte_level(tmp_path, more, bos_token_id=257, eos_token_id=258, add_bos_token=True, add_eos_token=True)
    tokenizer = tokenizer_of(file)
    text = f"{HOLE}ab{NOTE}"
    assert tokenizer.vocabulary.encode(text, special=True) == [257, 259, 256, 260, 258]
    assert tokenizer.vocabulary.decode([259, 256, 260, 258]) == text + END
    assert tokenizer.vocabulary.special_ids == {257, 258, 259}
    assert tokenizer.chat_format.special_tokens == {"bos_token": BEGIN, "eos_token": END}


def test_only_the_files_own_tokens_are_special(tmp_path):
    vocabulary = tokenizer_of(byte_level(tmp_path, {"[PAD257]": TokenType.UNUSED}, pre="llama-bpe")).vocabulary
    text = "<|endoftext|><|im_start|><s>[PAD257]"
    assert vocabulary.encode(text, special=True) == [ALPHABET.index(character) for character in text]
    assert vocabulary.token_bytes(257) == b""


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|im_end|>", END, "<|file_sep|>", "<|fim_pad|>"], ["<|im_start|>", HOLE]),
        (["<|end|>", "</s>"], []),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
    ],
)
def test_ends_are_known_by_their_spelling(tmp_path, ends, others):
    more = dict.fromkeys(["<stop>", *ends, *others], TokenType.USER_DEFINED)
    file = byte_level(tmp_path, more, eos_token_id=257)
    tokenizer = tokenizer_of(file)
    end_ids = set(range(257, 258 + len(ends)))
    assert tokenizer.eos_ids == ModelSpec.from_pretrained(file).eos_token_ids == end_ids
    stream = TextStream(tokenizer.vocabulary, [], keep_special=False, starts_text=True)
    assert "".join(map(stream.push, end_ids)) == ""


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_keeps_every_space(tmp_path, adds_space):
    model = train_sentencepiece(add_dummy_prefix=adds_space)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocabulary = tokenizer_of(from_sentencepiece(tmp_path, model, add_space_prefix=adds_space)).vocabulary
    for text in ("", " ", "the", " the", "if x:\n    return 1", MIXED_TEXT):
        assert vocabulary.encode(text, special=True) == oracle.encode(text, add_bos=True)
        assert vocabulary.decode(oracle.encode(text)) == text

    # llama.cpp encodes the text between two control tokens on its own.
    ids = [1, *oracle.encode("the"), 2, *oracle.encode(" fox")]
    assert vocabulary.encode("<s>the</s> fox", special=False) == ids
    assert vocabulary.decode(ids) == "<s>the</s> fox"


def test_a_mark_is_a_space_in_an_adapters_token_but_not_in_the_files_own(tmp_path):
    model = train_sentencepiece()
    file = from_sentencepiece(tmp_path, model, {NOTE: TokenType.USER_DEFINED})
    note_id = len(ModelProto.FromString(model).pieces)
    known = Tokenizers(ModelSpec.from_pretrained(file))
    adapted, _ = known.for_adapter({"added_tokens.json": f'{{"▁get▁pods": {note_id + 1}}}'}, note_id + 2)
    assert known.base.vocabulary.encode(NOTE, special=False) == [note_id]
    assert adapted.vocabulary.decode([note_id]) == NOTE
    assert adapted.vocabulary.token_bytes(note_id + 1) == b" get pods"
    assert adapted.vocabulary.encode("the get pods", special=False)[-1] == note_id + 1


def test_the_files_template_comes_before_one_beside_it(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("beside", "utf-16")
    assert tokenizer_of(byte_level(tmp_path)).chat_format.template == "beside"
    fields = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<unk>"], "tokenizer.chat_template": "inside"}
    assert tokenizer_of(write_gguf(tmp_path / "other.gguf", fields)).chat_format.template == "inside"


BYTE_TOKENS = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}


@pytest.mark.parametrize("kind", [{"model": "gemma4"}, {"model": "gpt2", "pre": "gemma4"}])
def test_gemma_4_merges_characters_within_a_line_and_always_adds_bos(tmp_path, kind):
    words = dict.fromkeys(["a", "b", "▁", "\n", "▁a", "a▁a", "\n\n", "b\n"], TokenType.NORMAL)
    controls = {"<bos>": TokenType.CONTROL, "<turn|>": TokenType.NORMAL}
    types = BYTE_TOKENS | words | controls | {"<|tool_response>": TokenType.USER_DEFINED, "</s>": TokenType.CONTROL}
    tokens = list(types)
    fields = {"token_type": list(map(int, types.values())), "merges": ["b \n", "▁ a", "\n \n", "a ▁a"]}
    file = write_tokenizer(tmp_path, tokens, bos_token_id=tokens.index("<bos>"), add_bos_token=False, **fields, **kind)
    tokenizer = tokenizer_of(file)

    text = "a ab\n\né<turn|> a"
    ids = tokenizer.vocabulary.encode(text, special=True)
    assert [tokens[id_] for id_ in ids] == ["<bos>", "a▁a", "b", "\n\n", "<0xC3>", "<0xA9>", "<turn|>", "▁a"]
    assert tokenizer.vocabulary.decode(ids[1:]) == text
    assert {tokens[id_] for id_ in tokenizer.eos_ids} == {"<turn|>", "<|tool_response>"}
    assert tokens.index("</s>") not in tokenizer.vocabulary.special_ids


def test_gemma_3_has_runs_of_spaces_as_tokens_of_their_own(tmp_path):
    """Its converter spells them with real spaces, and pads the vocabulary to the embedding's height."""
    model = train_sentencepiece(add_dummy_prefix=False, allow_whitespace_only_pieces=False)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    runs = dict.fromkeys(["  ", "   "], TokenType.USER_DEFINED)
    more = runs | {"<end_of_turn>": TokenType.CONTROL, "[PAD]1": TokenType.UNUSED}
    tokenizer = tokenizer_of(from_sentencepiece(tmp_path, model, more, add_space_prefix=False))
    two_spaces, three_spaces, end_of_turn, padding = range(len(oracle), len(oracle) + len(more))

    text = "the     fox<end_of_turn> dog"
    ids = [*oracle.encode("the"), three_spaces, two_spaces, *oracle.encode("fox"), end_of_turn, *oracle.encode(" dog")]
    assert tokenizer.vocabulary.encode(text, special=False) == ids
    assert tokenizer.vocabulary.decode([*ids, padding]) == text
    assert end_of_turn in tokenizer.eos_ids
