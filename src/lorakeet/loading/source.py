"""Finds a model's files, and tells their format."""

import json
from pathlib import Path

from lorakeet.common.errors import NotFoundError
from lorakeet.loading import hub
from lorakeet.loading.spec import Source

SMALL_FILES = ("*.json", "*.jinja", "tokenizer.model*", "merges.txt")
# In order of preference. Each has the pattern of its weights, and the name of its only file.
FORMATS = {
    "safetensors": ("model*.safetensors", "model.safetensors"),
    "mistral": ("consolidated*.safetensors", "consolidated.safetensors"),
    "bin": ("pytorch_model*.bin", "pytorch_model.bin"),
    "gguf": ("*.gguf", ""),
}


def locate(model: str, load_format: str, needs_tokenizer: bool = True) -> Source:
    path, formats = Path(model).expanduser(), list(FORMATS) if load_format == "auto" else [load_format]
    if path.is_file():
        if path.suffix.lower() != ".gguf" or "gguf" not in formats:
            raise ValueError("it is a file, and only a GGUF model is given as one; name its folder")
        return Source("gguf", path.parent.resolve(), path.parent.resolve() / path.name)
    if path.is_dir():
        return _source_in(path.resolve(), formats)
    if (cached := hub.cached(model)) and _is_whole(cached, formats, needs_tokenizer):
        return _source_in(cached, formats)
    for name in formats:
        if name != "gguf" and _has(folder := hub.download(model, (*SMALL_FILES, FORMATS[name][0])), name):
            return _source_in(folder, [name])
    raise NotFoundError("it has no weights that can be fetched; for GGUF, download one file and give its path")


def weight_files(source: Source) -> list[Path]:
    """Those that there should be: a missing shard is listed too."""
    if source.file:
        return [source.file]
    pattern, single = FORMATS[source.format]
    if (source.folder / single).exists():
        return [source.folder / single]
    if (index := source.folder / f"{single}.index.json").exists():
        return [source.folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return sorted(source.folder.glob(pattern)) or [source.folder / single]


def _source_in(folder: Path, formats: list[str]) -> Source:
    # Without weights, the config is still read, and the checkpoint says what is missing.
    name = next((name for name in formats if _has(folder, name)), formats[0])
    if name != "gguf":
        return Source(name, folder)
    if len(files := sorted(folder.glob("*.gguf"))) != 1:
        raise ValueError(f"its folder has {len(files)} GGUF files; give the path of one: {[f.name for f in files]}")
    return Source(name, folder, files[0])


def _has(folder: Path, load_format: str) -> bool:
    pattern, single = FORMATS[load_format]
    return any(folder.glob(pattern)) or (folder / f"{single}.index.json").exists()


def _is_whole(folder: Path, formats: list[str], needs_tokenizer: bool) -> bool:
    source = _source_in(folder, formats)
    config = folder / ("params.json" if source.format == "mistral" else "config.json")
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer_config.json", "tekken.json"))
    has_vocabulary = any(folder.glob("tokenizer.*")) or (folder / "tekken.json").exists()
    has_text = (has_tokenizer and has_vocabulary) or not needs_tokenizer
    return has_text and all(file.exists() for file in (config, *weight_files(source)))
