"""Fetches files from the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

from lorakeet.common.errors import NotFoundError, first_line, quoted


def is_hub_id(source: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) is not None


def cached(model: str) -> Path | None:
    """The folder that holds what has been downloaded of a model, without asking the Hub."""
    for name in ("config.json", "params.json"):
        try:
            file = try_to_load_from_cache(model, name)
        except ValueError:  # It is not an id.
            return None
        if isinstance(file, str):
            return Path(file).parent
    return None


def download(source: str, patterns: Sequence[str]) -> Path:
    if not is_hub_id(source):
        raise NotFoundError(f"there is no folder {quoted(source)}")
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # The Hub's client and its transport share no narrower class.
        message = f"{quoted(source)} is not a folder, and cannot be fetched from Hugging Face: {first_line(error)}"
        raise NotFoundError(message) from error
