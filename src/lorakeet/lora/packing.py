"""Writes every adapter form in the few terms that kernels know (kernels/pool.py), as one flat array for each rank."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError
from lorakeet.kernels.pool import LINE, Field, lines
from lorakeet.link.plan import AdapterHandles, Handle
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import EMBEDDING, HEAD, Kind, Module
from lorakeet.lora.assemble import Contents
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.sharding import Shard

Terms = dict[Field, Tensor]  # each [vectors, width]


class PackedShard(NamedTuple):
    weights: Tensor  # [lines, LINE]
    directory: Tensor  # [parts, len(Field)] int32
    embedding_rows: Tensor  # the token id of each vector at the embedding's Field.ROWS, ascending
    head_rows: Tensor


@dataclass(frozen=True)
class PackedAdapter:
    shards: list[PackedShard]
    added_tokens: int

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard]

    @property
    def size(self) -> int:
        """In an executor's pool. Every rank gives it the same pages."""
        return max(shard.weights.nbytes for shard in self.shards)

    def images(self, handles: Sequence[Handle]) -> list[AdapterHandles]:
        """Once `tensors` have been written."""
        return [AdapterHandles(self.added_tokens, *handles[at : at + 4]) for at in range(0, len(handles), 4)]

    def has(self, *fields: Field) -> bool:
        return any(shard.directory[:, list(fields)].any() for shard in self.shards)


def pack(contents: Contents, shards: Sequence[Shard], base: Checkpoint, dtype: torch.dtype) -> PackedAdapter:
    spec = shards[0].spec
    touched = contents.loras.keys() | contents.rows.keys() | {name for name, _ in contents.replaced}
    whole: dict[Module, Terms] = {}
    row_ids = {name: torch.empty(0, dtype=torch.int64) for name in (EMBEDDING, HEAD)}
    for module in sorted(map(spec.modules.__getitem__, touched), key=lambda module: module.part):
        if module.name in row_ids:
            whole[module], row_ids[module.name] = _table_terms(module, contents, base)
        else:
            whole[module] = _layer_terms(module, contents, base)
    pieces = [_pack_shard(contents, whole, row_ids, shard, dtype) for shard in shards]
    packed = PackedAdapter(pieces, contents.vocab_size - spec.vocab_size)
    if contents.invocation_tokens and (packed.has(Field.DENSE, Field.ROWS) or _replaces_a_bias(contents, base)):
        raise UnsupportedAdapterError(
            "alora_invocation_tokens cannot go with modules_to_save, trained biases or changed token rows, "
            "which would alter the model before the invocation"
        )
    return packed


def _pack_shard(
    contents: Contents, whole: dict[Module, Terms], row_ids: dict[str, Tensor], shard: Shard, dtype: torch.dtype
) -> PackedShard:
    directory = np.zeros((len(shard.spec.modules), len(Field)), np.int32)
    first, stop = shard.vocabulary.start, shard.vocabulary.stop or contents.vocab_size
    own_rows = {name: (ids >= first) & (ids < stop) for name, ids in row_ids.items()}
    placed: list[tuple[str, int, Tensor]] = []
    end = 1  # Address 0 means absent.
    for module, terms in whole.items():
        if not shard.holds(module.name):
            continue
        if lora := contents.loras.get(module.name):
            directory[module.part, Field.RANK] = lora.rank
            directory[module.part, Field.SCALE] = struct.unpack("i", struct.pack("f", lora.scaling))[0]
        for field, vectors in terms.items():
            if shard.size > 1:
                vectors = vectors[own_rows[module.name]] if field is Field.ROWS else _cut(vectors, field, module, shard)
            if len(vectors):
                directory[module.part, field] = end
                placed.append((module.name, end, vectors))
                end += vectors.shape[0] * lines(vectors.shape[1])

    weights = torch.zeros(end, LINE, dtype=dtype)
    for _, address, vectors in placed:
        weights.as_strided(vectors.shape, (lines(vectors.shape[1]) * LINE, 1), address * LINE).copy_(vectors)
    if not all(extreme.isfinite() for extreme in weights.aminmax()):
        culprit = next(name for name, _, vectors in placed if not vectors.to(dtype).isfinite().all())
        raise AdapterError(f"the weights of {culprit} hold NaN or infinity as {dtype}; is --dtype wide enough?")
    return PackedShard(
        weights, torch.from_numpy(directory), *(row_ids[name][own_rows[name]] - first for name in row_ids)
    )


def _cut(vectors: Tensor, field: Field, module: Module, shard: Shard) -> Tensor:
    """A gain is linear, so each rank of a row-parallel layer applies it to its own partial sum."""
    outputs, inputs = shard.cut(module)
    if field is Field.DENSE and module.kind is not Kind.CONVOLUTION:
        return vectors[inputs] if module.kind is Kind.EMBEDDING else vectors[outputs][:, inputs]
    if field is Field.SHIFT and not shard.adds_bias(module):
        return vectors[:0]
    return vectors[:, inputs if field is Field.A else outputs]


def _layer_terms(module: Module, contents: Contents, base: Checkpoint) -> Terms:
    """Replacements are stored as differences from the base, so that a copy of the base costs nothing."""
    lora = contents.loras.get(module.name)
    weight, bias = (contents.replaced.get((module.name, parameter)) for parameter in ("weight", "bias"))
    terms = {} if lora is None else {Field.A: lora.lora_a, Field.B: lora.lora_b.T}
    if weight is not None and (dense := _difference(weight, base.tensor(f"{module.name}.weight"))).any():
        terms[Field.DENSE] = dense[:, 0].T if module.kind is Kind.CONVOLUTION else torch.atleast_2d(dense)
    shifts = []
    if bias is not None:
        shifts.append(_difference(bias, base.tensor(f"{module.name}.bias")))
    if lora and lora.bias is not None:
        shifts.append(lora.bias.float() * lora.scaling)
    if lora and lora.magnitude is not None:
        gain = _dora_gain(lora, base.tensor(f"{module.name}.weight") if weight is None else weight)
        terms[Field.GAIN] = gain[None]
        if module.has_bias:  # Kernels scale the base's bias along with the rest, and DoRA does not.
            shifts.append(-gain * base.tensor(f"{module.name}.bias").float())
    if shifts and (shift := torch.stack(shifts).sum(0, keepdim=True)).any():
        terms[Field.SHIFT] = shift
    return terms


def _table_terms(module: Module, contents: Contents, base: Checkpoint) -> tuple[Terms, Tensor]:
    """The embedding or the head. A few changed rows, and all added ones, are listed in place of a dense term."""
    lora, original = contents.loras.get(module.name), base.tensor(f"{module.name}.weight")
    saved, rows = contents.replaced.get((module.name, "weight")), contents.rows.get(module.name, {})
    vocab, added = len(original), contents.vocab_size - len(original)
    terms: Terms = {}
    ids = torch.empty(0, dtype=torch.int64)
    table = original
    if saved is not None or rows or added:
        table = functional.pad(original.float(), (0, 0, 0, added))
        defined = torch.zeros(len(table), dtype=torch.bool)
        if saved is not None:
            table[: len(saved)], defined[: len(saved)] = saved.float(), True
        if rows:
            table[list(rows)], defined[list(rows)] = torch.stack([row.float() for row in rows.values()]), True
        change = torch.cat([_difference(table[:vocab], original), table[vocab:]])
        listed = torch.cat([change[:vocab].any(1), defined[vocab:]])
        if listed[:vocab].sum() > vocab // 4:
            terms[Field.DENSE], listed[:vocab] = change[:vocab], False
        if len(ids := listed.nonzero()[:, 0]):
            terms[Field.ROWS] = change[ids]
    if lora is None:
        return terms, ids

    if module.name == EMBEDDING:
        a = functional.pad(lora.lora_a.float(), (0, len(table) - lora.input_dim))
        terms |= {Field.A: a, Field.B: lora.lora_b.T}
        if lora.magnitude is not None:
            terms[Field.GAIN] = _dora_gain(lora, table[: lora.input_dim].T)[None]
        return terms, ids

    # The head's kernel covers the base vocabulary. What it leaves out is folded into the listed rows.
    terms |= {Field.A: lora.lora_a, Field.B: lora.lora_b[:vocab].T}
    padding = len(table) - lora.output_dim
    if len(ids):
        b = functional.pad(lora.lora_b.float(), (0, 0, 0, padding))[ids] * (ids >= vocab)[:, None]
        terms[Field.ROWS] += lora.scaling * b @ lora.lora_a.float()
    if lora.magnitude is not None:
        gain = functional.pad(_dora_gain(lora, table[: lora.output_dim]), (0, padding))
        terms[Field.GAIN] = gain[None, :vocab]
        if len(ids):
            terms[Field.ROWS] *= 1 + gain[ids, None]
    if lora.bias is not None:
        terms[Field.SHIFT] = functional.pad(lora.bias.float() * lora.scaling, (0, padding))[None]
    return terms, ids


def _dora_gain(lora: LoRALayerWeights, weight: Tensor) -> Tensor:
    """The factor minus 1, which keeps its precision in 16 bits."""
    assert lora.magnitude is not None
    merged = torch.addmm(weight.float(), lora.lora_b.float(), lora.lora_a.float(), alpha=lora.scaling)
    return lora.magnitude.float() / merged.square().sum(1).sqrt() - 1


def _difference(new: Tensor, old: Tensor) -> Tensor:
    return new.float() - old.float()


def _replaces_a_bias(contents: Contents, base: Checkpoint) -> bool:
    biases = ((name, bias) for (name, parameter), bias in contents.replaced.items() if parameter == "bias")
    return any(_difference(bias, base.tensor(f"{name}.bias")).any() for name, bias in biases)
