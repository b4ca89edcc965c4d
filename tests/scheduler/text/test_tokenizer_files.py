"""Mistral's checkpoints come with a SentencePiece model or a tekken.json, and nothing else."""

import base64
import io
import json

import sentencepiece

from lorakeet.loading.spec import ModelSpec
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.support import exports, tiny


def without_a_tokenizer(base, folder):
    exports.to_mistral(base, folder)
    for file in (*folder.glob("tokenizer*"), *folder.glob("chat_template*"), *folder.glob("generation*")):
        file.unlink()
    return folder


def test_sentencepiece(tied, tmp_path):
    folder = without_a_tokenizer(tied, tmp_path / "model")
    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.CORPUS] * 9), model_writer=model, vocab_size=tiny.VOCAB, **options
    )
    (folder / "tokenizer.model.v3").write_bytes(model.getvalue())
    tokenizer = Tokenizers(ModelSpec.from_pretrained(folder)).base
    text = "the lazy fox, é"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text, add_bos=True)
    assert tokenizer.vocabulary.encode(text, special=True) == expected
    assert tokenizer.vocabulary.decode(expected[1:]) == text
    assert tokenizer.eos_ids == {2}


def test_tekken(tied, tmp_path):
    folder = without_a_tokenizer(tied, tmp_path / "model")
    pieces = [bytes([byte]) for byte in range(256)] + [b"ox"]
    config = {"pattern": r"\s?\S+|\s+", "default_vocab_size": 260, "default_num_special_tokens": 3, "version": "v7"}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    special = [{"rank": at, "token_str": name, "is_control": True} for at, name in enumerate(["<unk>", "<s>", "</s>"])]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    tokenizer = Tokenizers(ModelSpec.from_pretrained(folder)).base
    assert tokenizer.vocabulary.encode("fox", special=True) == [1, 3 + ord("f"), 259]
    assert tokenizer.eos_ids == {2}
