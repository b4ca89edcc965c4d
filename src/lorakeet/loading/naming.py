"""A checkpoint's tensors under the names of an architecture's modules, whatever the format."""

import re
from collections.abc import Iterable

from lorakeet.loading import consolidated
from lorakeet.loading.source import Source, weight_files
from lorakeet.loading.tensors import Index, Stored, index_files
from lorakeet.models.architecture import Architecture
from lorakeet.models.names import module_name

# Tables that follow from the config, and scales for attention in FP8 arithmetic, which no kernel here does.
REDUNDANT = re.compile(r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(q|prob)_scale|[qkv]_zero_point)$")


def index_by_name(source: Source, architecture: Architecture) -> Index:
    """Leaves out the tensors that no output depends on."""
    index: Index = {}
    for spelling, stored in _stored_tensors(source, architecture):
        name = module_name(spelling)
        if REDUNDANT.search(name) or architecture.never_runs(name):
            continue
        if name in index:
            raise ValueError(f"it has two tensors for {name}")
        index[name] = stored
    return index


def _stored_tensors(source: Source, architecture: Architecture) -> Iterable[tuple[str, Stored]]:
    if source.format == "gguf":
        from lorakeet.loading import gguf_file  # The gguf package is slow to import.

        return gguf_file.index(source.path, architecture)
    tensors = index_files(weight_files(source))
    if source.format == "mistral":
        return [(consolidated.tensor_name(name), stored) for name, stored in tensors]
    return tensors
