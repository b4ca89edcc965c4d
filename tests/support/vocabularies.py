"""Small vocabularies, and GGUF files that hold little else."""

import io

import gguf
import numpy as np
import sentencepiece

from lorakeet.loading.spec import ModelSpec
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.support import tiny

WIDTH = 8
MODEL_FIELDS = {
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def write_gguf(file, fields, rows=32):
    """Writes enough for a `ModelSpec`. A field's type follows from its value, and None leaves it out."""
    writer = gguf.GGUFWriter(file, "llama")
    for name, value in (MODEL_FIELDS | fields).items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("token_embd.weight", np.zeros((rows, WIDTH), np.float16))
    writer.add_tensor("blk.0.attn_norm.weight", np.ones(WIDTH, np.float32))
    writer.add_tensor("rope_freqs.weight", np.ones(2, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def tokenizer_of(model):
    return Tokenizers(ModelSpec.from_pretrained(model)).base


def train_sentencepiece(**options):
    """Returns a model like Llama's, but for the options."""
    defaults = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "vocab_size": 360,
        "hard_vocab_limit": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    lines = [tiny.CORPUS, "if x:    return 1 <40>", "        return the other"] * 9
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **defaults | options)
    return model.getvalue()
