"""Finds a model or an adapter, given as a folder or a Hugging Face id."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from lorakeet.errors import NotFoundError, StartupError, first_line, quoted

MODEL_FILES = ("*.json", "*.jinja", "model*.safetensors", "tokenizer.model", "merges.txt")


def is_hub_id(source: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) is not None


def download(source: str, patterns: Sequence[str], cached_if: Callable[[Path], bool] | None = None) -> Path:
    """With `cached_if`, a cached copy that passes it is used without asking the Hub."""
    if not is_hub_id(source):
        raise NotFoundError(f"there is no folder {quoted(source)}")
    if cached_if:
        with contextlib.suppress(Exception):
            cached = Path(snapshot_download(source, allow_patterns=list(patterns), local_files_only=True))
            if cached_if(cached):
                return cached
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # The Hub's client and its transport share no narrower class.
        message = f"{quoted(source)} is not a folder, and cannot be fetched from Hugging Face: {first_line(error)}"
        raise NotFoundError(message) from error


def find_model(model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    try:
        return download(model, MODEL_FILES, cached_if=_is_whole)
    except NotFoundError as error:
        raise StartupError(f"cannot load the model: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _is_whole(folder: Path) -> bool:
    needed = [folder / "config.json", folder / "tokenizer.json", folder / "tokenizer_config.json"]
    return all(file.exists() for file in needed + weight_files(folder))
