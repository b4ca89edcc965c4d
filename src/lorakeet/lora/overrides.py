"""What an adapter holds in place of the base model's values: whole parameters, and rows of the token tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.loading.pieces import have_equal_values
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.keys import WHOLE_ROLES, Role, decoder_path, path_under
from lorakeet.lora.tensors import Matched, check_shape, check_storage, output_rows, output_size, row_count
from lorakeet.lora.vocabulary import kept_base_tokens
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Fused, Kind, Module, members
from lorakeet.models.names import module_name

MAX_ADDED_TOKENS = 1 << 17


class Parameter(NamedTuple):
    module: str
    name: str  # "weight" or "bias". It is empty for a bare vector, whose tensor has the module's own name.

    @classmethod
    def of(cls, module: Module, name: str = "weight") -> Self:
        return cls(module.name, "" if module.kind is Kind.VECTOR else name)

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.name else self.module


Parameters = dict[Parameter, Tensor]
Rows = dict[str, dict[int, Tensor]]  # by module, and then by token id


@dataclass
class Overrides:
    """Ties are spelled out: where a tensor stands for both the embedding and the head, it is listed for each."""

    vocab_size: int  # with the tokens that the adapter adds, and without any that it drops
    parameters: Parameters = field(default_factory=dict)
    rows: Rows = field(default_factory=dict)
    table_factors: dict[str, float] = field(default_factory=dict)  # what multiplies every row of an embedding

    @property
    def is_empty(self) -> bool:
        return not self.parameters and not self.rows

    def weight(self, module: Module) -> Tensor | None:
        return self.parameters.get(Parameter.of(module))

    def bias(self, module: Module) -> Tensor | None:
        return self.parameters.get(Parameter(module.name, "bias"))

    def rows_of(self, table: Module) -> dict[int, Tensor]:
        return self.rows.get(table.name, {})

    def saved_rows(self, table: Module) -> int:
        """The length of the adapter's own copy of a token table, or 0."""
        saved = self.weight(table)
        return 0 if saved is None else len(saved)

    def missing_rows(self, table: Module, base_vocab_size: int) -> list[int]:
        """The added ids for which a token table has no row."""
        first_unsaved = max(base_vocab_size, self.saved_rows(table))
        listed = self.rows_of(table)
        return [token for token in range(first_unsaved, self.vocab_size) if token not in listed]

    def added_rows(self, table: Module, base_vocab_size: int) -> Tensor:
        """[added tokens, hidden], of a table that misses none."""
        listed = self.rows_of(table)
        rows = []
        for token in range(base_vocab_size, self.vocab_size):
            if token in listed:
                rows.append(listed[token])
            else:
                rows.append(self.parameters[Parameter(table.name, "weight")][token])
        return torch.stack(rows)


def read_overrides(
    matched: Sequence[Matched], new_embeddings: Mapping[str, Tensor], config: AdapterConfig, architecture: Architecture
) -> Overrides:
    kept_tokens = kept_base_tokens(matched, architecture)
    overrides = Overrides(kept_tokens, _read_parameters(matched, config, architecture, kept_tokens))
    if new_embeddings:
        overrides.rows = _read_new_embeddings(new_embeddings, architecture)
    for table, rows in _read_trained_rows(matched, config, architecture).items():
        overrides.rows.setdefault(table, {}).update(rows)

    overrides.vocab_size = _vocab_size(overrides, architecture)
    if kept_tokens < architecture.vocab_size and overrides.vocab_size > kept_tokens:
        raise AdapterError(
            f"its tables were cut to {kept_tokens} of the model's {architecture.vocab_size} rows, "
            f"but it also has a row for the id {overrides.vocab_size - 1}"
        )
    _check_added_tokens(overrides.vocab_size - architecture.vocab_size)
    missing = overrides.missing_rows(architecture.embedding, architecture.vocab_size)
    if missing:
        raise AdapterError(
            f"it has a vocabulary of {overrides.vocab_size} where the model has {architecture.vocab_size}, but no "
            f"embedding for ids {quoted(missing)}; save it with save_embedding_layers=True"
        )
    return overrides


def warn_of_zero_rows(overrides: Overrides, architecture: Architecture) -> Iterator[str]:
    """Resizing a model grows all of its embeddings, but PEFT saves only the first unless it is asked for the other."""
    for table in architecture.embeddings:
        missing = overrides.missing_rows(table, table.inputs)
        if missing:
            yield (
                f"added ids {quoted(missing)} have no row in {table.name}, so they get zeros there; "
                "to keep those rows, name that table in trainable_token_indices or modules_to_save"
            )


def _read_parameters(
    matched: Sequence[Matched], config: AdapterConfig, architecture: Architecture, kept_tokens: int
) -> Parameters:
    """PEFT keeps a changed base parameter apart from a saved copy of the module, and the copy is the one that runs."""
    changed: Parameters = {}
    saved: Parameters = {}
    for item in matched:
        role = item.key.role
        if role not in WHOLE_ROLES:
            continue
        _check_parameter(item, architecture, kept_tokens)
        is_saved_copy = role is Role.SAVED or (role is Role.BARE and config.saves(item.key.path))
        _add_parameter(saved if is_saved_copy else changed, item)

    if architecture.tied:
        _tie_tables(changed, architecture)
    if architecture.tied and config.ensure_weight_tying:  # Otherwise a saved table is a copy of its own.
        _tie_tables(saved, architecture)
    parameters = changed | saved
    _check_saved_modules(parameters, decoder_path(item.key for item in matched), config, architecture)
    return parameters


def _add_parameter(parameters: Parameters, item: Matched) -> None:
    for module, tensor in _by_module(item):
        parameter = Parameter.of(module, item.key.parameter)
        earlier = parameters.setdefault(parameter, tensor)
        if earlier is not tensor and not have_equal_values(earlier, tensor):
            raise AdapterError(f"two different tensors stand for {parameter}")


def _by_module(item: Matched) -> Iterator[tuple[Module, Tensor]]:
    if isinstance(item.unit, Fused):
        for module, rows in output_rows(item.unit):
            yield module, item.tensor[rows]
    else:
        yield item.unit, item.tensor


def _check_parameter(item: Matched, architecture: Architecture, kept_tokens: int) -> None:
    key = item.key
    module = members(item.unit)[0]
    if key.parameter == "bias" and not module.has_bias:
        raise AdapterError(f"it replaces the bias of {key.path}, which has no bias in the base model")

    shape: tuple[int, ...]
    if key.parameter == "bias":
        shape = (output_size(item.unit),)
    elif isinstance(item.unit, Fused):
        shape = (output_size(item.unit), module.inputs)
    elif architecture.is_token_table(module):  # It may have rows for added tokens.
        shape = (max(kept_tokens, row_count(item.tensor)), _row_width(module))
    else:
        shape = module.weight_shape
    check_shape(f"{key.path}.{key.parameter}", item.tensor, shape)


def _tie_tables(parameters: Parameters, architecture: Architecture) -> None:
    embedding = Parameter(architecture.embedding.name, "weight")
    head = Parameter(architecture.head.name, "weight")
    if embedding in parameters:
        parameters.setdefault(head, parameters[embedding])
    elif head in parameters:
        parameters[embedding] = parameters[head]


def _check_saved_modules(
    parameters: Parameters, decoder: str, config: AdapterConfig, architecture: Architecture
) -> None:
    """`decoder` is the decoder's path in the model that was trained, where PEFT looked the names up."""
    if not config.modules_to_save:
        return
    for name, module in architecture.modules.items():
        weight = Parameter.of(module)
        if weight in parameters or not module.adaptable or architecture.never_runs(str(weight)):
            continue
        path = name if name in architecture.visual_modules else path_under(decoder, name)
        if module.kind is Kind.VECTOR:  # PEFT saves one only with the block that holds it.
            path = path.rpartition(".")[0]
        if config.saves(path):
            raise AdapterError(f"modules_to_save names {name}, but the weights file lacks {weight}")


def _read_new_embeddings(tensors: Mapping[str, Tensor], architecture: Architecture) -> Rows:
    if tensors.keys() - {"output_embeddings"} != {"input_embeddings"}:
        raise AdapterError(f"new_embeddings must hold input_embeddings and output_embeddings, not {quoted([*tensors])}")
    inputs = tensors["input_embeddings"]
    for name, tensor in tensors.items():
        check_storage(name, tensor)
        check_shape(name, tensor, (row_count(inputs), architecture.hidden_size))
        _check_added_tokens(len(tensor))

    def by_id(rows: Tensor) -> dict[int, Tensor]:
        return dict(enumerate(rows, start=architecture.vocab_size))

    head_rows = {}
    if "output_embeddings" in tensors:
        head_rows = by_id(tensors["output_embeddings"])
    elif architecture.tied:
        head_rows = by_id(inputs)
    return {architecture.embedding.name: by_id(inputs), architecture.head.name: head_rows}


def _read_trained_rows(matched: Sequence[Matched], config: AdapterConfig, architecture: Architecture) -> Rows:
    """PEFT's trainable tokens. The config has their ids, and the weights file has their rows."""
    ids = {}
    for name, tokens in config.trainable_tokens.items():
        if not architecture.never_runs(f"{module_name(name)}.weight"):
            ids[_table_named(name, architecture)] = tokens
    values = {item.unit.name: item.tensor for item in matched if item.key.role is Role.TOKEN_ROWS}

    embedding = architecture.embedding.name
    head = architecture.head.name
    if architecture.tied and embedding in values and embedding in ids:
        ids.setdefault(head, ids[embedding])
        if ids[head] == ids[embedding]:
            values.setdefault(head, values[embedding])

    rows = {}
    for table in sorted(ids.keys() | values.keys()):
        if table not in ids or table not in values:
            raise AdapterError(f"{table} needs both trainable_token_indices and trainable_tokens_delta, and has one")
        shape = (len(ids[table]), _row_width(architecture.modules[table]))
        check_shape(f"{table}.trainable_tokens_delta", values[table], shape)
        rows[table] = dict(zip(ids[table], values[table], strict=True))
    return rows


def _table_named(name_ending: str, architecture: Architecture) -> str:
    for table in (*architecture.embeddings, architecture.head):
        if table.name.endswith(name_ending) or table.name == module_name(name_ending):
            return table.name
    raise AdapterError(f"trainable_token_indices names {quoted(name_ending)}, which is not the embedding or the head")


def _row_width(table: Module) -> int:
    return table.weight_shape[1]


def _vocab_size(overrides: Overrides, architecture: Architecture) -> int:
    sizes = [overrides.vocab_size]
    for table in (*architecture.embeddings, architecture.head):
        if overrides.saved_rows(table) != table.weight_shape[0]:  # The model's own table may have spare rows.
            sizes.append(overrides.saved_rows(table))
        sizes.append(max(overrides.rows_of(table), default=0) + 1)
    return max(sizes)


def _check_added_tokens(count: int) -> None:
    if count > MAX_ADDED_TOKENS:
        raise AdapterError(f"it adds {count} tokens to the vocabulary, past the limit of {MAX_ADDED_TOKENS}")
