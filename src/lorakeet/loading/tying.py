"""A config may tie the head to the embedding, while the checkpoint holds another. As in transformers, that wins."""

import logging

from lorakeet.loading.naming import index_by_name
from lorakeet.loading.pieces import have_equal_values
from lorakeet.loading.source import Source
from lorakeet.loading.tensors import Index, Stored
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Module

log = logging.getLogger(__name__)

# The tensors that can hold a matrix's values, plain or quantized.
VALUE_TENSORS = {"weight", "weight_packed", "qweight"}


def tied_as_stored(architecture: Architecture, source: Source) -> Architecture:
    """Unties the architecture if the checkpoint has a head that differs from its embedding."""
    if not architecture.tied or source.format == "gguf":  # A GGUF file's config is already read from its tensors.
        return architecture
    try:
        index = index_by_name(source, architecture)
    except (OSError, ValueError):  # The config is of use by itself, and opening the checkpoint says what is wrong.
        return architecture
    if not _has_own_head(index, architecture):
        return architecture
    log.warning("The model's config ties its head to its embedding, but their weights differ, so each keeps its own.")
    return architecture.with_own_head()


def _has_own_head(index: Index, architecture: Architecture) -> bool:
    embedding = _tensors_of(architecture.embedding, index)
    head = _tensors_of(architecture.head, index)
    if VALUE_TENSORS.isdisjoint(embedding) or VALUE_TENSORS.isdisjoint(head):
        return False
    if not head.keys() <= embedding.keys():  # They are quantized in different ways.
        return True
    return not all(_are_equal(stored, embedding[name]) for name, stored in head.items())


def _tensors_of(module: Module, index: Index) -> Index:
    prefix = f"{module.name}."
    return {name.removeprefix(prefix): stored for name, stored in index.items() if name.startswith(prefix)}


def _are_equal(first: Stored, second: Stored) -> bool:
    """Compares every value, since training may have changed only a few tokens' rows."""
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype:  # Packed words would not all survive as floats.
        return first.tensor().equal(second.tensor())
    return have_equal_values(first.tensor(), second.tensor())
