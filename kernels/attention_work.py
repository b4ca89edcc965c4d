"""Shares out a step's attention, so that a long row among short ones is spread over a whole GPU.

All layers share a step, but their windows differ. So an item names a part of a query block's keys, such as the second
of five, and each layer's kernel works out the range. It uses fewer parts where its window holds few keys.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lorakeet.kernels.records import Records, empty_records, spread
from lorakeet.kernels.sizes import ceil_div

MOST_PARTS = 128  # of all of a step's split blocks together. It bounds the scratch space.
LEAST_PART_KEYS = 128
LEAST_KEYS_FOR_TOKEN = 64  # A part leaves a result for each of its block's tokens, which must be worth joining.


class WorkItem(NamedTuple):
    """One part of the keys that a query block sees."""

    block: int  # in Step.blocks
    part: int
    parts: int
    scratch: int  # the block's first row of scratch space. A split block has a row for each part of each token.


class Join(NamedTuple):
    """A token of a split block, whose parts' results are to be joined."""

    token: int  # in the flat batch
    block: int
    parts: int
    scratch: int  # the row of its first part


ITEM_FIELDS = len(WorkItem._fields)
JOIN_FIELDS = len(Join._fields)


@dataclass(frozen=True)
class AttentionWork:
    """The tensors are int32, and the tables are empty for a back end that takes each block whole."""

    items: Tensor  # a WorkItem in each row, the longest first. Padding is all zeros, and comes last.
    joins: Tensor  # a Join in each row
    join_count: Tensor  # [1]


class Room(NamedTuple):
    """How many records there may be."""

    items: int
    joins: int


def room_for(tokens: int, blocks: int, query_block: int, context: int) -> Room:
    """Returns room for any step of up to `tokens` tokens in `blocks` blocks, whose rows have up to `context` keys."""
    further_parts = ceil_div(context, LEAST_PART_KEYS) - 1  # of one block
    return Room(
        items=blocks + min(MOST_PARTS - 1, blocks * further_parts),
        joins=min(tokens, MOST_PARTS // 2 * query_block),
    )


def scratch_rows(tokens: int, query_block: int) -> int:
    return MOST_PARTS * min(tokens, query_block)


def plan(blocks: Records) -> tuple[Records, Records]:
    """Returns the WorkItems and the Joins of some QueryBlocks. A block may see its whole row, so all of that counts."""
    lengths = blocks["length"].astype(np.intp)
    tokens = blocks["tokens"].astype(np.intp)
    even_share = max(LEAST_PART_KEYS, ceil_div(int(lengths.sum()), MOST_PARTS))
    shares = np.maximum(tokens * LEAST_KEYS_FOR_TOKEN, even_share)
    parts = np.maximum(lengths // shares, 1)

    joined_tokens = tokens * (parts > 1)
    scratch_sizes = joined_tokens * parts
    scratch_starts = scratch_sizes.cumsum() - scratch_sizes

    # A GPU starts programs in order, so the short ones fill the gaps at the end.
    longest_first = (-(blocks["position"] + tokens) // parts).argsort()
    places, item_parts = spread(parts[longest_first])
    item_blocks = longest_first[places]
    items = empty_records(len(item_blocks), WorkItem._fields)
    items["block"] = item_blocks
    items["part"] = item_parts
    items["parts"] = parts[item_blocks]
    items["scratch"] = scratch_starts[item_blocks]

    if len(items) == len(blocks):
        return items, empty_records(0, Join._fields)
    join_blocks, in_block = spread(joined_tokens)
    joins = empty_records(len(join_blocks), Join._fields)
    joins["token"] = blocks["first"][join_blocks] + in_block
    joins["block"] = join_blocks
    joins["parts"] = parts[join_blocks]
    joins["scratch"] = scratch_starts[join_blocks] + in_block * joins["parts"]
    return items, joins
