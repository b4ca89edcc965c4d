"""Reads adapters into the form in which they are served. All of it blocks, so it runs in threads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorakeet.common.adapter_files import MODULES, STORED_POOLING_CONFIG, TEXT_FILES
from lorakeet.common.config import NF4_ROUNDINGS
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.loading.checkpoint import Checkpoint, torch_dtype
from lorakeet.loading.pooling import SavedPooling, parse_pooling
from lorakeet.loading.rounding import rounding_under_adapters
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.blend import blend, check_blendable
from lorakeet.lora.checks import TRAINED_ON_NF4
from lorakeet.lora.classifier import Classifier
from lorakeet.lora.digest import content_digest, visual_digest
from lorakeet.lora.files import Files, read_text
from lorakeet.lora.formats import SavedAdapter, read_saved
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.packing import PackedAdapter, pack
from lorakeet.models.sharding import Shard
from lorakeet.scheduler.text.tokenizer import Tokenizer, Tokenizers

STORED_WITH_WRONG_SCALE = (
    "an earlier release stored it without applying lora_parameters.alpha, and it is still served so; "
    "load or upload it again to get the scale that it was trained with"
)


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
    pooling: SavedPooling | None
    classifier: Classifier | None = None


@dataclass(frozen=True)
class Parsed:
    """An adapter that has been read and checked, and is not yet packed."""

    model: LoRAModel
    digest: str
    tokenizer: Tokenizer
    pooling: SavedPooling | None


Loaded = tuple[Profile, PackedAdapter]


class AdapterReader:
    def __init__(
        self, spec: ModelSpec, shards: Sequence[Shard], dtype: str, tokenizers: Tokenizers, quantize: str = ""
    ) -> None:
        """`quantize` names the scheme to which executors round the base."""
        self._spec = spec
        self._shards = shards
        self._dtype = torch_dtype(dtype)
        self._tokenizers = tokenizers
        self._base = Checkpoint(spec, rounding_under_adapters(quantize))
        self._rounds_to_nf4 = quantize in NF4_ROUNDINGS

    def as_served(self, summary: Summary) -> Summary:
        """Drops the advice to round the base, where this server has taken it."""
        if not self._rounds_to_nf4:
            return summary
        return replace(summary, warnings=tuple(warning for warning in summary.warnings if warning != TRAINED_ON_NF4))

    def parse(self, files: Files, stored_digest: str | None = None) -> Parsed:
        """`stored_digest` is the digest that a state folder recorded for these files, if they are in one."""
        saved = read_saved(files, self._spec.architecture)
        parsed = self._parse(saved, files)
        if stored_digest in (None, parsed.digest) or saved.config.format_1_scaling is None:
            return parsed
        # A stored adapter keeps its digest, and a digest never comes to mean other arithmetic.
        config = replace(saved.config, fixed_scaling=saved.config.format_1_scaling)
        as_stored = self._parse(replace(saved, config=config), files)
        if as_stored.digest != stored_digest:
            return parsed
        as_stored.model.warnings.append(STORED_WITH_WRONG_SCALE)
        return as_stored

    def _parse(self, saved: SavedAdapter, files: Files) -> Parsed:
        model = LoRAModel.from_saved(saved, self._spec)
        texts = {name: read_text(files, name) for name in TEXT_FILES if name in files}
        tokenizer, warnings = self._tokenizers.for_adapter(texts, model.overrides.vocab_size)
        model.warnings += warnings
        self._check_dropped_ids(model, tokenizer)

        pooling = _read_pooling(files)
        if pooling:
            texts = {**texts, "pooling": f"{pooling.mode} {pooling.obstacle}"}
            refusal = pooling.refusal(request_has_pooling=False)
            if refusal:
                model.warnings.append(f"Embed is refused, because {refusal}")
        return Parsed(model, content_digest(model, texts), tokenizer, pooling)

    def _check_dropped_ids(self, model: LoRAModel, tokenizer: Tokenizer) -> None:
        """Only padding may be cut from the token tables."""
        architecture = self._spec.architecture
        kept = model.overrides.vocab_size
        for token in range(kept, architecture.vocab_size):
            if tokenizer.vocabulary.token_bytes(token):
                width = architecture.hidden_size
                raise AdapterError(
                    f"its token tables have the shape {[kept, width]}, but the model's have "
                    f"{[architecture.vocab_size, width]}, and the tokenizer uses the id {token}; "
                    "was it trained on another base model?"
                )

    def pack(self, parsed: Parsed, digests: tuple[str, ...] = ()) -> Loaded:
        """`digests` are those of a blend's adapters."""
        model = parsed.model
        packed = pack(model, self._shards, self._base, self._dtype)
        if packed.is_empty:
            raise AdapterError("its tensors only repeat the base model's, so it would serve the base model")
        profile = Profile(
            summary=self.as_served(Summary(parsed.digest, model.rank, packed.size, tuple(model.warnings))),
            digests=digests or (parsed.digest,),
            tokenizer=parsed.tokenizer,
            vocab_size=model.overrides.vocab_size,
            invocation_tokens=model.invocation_tokens,
            visual_digest=visual_digest(model, self._spec.architecture),
            pooling=parsed.pooling,
            classifier=model.classifier,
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
        pooling = _common_pooling([parsed.pooling for _, parsed, _ in parts])
        return self.pack(Parsed(model, blend_digest(digests, weights), tokenizer, pooling), digests)

    def _common_tokenizer(self, by_adapter: dict[str, Tokenizer]) -> Tokenizer:
        """Adapters that have the base's tokenizer go with any other."""
        distinct: dict[str, Tokenizer] = {}
        for name, tokenizer in by_adapter.items():
            if tokenizer not in (self._tokenizers.base, *distinct.values()):
                distinct[name] = tokenizer
        if len(distinct) > 1:
            raise AdapterError(f"{quoted([*distinct])} cannot be blended: their tokenizers or chat templates differ")
        return next(iter(distinct.values()), self._tokenizers.base)


def _read_pooling(files: Files) -> SavedPooling | None:
    texts = {name: read_text(files, name) for name in (MODULES, STORED_POOLING_CONFIG) if name in files}
    return parse_pooling(texts.get(MODULES), texts.get(STORED_POOLING_CONFIG))


def _common_pooling(poolings: Sequence[SavedPooling | None]) -> SavedPooling | None:
    """Adapters that ask for different modes have no default together, so a request must choose."""
    stated = list(dict.fromkeys(pooling for pooling in poolings if pooling))
    for pooling in stated:
        if pooling.obstacle:
            return pooling
    modes = [pooling.mode for pooling in stated if pooling.mode]
    if not modes:
        return None
    return SavedPooling(mode=" or ".join(modes))


def blend_digest(digests: Sequence[str], weights: Sequence[float]) -> str:
    return hashlib.sha256(f"blend {[*digests]} {[*weights]}".encode()).hexdigest()
