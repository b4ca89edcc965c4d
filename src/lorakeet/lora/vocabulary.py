"""An adapter's vocabulary may be smaller than the model's, whose tables are often padded past its last token."""

from collections.abc import Iterator, Sequence

from lorakeet.lora.keys import WHOLE_ROLES, Role
from lorakeet.lora.tensors import Matched
from lorakeet.models.architecture import Architecture

# A table with fewer of the model's rows than this is from another model, and its shape is refused.
LEAST_KEPT_SHARE = 0.5


def kept_base_tokens(matched: Sequence[Matched], architecture: Architecture) -> int:
    """How many of the model's token ids an adapter has. It is fewer than all if its tables were cut for training."""
    base_tokens = architecture.vocab_size
    longest = max(_lengths_over_vocabulary(matched, architecture), default=base_tokens)
    if longest < LEAST_KEPT_SHARE * base_tokens:
        return base_tokens
    return min(longest, base_tokens)


def _lengths_over_vocabulary(matched: Sequence[Matched], architecture: Architecture) -> Iterator[int]:
    for item in matched:
        is_embedding = item.unit in architecture.embeddings
        is_head = item.unit is architecture.head
        if item.tensor.dim() != 2 or not (is_embedding or is_head):
            continue
        rows, columns = item.tensor.shape
        if item.key.role in WHOLE_ROLES:
            yield rows
        if is_embedding and item.key.role is Role.A:
            yield columns
        if is_head and item.key.role is Role.B:
            yield rows
