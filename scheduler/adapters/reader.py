"""Reads adapters into the form in which they are served. All of it blocks, so it runs in threads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet.common.adapter_files import TEXT_FILES
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.loading.checkpoint import Checkpoint, torch_dtype
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.blend import blend, check_blendable
from lorakeet.lora.digest import content_digest, visual_digest
from lorakeet.lora.files import Files, read_text
from lorakeet.lora.model import LoRAModel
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
    """An adapter that has been read and checked, and is not yet packed."""

    model: LoRAModel
    digest: str
    tokenizer: Tokenizer


Loaded = tuple[Profile, PackedAdapter]


class AdapterReader:
    def __init__(self, spec: ModelSpec, shards: Sequence[Shard], dtype: str, tokenizers: Tokenizers) -> None:
        self._spec = spec
        self._shards = shards
        self._dtype = torch_dtype(dtype)
        self._tokenizers = tokenizers
        self._base = Checkpoint(spec)

    def parse(self, files: Files) -> Parsed:
        model = LoRAModel.from_files(files, self._spec)
        texts = {name: read_text(files, name) for name in TEXT_FILES if name in files}
        tokenizer, warnings = self._tokenizers.for_adapter(texts, model.overrides.vocab_size)
        model.warnings += warnings
        return Parsed(model, content_digest(model, texts), tokenizer)

    def pack(self, parsed: Parsed, digests: tuple[str, ...] = ()) -> Loaded:
        """`digests` are those of a blend's adapters."""
        model = parsed.model
        packed = pack(model, self._shards, self._base, self._dtype)
        if packed.is_empty:
            raise AdapterError("its tensors only repeat the base model's, so it would serve the base model")
        profile = Profile(
            summary=Summary(parsed.digest, model.rank, packed.size, tuple(model.warnings)),
            digests=digests or (parsed.digest,),
            tokenizer=parsed.tokenizer,
            vocab_size=model.overrides.vocab_size,
            invocation_tokens=model.invocation_tokens,
            visual_digest=visual_digest(model, self._spec.architecture),
        )
        return profile, packed

    def blend(self, parts: Sequence[tuple[str, Parsed, float]]) -> Loaded:
        """Each part is an adapter's name, its contents and its weight."""
        for name, parsed, _ in parts:
            try:
                check_blendable(parsed.model, self._base)
            except AdapterError as error:
                raise AdapterError(f"adapter {quoted(name)} cannot be blended: {error}") from error
        tokenizer = self._common_tokenizer({name: parsed.tokenizer for name, parsed, _ in parts})

        weights = [weight for _, _, weight in parts]
        digests = tuple(parsed.digest for _, parsed, _ in parts)
        model = blend([parsed.model for _, parsed, _ in parts], weights)
        return self.pack(Parsed(model, blend_digest(digests, weights), tokenizer), digests)

    def _common_tokenizer(self, by_adapter: dict[str, Tokenizer]) -> Tokenizer:
        """Adapters that have the base's tokenizer go with any other."""
        distinct: dict[str, Tokenizer] = {}
        for name, tokenizer in by_adapter.items():
            if tokenizer not in (self._tokenizers.base, *distinct.values()):
                distinct[name] = tokenizer
        if len(distinct) > 1:
            raise AdapterError(f"{quoted([*distinct])} cannot be blended: their tokenizers or chat templates differ")
        return next(iter(distinct.values()), self._tokenizers.base)


def blend_digest(digests: Sequence[str], weights: Sequence[float]) -> str:
    return hashlib.sha256(f"blend {[*digests]} {[*weights]}".encode()).hexdigest()
