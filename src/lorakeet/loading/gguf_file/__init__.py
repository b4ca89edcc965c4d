"""GGUF: one file with the config, the tokenizer and the tensors."""

from lorakeet.loading.gguf_file.config import as_config
from lorakeet.loading.gguf_file.header import read_header, read_list
from lorakeet.loading.gguf_file.tensors import index
from lorakeet.loading.gguf_file.tokens import SENTENCEPIECE, Tokens

__all__ = ["SENTENCEPIECE", "Tokens", "as_config", "index", "read_header", "read_list"]
