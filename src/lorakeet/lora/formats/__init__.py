"""Reads each trainer's files into one form: tensors under PEFT's names, and what their config means."""

from lorakeet.common.adapter_files import CONSOLIDATED_WEIGHTS, GGUF
from lorakeet.lora.files import Files
from lorakeet.lora.formats.consolidated import read_consolidated
from lorakeet.lora.formats.peft import read_peft
from lorakeet.lora.formats.saved import SavedAdapter
from lorakeet.models.architecture import Architecture

__all__ = ["SavedAdapter", "read_saved"]


def read_saved(files: Files, architecture: Architecture) -> SavedAdapter:
    if GGUF in files:
        from lorakeet.lora.formats.gguf_file import read_gguf  # The gguf package is slow to import.

        return read_gguf(files[GGUF], architecture)
    if CONSOLIDATED_WEIGHTS in files:
        return read_consolidated(files, architecture)
    return read_peft(files)
