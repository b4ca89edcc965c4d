"""Finds a model's files, and tells their format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lorakeet.common.errors import NotFoundError
from lorakeet.common.text_files import read_text_file
from lorakeet.loading import hub

SMALL_FILES = ("*.json", "*.jinja", "tokenizer.model*", "merges.txt")


class FileNames(NamedTuple):
    weights_pattern: str
    single_file: str  # of a checkpoint that is not in shards
    config: str = "config.json"

    @property
    def shard_index(self) -> str:
        return f"{self.single_file}.index.json"


# In order of preference.
FORMATS = {
    "safetensors": FileNames("model*.safetensors", "model.safetensors"),
    "mistral": FileNames("consolidated*.safetensors", "consolidated.safetensors", "params.json"),
    "bin": FileNames("pytorch_model*.bin", "pytorch_model.bin"),
    "gguf": FileNames("*.gguf", ""),
}


@dataclass(frozen=True)
class Source:
    """Where a model's files are."""

    format: str
    folder: Path
    file: Path | None = None  # of a GGUF model
    commit: str = ""  # of a model from the Hub

    @property
    def path(self) -> Path:
        return self.file or self.folder


def locate(model: str, load_format: str, needs_tokenizer: bool = True, revision: str | None = None) -> Source:
    """Looks for a file, then a folder, then a whole copy in the Hub's cache, and only then asks the Hub."""
    path = Path(model).expanduser()
    formats = list(FORMATS) if load_format == "auto" else [load_format]
    if path.is_file():
        return _source_at(path, formats)
    if path.is_dir():
        return _source_in(path.resolve(), formats)
    cached = hub.cached(model)
    if cached and _is_whole(_source_in(cached, formats), needs_tokenizer):
        return _source_in(cached, formats)
    return _download(model, formats)


def weight_files(source: Source) -> list[Path]:
    """The files that there should be, so a missing shard is listed too."""
    if source.file:
        return [source.file]
    names = FORMATS[source.format]
    single_file = source.folder / names.single_file
    if single_file.exists():
        return [single_file]
    shard_index = source.folder / names.shard_index
    if shard_index.exists():
        shards = set(json.loads(read_text_file(shard_index))["weight_map"].values())
        return [source.folder / shard for shard in sorted(shards)]
    return sorted(source.folder.glob(names.weights_pattern)) or [single_file]


def _source_at(file: Path, formats: list[str]) -> Source:
    if file.suffix.lower() != ".gguf" or "gguf" not in formats:
        raise ValueError("it is a file, and only a GGUF model is given as one; name its folder")
    folder = file.parent.resolve()
    return Source("gguf", folder, folder / file.name)


def _source_in(folder: Path, formats: list[str]) -> Source:
    # Without weights, the config is still read, and the checkpoint says what is missing.
    load_format = next((name for name in formats if _has_weights(folder, name)), formats[0])
    if load_format != "gguf":
        return Source(load_format, folder)
    files = sorted(folder.glob("*.gguf"))
    if len(files) != 1:
        names = [file.name for file in files]
        raise ValueError(f"its folder has {len(files)} GGUF files; give the path of one: {names}")
    return Source(load_format, folder, files[0])


def _download(model: str, formats: list[str]) -> Source:
    for load_format in formats:
        if load_format == "gguf":
            continue
        folder = hub.download(model, (*SMALL_FILES, FORMATS[load_format].weights_pattern))
        if _has_weights(folder, load_format):
            return Source(load_format, folder)
    raise NotFoundError("it has no weights that can be fetched; for GGUF, download one file and give its path")


def _has_weights(folder: Path, load_format: str) -> bool:
    names = FORMATS[load_format]
    return any(folder.glob(names.weights_pattern)) or (folder / names.shard_index).exists()


def _is_whole(source: Source, needs_tokenizer: bool) -> bool:
    if needs_tokenizer and not _has_tokenizer(source.folder):
        return False
    config = source.folder / FORMATS[source.format].config
    return all(file.exists() for file in (config, *weight_files(source)))


def _has_tokenizer(folder: Path) -> bool:
    if (folder / "tekken.json").exists():
        return True
    return (folder / "tokenizer_config.json").exists() and any(folder.glob("tokenizer.*"))
