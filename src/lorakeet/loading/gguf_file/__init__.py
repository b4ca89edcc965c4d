"""GGUF: one file, or its parts, with the config, the tokenizer and the tensors."""

from lorakeet.loading.gguf_file.config import as_config, as_generation_config, is_model
from lorakeet.loading.gguf_file.header import read_header, read_list
from lorakeet.loading.gguf_file.split import first_part
from lorakeet.loading.gguf_file.tensors import index
from lorakeet.loading.gguf_file.tokens import SENTENCEPIECE, Tokens

__all__ = [
    "SENTENCEPIECE",
    "Tokens",
    "as_config",
    "as_generation_config",
    "first_part",
    "index",
    "is_model",
    "read_header",
    "read_list",
]
