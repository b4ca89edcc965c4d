"""Finds a model's files, and tells their format."""

import fnmatch
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lorakeet.common.errors import NotFoundError
from lorakeet.common.text_files import read_text_file
from lorakeet.loading import hub
from lorakeet.loading.gguf_hub import fetch_gguf
from lorakeet.loading.gguf_names import choose, models_among, part_names

# What is fetched of a model besides its weights. The subfolders say how sentence-transformers pools its embeddings.
SMALL_FILES = ("*.json", "*.jinja", "tokenizer.model*", "merges.txt", "1_Pooling/config.json", "2_Dense/config.json")
TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model*", "vocab.json")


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
    file: Path | None = None  # of a GGUF model: its first, if it is split
    commit: str = ""  # of a model from the Hub

    @property
    def path(self) -> Path:
        return self.file or self.folder


def locate(model: str, load_format: str, is_draft: bool = False, revision: str | None = None) -> Source:
    """Looks for a file, then a folder, then a copy in the Hub's cache, and asks the Hub only for what is missing.

    A draft needs no tokenizer, and is never GGUF.
    """
    path = Path(model).expanduser()
    formats = formats_for(load_format)
    if is_draft:
        formats = without_gguf(formats)
    if not path.exists():
        return _source_from_hub(model, revision or None, formats, needs_tokenizer=not is_draft)
    if revision:
        raise ValueError("--revision is only for a Hugging Face id, and this is a local path")
    if path.is_dir():
        # A repository may have two formats, and a download of one often takes the other's small index along.
        downloaded = [name for name in formats if not _has_only_an_index(path, name)]
        has_other_weights = any(_has_weights(path, name) for name in downloaded)
        return _source_in(path.resolve(), downloaded if has_other_weights else formats)
    return _source_at(path, formats)


def is_at_hand(model: str, load_format: str, revision: str | None) -> bool:
    """Whether `locate` would download no weights."""
    repository, _, tag = model.partition(":")
    if Path(model).expanduser().exists() or not hub.is_hub_id(repository):
        return True
    snapshot = hub.cached(repository, revision)
    if snapshot is None:
        return False
    formats = without_gguf(formats_for(load_format))
    if formats and not tag:
        with suppress(ValueError):  # from a damaged index of shards
            if _can_start(_source_in(snapshot.folder, formats), needs_tokenizer=True):
                return True
        if load_format != "auto" or not has_only_gguf(snapshot.file_names()):
            return False
    with suppress(NotFoundError):
        return all((snapshot.folder / part).exists() for part in choose(snapshot.file_names(), tag or None).parts)
    return False


def weight_files(source: Source) -> list[Path]:
    """The files that there should be, so a missing shard is listed too."""
    if source.file:
        return [source.folder / name for name in part_names(source.file.name)]
    names = FORMATS[source.format]
    single_file = source.folder / names.single_file
    if single_file.exists():
        return [single_file]
    shard_index = source.folder / names.shard_index
    if shard_index.exists():
        return [source.folder / shard for shard in _shard_names(shard_index)]
    return sorted(source.folder.glob(names.weights_pattern)) or [single_file]


def _shard_names(shard_index: Path) -> list[str]:
    try:
        shards = set(json.loads(read_text_file(shard_index))["weight_map"].values())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        shards = set()
    if not shards or not all(isinstance(shard, str) for shard in shards):
        raise ValueError(f"{shard_index.name} is not JSON with a weight_map from tensors to files")
    return sorted(shards)


def _source_at(file: Path, formats: list[str]) -> Source:
    if file.suffix.lower() != ".gguf" or "gguf" not in formats:
        raise ValueError("it is a file, and only a GGUF model is given as one; name its folder")
    from lorakeet.loading import gguf_file  # The gguf package is slow to import.

    folder = file.parent.resolve()
    return Source("gguf", folder, gguf_file.first_part(folder / file.name))


def _source_in(folder: Path, formats: list[str]) -> Source:
    # Without weights, the config is still read, and the checkpoint says what is missing.
    load_format = next((name for name in formats if _has_weights(folder, name)), formats[0])
    if load_format != "gguf":
        return Source(load_format, folder)
    files = _gguf_models(folder)
    if len(files) != 1:
        names = [file.name for file in files]
        raise ValueError(f"its folder has {len(files)} GGUF models; give the path of one: {names}")
    return Source(load_format, folder, files[0])


def _gguf_models(folder: Path) -> list[Path]:
    """Leaves out the mmproj files and adapters beside a model. One that is alone is refused when it is read."""
    from lorakeet.loading import gguf_file  # The gguf package is slow to import.

    files = sorted({gguf_file.first_part(file) for file in folder.glob("*.gguf")})
    return [file for file in files if gguf_file.is_model(file)] or files


def _source_from_hub(model: str, revision: str | None, formats: list[str], needs_tokenizer: bool) -> Source:
    repository, _, tag = model.partition(":")
    if tag and hub.is_hub_id(repository):
        if "gguf" not in formats:
            raise ValueError("what follows its colon picks a GGUF file, and another format is asked for")
        return _gguf_from_hub(repository, tag, revision)
    other_formats = without_gguf(formats)
    if not other_formats:
        return _gguf_from_hub(model, None, revision)

    snapshot = hub.cached(model, revision)
    if snapshot:
        source = _source_in(snapshot.folder, other_formats)
        if _can_start(source, needs_tokenizer):
            snapshot.top_up(SMALL_FILES)  # Another tool may have left out the chat template or the end tokens.
            return replace(source, commit=snapshot.commit)
    if "gguf" in formats:
        names = snapshot.file_names() if snapshot else hub.file_names(model, revision)
        if has_only_gguf(names):
            return _gguf_from_hub(model, None, revision)

    # The weights come from the commit that gave the small files, even if the branch moves meanwhile.
    snapshot = hub.Snapshot(model, hub.download(model, SMALL_FILES, revision))
    for load_format in other_formats:
        if _fetch_weights(snapshot, FORMATS[load_format]):
            return Source(load_format, snapshot.folder, commit=snapshot.commit)
    raise NotFoundError("it has no weights that can be fetched")


def _gguf_from_hub(repository: str, tag: str | None, revision: str | None) -> Source:
    file, commit = fetch_gguf(repository, tag, revision)
    return Source("gguf", file.parent, file, commit)


def formats_for(load_format: str) -> list[str]:
    return list(FORMATS) if load_format == "auto" else [load_format]


def without_gguf(formats: list[str]) -> list[str]:
    return [name for name in formats if name != "gguf"]


def has_only_gguf(names: list[str]) -> bool:
    """A repository of GGUF files may have kept the shard index of the checkpoint that they were made from."""
    patterns = [FORMATS[name].weights_pattern for name in without_gguf(list(FORMATS))]
    has_other_weights = any(fnmatch.filter(names, pattern) for pattern in patterns)
    return bool(models_among(names)) and not has_other_weights


def _fetch_weights(snapshot: hub.Snapshot, names: FileNames) -> bool:
    """Fetches what transformers would read: the single file, or else the shards. Returns whether there is either."""
    snapshot.fetch([names.single_file])
    if (snapshot.folder / names.single_file).exists():
        return True
    shard_index = snapshot.folder / names.shard_index
    if not shard_index.exists():
        return False
    snapshot.fetch(_shard_names(shard_index))
    return True


def _has_weights(folder: Path, load_format: str) -> bool:
    names = FORMATS[load_format]
    return any(folder.glob(names.weights_pattern)) or (folder / names.shard_index).exists()


def _has_only_an_index(folder: Path, load_format: str) -> bool:
    if not (folder / FORMATS[load_format].shard_index).exists():
        return False
    try:
        return not any(file.exists() for file in weight_files(Source(load_format, folder)))
    except ValueError:  # Opening the checkpoint says what is wrong with the index.
        return False


def _can_start(source: Source, needs_tokenizer: bool) -> bool:
    """Whether a copy in the cache has its config, all its weights and its tokenizer."""
    if needs_tokenizer and not _has_tokenizer(source.folder):
        return False
    names = FORMATS[source.format]
    if not (source.folder / names.config).exists():
        return False
    # Without an index, files that only look like weights may be spare ones, or some of the shards.
    if not (source.folder / names.shard_index).exists():
        return (source.folder / names.single_file).exists()
    return all(file.exists() for file in weight_files(source))


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
