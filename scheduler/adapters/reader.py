"""Reads adapters into the form in which they are served. All of it blocks, so it runs in threads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet.common.adapter_files import TEXT_FILES
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.loading.checkpoint import Checkpoint, torch_dtype
from lorakeet.lora.assemble import Contents
from lorakeet.lora.blend import blend, check_blendable
from lorakeet.lora.digest import content_digest, visual_digest
from lorakeet.lora.files import Files, read_text
from lorakeet.lora.model import read_contents
from lorakeet.lora.packing import PackedAdapter, pack
from lorakeet.models.sharding import Shard
from lorakeet.scheduler.text.tokenizer import Tokenizer, Tokenizers


@dataclass(frozen=True)
class Summary:
    """What is remembered of an adapter that is no longer in memory."""

    digest: str
    rank: int
    size: int
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    """What a request needs to know of its adapter."""

    summary: Summary
    digests: tuple[str, ...]  # its own, or those of a blend's adapters
    tokenizer: Tokenizer
    vocab_size: int
    invocation_tokens: tuple[int, ...]
    visual_digest: str


@dataclass(frozen=True)
class Parsed:
    contents: Contents
    digest: str
    tokenizer: Tokenizer


Loaded = tuple[Profile, PackedAdapter]


class AdapterReader:
    def __init__(self, shards: Sequence[Shard], dtype: str, tokenizers: Tokenizers) -> None:
        self._shards, self._spec, self._dtype, self._tokenizers = shards, shards[0].spec, torch_dtype(dtype), tokenizers
        self._base = Checkpoint(self._spec)

    def parse(self, files: Files) -> Parsed:
        contents = read_contents(files, self._spec)
        texts = {name: read_text(files, name) for name in TEXT_FILES if name in files}
        tokenizer, warnings = self._tokenizers.for_adapter(texts, contents.vocab_size)
        contents.warnings += warnings
        return Parsed(contents, content_digest(contents, texts), tokenizer)

    def pack(self, parsed: Parsed, digests: tuple[str, ...] = ()) -> Loaded:
        contents = parsed.contents
        packed = pack(contents, self._shards, self._base, self._dtype)
        if not any(shard.directory.any() for shard in packed.shards):
            raise AdapterError("its tensors only repeat the base model's, so it would serve the base model")
        summary = Summary(parsed.digest, contents.rank, packed.size, tuple(contents.warnings))
        details = parsed.tokenizer, contents.vocab_size, contents.invocation_tokens, visual_digest(contents)
        return Profile(summary, digests or (parsed.digest,), *details), packed

    def blend(self, parts: Sequence[tuple[str, Parsed, float]]) -> Loaded:
        """Of each named adapter, with its weight."""
        own_tokenizers: dict[str, Tokenizer] = {}
        for name, parsed, _ in parts:
            try:
                check_blendable(parsed.contents, self._base)
            except AdapterError as error:
                raise AdapterError(f"adapter {quoted(name)} cannot be blended: {error}") from error
            if parsed.tokenizer not in (self._tokenizers.base, *own_tokenizers.values()):
                own_tokenizers[name] = parsed.tokenizer
        if len(own_tokenizers) > 1:
            raise AdapterError(
                f"{quoted([*own_tokenizers])} cannot be blended: their tokenizers or chat templates differ"
            )
        digests = tuple(parsed.digest for _, parsed, _ in parts)
        contents = blend([(parsed.contents, weight) for _, parsed, weight in parts])
        digest = blend_digest(digests, [weight for _, _, weight in parts])
        return self.pack(Parsed(contents, digest, next(iter(own_tokenizers.values()), self._tokenizers.base)), digests)


def blend_digest(digests: Sequence[str], weights: Sequence[float]) -> str:
    return hashlib.sha256(f"blend {[*digests]} {[*weights]}".encode()).hexdigest()
