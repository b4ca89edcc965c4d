"""GGUF: one file with the config, the tokenizer and the tensors."""

from lorakeet.loading.gguf_file.config import as_config
from lorakeet.loading.gguf_file.header import read_header
from lorakeet.loading.gguf_file.tensors import index

__all__ = ["as_config", "index", "read_header"]
