"""Sorts an adapter's tensors into low-rank updates and replacements, and checks each against the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.loading.spec import EMBEDDING, HEAD, LINEAR, Kind, ModelSpec, Module, is_visual, module_name
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.keys import Key, Role, parse_key
from lorakeet.lora.weights import LoRALayerWeights

MAX_RANK = 512
MAX_ADDED_TOKENS = 1 << 17
LOW_RANK_ROLES = (Role.A, Role.B, Role.LORA_BIAS, Role.MAGNITUDE)


@dataclass
class Contents:
    """All that an adapter changes. Modules have the checkpoint's names, and ties are spelled out."""

    vocab_size: int
    loras: dict[str, LoRALayerWeights] = field(default_factory=dict)
    replaced: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by module, and "weight" or "bias"
    rows: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # of the embedding and the head, by token id
    invocation_tokens: tuple[int, ...] = ()
    warnings: list[str] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return max((lora.rank for lora in self.loras.values()), default=0)


def assemble(
    tensors: Mapping[str, Tensor], new_embeddings: Mapping[str, Tensor], config: AdapterConfig, spec: ModelSpec
) -> Contents:
    idle = {name for name in tensors if spec.never_runs(module_name(name))}
    found = _sort({name: tensor for name, tensor in tensors.items() if name not in idle}, spec)
    contents = Contents(spec.vocab_size, invocation_tokens=tuple(config.invocation_tokens))
    contents.warnings += config.warnings + _base_model_warnings(config.base_model, spec)
    if idle:
        contents.warnings.append(f"{len(idle)} tensors belong to modules that never run, such as {quoted(min(idle))}")
    _add_replacements(contents, found, config, spec)
    _add_new_embeddings(contents, new_embeddings, spec)
    _add_token_rows(contents, found, config, spec)
    _settle_vocabulary(contents, spec)
    _add_loras(contents, found, config, spec)
    if not (contents.loras or contents.replaced or contents.rows):
        raise AdapterError("it holds no tensors, so it would serve the base model; was it saved from a wrapped model?")
    if outside := [token for token in contents.invocation_tokens if token >= contents.vocab_size]:
        raise AdapterError(f"alora_invocation_tokens has {quoted(outside)}, outside the vocabulary")
    if contents.invocation_tokens and (config.use_dora or EMBEDDING in contents.loras):
        raise UnsupportedAdapterError("alora_invocation_tokens cannot go with use_dora or with LoRA on the embedding")
    if contents.invocation_tokens and (not spec.causal or any(map(is_visual, contents.loras))):
        raise UnsupportedAdapterError("alora_invocation_tokens needs a causal model, and no LoRA on the image encoder")
    return contents


Found = dict[Key, Tensor]


def _sort(tensors: Mapping[str, Tensor], spec: ModelSpec) -> Found:
    found: Found = {}
    spelled: dict[tuple[str, Role, str], str] = {}
    for name, tensor in tensors.items():
        key = parse_key(name)
        if key.role is Role.TRAINING:
            continue
        try:
            parts = spec.parts_of(key.module)
        except KeyError:
            raise AdapterError(f"it adapts {quoted(key.path)}, which {spec.name} does not have") from None
        _check_storage(name, tensor)
        for part in parts:
            if (other := spelled.setdefault((part.name, key.role, key.parameter), name)) != name:
                raise AdapterError(f"the tensors {quoted(other)} and {quoted(name)} both stand for {part.name}")
        found[key] = tensor.t() if key.transposed and tensor.dim() == 2 else tensor
    return found


def _check_storage(name: str, tensor: Tensor) -> None:
    if tensor.numel() == 0:
        raise AdapterError(
            f"{quoted(name)} is empty, which means that DeepSpeed ZeRO-3 shards were not gathered before saving"
        )
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
        raise AdapterError(f"{quoted(name)} must be a dense tensor of floats, not {tensor.dtype}")


def _add_loras(contents: Contents, found: Found, config: AdapterConfig, spec: ModelSpec) -> None:
    groups: dict[str, dict[Role, Tensor]] = {}
    paths = {}
    for key, tensor in found.items():
        if key.role in LOW_RANK_ROLES:
            groups.setdefault(key.module, {})[key.role] = tensor
            paths[key.module] = key.path
    embedding = groups.get(EMBEDDING, {})
    if spec.tied and config.ensure_weight_tying and HEAD not in groups and {Role.A, Role.B} <= embedding.keys():
        groups[HEAD], paths[HEAD] = {Role.A: embedding[Role.B].t(), Role.B: embedding[Role.A].t()}, HEAD
    for name, group in groups.items():
        _check_lora(paths[name], group, spec.parts_of(name), config, contents.vocab_size)

    scalings = config.scalings({paths[name]: len(group[Role.A]) for name, group in groups.items()})
    for name, group in groups.items():
        a, (alpha, scaling) = group[Role.A], scalings[paths[name]]
        whole = LoRALayerWeights(name, len(a), alpha, a, group[Role.B], scaling, group.get(Role.LORA_BIAS))
        whole.magnitude = group[Role.MAGNITUDE].flatten() if Role.MAGNITUDE in group else None
        if len(parts := spec.parts_of(name)) == 1:
            contents.loras[name] = whole
            continue
        for part, outputs in _spans(parts):
            bias, magnitude = (None if vector is None else vector[outputs] for vector in (whole.bias, whole.magnitude))
            contents.loras[part.name] = replace(
                whole, module_name=part.name, lora_b=whole.lora_b[outputs], bias=bias, magnitude=magnitude
            )
    if EMBEDDING in contents.loras and contents.vocab_size > spec.vocab_size:
        contents.loras[EMBEDDING].embeddings_tensor = _added_embeddings(contents, spec)


def _check_lora(path: str, group: dict[Role, Tensor], parts: list[Module], config: AdapterConfig, vocab: int) -> None:
    module = parts[0]
    if module.kind is Kind.NORM:
        raise AdapterError(f"{path} is a norm, and cannot have a low-rank update")
    if module.kind not in LINEAR and module.name != EMBEDDING:
        raise UnsupportedAdapterError(f"{path} is not a linear layer, so it can be saved whole but not adapted by LoRA")
    for role in (Role.A, Role.B):
        if role not in group:
            raise AdapterError(f"{path} has {next(iter(group)).value} but no {role.value}")
    if config.use_dora != (Role.MAGNITUDE in group):
        has = "no" if config.use_dora else "a"
        raise AdapterError(f"use_dora is {str(config.use_dora).lower()}, but {path} has {has} lora_magnitude_vector")
    if Role.LORA_BIAS in group and (not config.lora_bias or config.use_dora or module.kind is Kind.EMBEDDING):
        raise AdapterError(f"{path} has lora_B.bias, which needs lora_bias, a linear layer and no use_dora")

    a, b = group[Role.A], group[Role.B]
    rank, inputs, outputs = a.shape[0] if a.dim() else 0, module.inputs, sum(part.outputs for part in parts)
    # With added tokens, a factor over the vocabulary may cover them or not.
    inputs = vocab if module.name == EMBEDDING and a.shape[1:] != (inputs,) else inputs
    outputs = vocab if module.name == HEAD and b.shape[:1] != (outputs,) else outputs
    shapes = {Role.A: (rank, inputs), Role.B: (outputs, rank), Role.LORA_BIAS: (outputs,), Role.MAGNITUDE: (outputs,)}
    for role, tensor in group.items():
        _check_shape(f"{path}.{role.value}", tensor.flatten() if role is Role.MAGNITUDE else tensor, shapes[role])
    if rank > MAX_RANK:
        raise UnsupportedAdapterError(f"{path} has rank {rank}, past the limit of {MAX_RANK}")


def _add_replacements(contents: Contents, found: Found, config: AdapterConfig, spec: ModelSpec) -> None:
    bases: dict[tuple[str, str], Tensor] = {}
    saved: dict[tuple[str, str], Tensor] = {}
    for key, tensor in found.items():
        if key.role not in (Role.BASE, Role.SAVED, Role.BARE):
            continue
        is_saved = key.role is Role.SAVED or (key.role is Role.BARE and _is_saved(key.path, config.modules_to_save))
        parts = spec.parts_of(key.module)
        _check_replacement(key, tensor, parts)
        for part, outputs in _spans(parts):
            piece = tensor if len(parts) == 1 else tensor[outputs]
            other = (saved if is_saved else bases).setdefault((part.name, key.parameter), piece)
            if other is not piece and not (other.shape == piece.shape and other.float().equal(piece.float())):
                raise AdapterError(f"two different tensors stand for {part.name}.{key.parameter}")
    if spec.tied:
        # The base's two tables are one parameter. A saved module is a copy, unless the tie is asked for.
        for tables in (bases, saved) if config.ensure_weight_tying else (bases,):
            if (table := tables.get((EMBEDDING, "weight"), tables.get((HEAD, "weight")))) is not None:
                tables.setdefault((EMBEDDING, "weight"), table)
                tables.setdefault((HEAD, "weight"), table)
    contents.replaced = bases | saved
    for name in spec.modules if config.modules_to_save else ():
        if _is_saved(name, config.modules_to_save) and (name, "weight") not in contents.replaced:
            if spec.never_runs(f"{name}.weight"):
                continue
            raise AdapterError(f"modules_to_save names {name}, but the weights file lacks {name}.weight")


def _is_saved(path: str, modules_to_save: list[str]) -> bool:
    """Whether the module, or one that contains it, is named."""
    return any(f".{name}." in f".{path}." for name in modules_to_save)


def _check_replacement(key: Key, tensor: Tensor, parts: list[Module]) -> None:
    module, outputs = parts[0], sum(part.outputs for part in parts)
    if key.parameter == "bias" and not module.has_bias:
        raise AdapterError(f"it replaces the bias of {key.path}, which has no bias in the base model")
    shape = (outputs, module.inputs) if module.kind in LINEAR else module.weight_shape
    shape = (outputs,) if key.parameter == "bias" else shape
    if module.name in (EMBEDDING, HEAD):
        vocab, hidden = module.weight_shape
        shape = (max(vocab, *tensor.shape[:1], 0), hidden)
    _check_shape(f"{key.path}.{key.parameter}", tensor, shape)


def _add_new_embeddings(contents: Contents, tensors: Mapping[str, Tensor], spec: ModelSpec) -> None:
    if not tensors:
        return
    if set(tensors) - {"output_embeddings"} != {"input_embeddings"}:
        raise AdapterError(f"new_embeddings must hold input_embeddings and output_embeddings, not {quoted([*tensors])}")
    for name, tensor in tensors.items():
        _check_storage(name, tensor)
        _check_shape(name, tensor, (*tensors["input_embeddings"].shape[:1], spec.hidden_size))
        _check_added(len(tensor))
    head = tensors.get("output_embeddings", tensors["input_embeddings"] if spec.tied else ())
    contents.rows[EMBEDDING] = dict(enumerate(tensors["input_embeddings"], spec.vocab_size))
    contents.rows[HEAD] = dict(enumerate(head, spec.vocab_size))


def _add_token_rows(contents: Contents, found: Found, config: AdapterConfig, spec: ModelSpec) -> None:
    deltas = {key.module: tensor for key, tensor in found.items() if key.role is Role.TOKEN_ROWS}
    indices = {}
    for suffix, ids in config.trainable_tokens.items():
        if not (name := next((table for table in (EMBEDDING, HEAD) if table.endswith(suffix)), None)):
            raise AdapterError(
                f"trainable_token_indices names {quoted(suffix)}, which is not the embedding or the head"
            )
        indices[name] = ids
    if (
        spec.tied
        and EMBEDDING in deltas
        and indices.setdefault(HEAD, indices.get(EMBEDDING, [])) == indices.get(EMBEDDING)
    ):
        deltas.setdefault(HEAD, deltas[EMBEDDING])
    for name in sorted(indices.keys() | deltas.keys()):
        if name not in indices or name not in deltas:
            raise AdapterError(f"{name} needs both trainable_token_indices and trainable_tokens_delta, and has one")
        _check_shape(f"{name}.trainable_tokens_delta", deltas[name], (len(indices[name]), spec.hidden_size))
        contents.rows.setdefault(name, {}).update(zip(indices[name], deltas[name], strict=True))


def _settle_vocabulary(contents: Contents, spec: ModelSpec) -> None:
    sizes = {name: len(contents.replaced.get((name, "weight"), ())) for name in (EMBEDDING, HEAD)}
    last_rows = (max(rows, default=0) + 1 for rows in contents.rows.values())
    contents.vocab_size = max(spec.vocab_size, *sizes.values(), *last_rows)
    _check_added(contents.vocab_size - spec.vocab_size)
    for name, size in sizes.items():
        rows = contents.rows.get(name, {})
        missing = [token for token in range(max(size, spec.vocab_size), contents.vocab_size) if token not in rows]
        if missing and name == EMBEDDING:
            raise AdapterError(
                f"it has a vocabulary of {contents.vocab_size} where the model has {spec.vocab_size}, but no embedding "
                f"for ids {quoted(missing)}; save it with save_embedding_layers=True"
            )
        if missing:
            contents.warnings.append(f"added ids {quoted(missing)} have no row in {HEAD}, so they are never sampled")


def _added_embeddings(contents: Contents, spec: ModelSpec) -> Tensor:
    rows, added = contents.rows.get(EMBEDDING, {}), range(spec.vocab_size, contents.vocab_size)
    return torch.stack(
        [rows[token] if token in rows else contents.replaced[EMBEDDING, "weight"][token] for token in added]
    )


def _base_model_warnings(trained_on: str, spec: ModelSpec) -> list[str]:
    warnings = []
    own_name = trained_on.rstrip("/").rpartition("/")[2].lower()
    served = f"{spec.name}/{spec.folder}/".lower().replace("--", "/")
    if own_name and f"/{own_name}/" not in f"/{served}":
        warnings.append(f"it was trained on the base model {quoted(trained_on)}, and is served on {spec.name}")
    if any(mark in own_name and mark not in served for mark in ("4bit", "4-bit", "nf4", "gptq", "awq")):
        warnings.append("it was trained on a 4-bit base (QLoRA), so its output may differ a little from training")
    return warnings


def _spans(parts: list[Module]) -> list[tuple[Module, slice]]:
    ends = [sum(part.outputs for part in parts[: index + 1]) for index in range(len(parts))]
    return [(part, slice(end - part.outputs, end)) for part, end in zip(parts, ends, strict=True)]


def _check_added(count: int) -> None:
    if count > MAX_ADDED_TOKENS:
        raise AdapterError(f"it adds {count} tokens to the vocabulary, past the limit of {MAX_ADDED_TOKENS}")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise AdapterError(
            f"{name} has the shape {list(tensor.shape)}, but the model needs {list(shape)}; "
            "was it trained on another base model or vocabulary size?"
        )
