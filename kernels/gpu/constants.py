"""The constants that all back ends share, wrapped as constexpr: a Triton kernel can read no other global."""

import triton.language as tl

from lorakeet.kernels import attention_work, interface, pool, step
from lorakeet.kernels.attention_work import Join, WorkItem
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import QueryBlock, RowSpan, TokenTile

LINE = tl.constexpr(pool.LINE)
PAGE_TOKENS = tl.constexpr(step.PAGE_TOKENS)
TILE_TOKENS = tl.constexpr(step.TILE_TOKENS)
MOST_PARTS = tl.constexpr(attention_work.MOST_PARTS)
NO_TOKEN = tl.constexpr(interface.NO_TOKEN)

# The columns of the pool's directory.
ENTRY_FIELDS = tl.constexpr(len(Field))
ENTRY_RANK = tl.constexpr(Field.RANK.value)
ENTRY_SCALE = tl.constexpr(Field.SCALE.value)
ENTRY_A = tl.constexpr(Field.A.value)
ENTRY_B = tl.constexpr(Field.B.value)
ENTRY_DENSE = tl.constexpr(Field.DENSE.value)
ENTRY_GAIN = tl.constexpr(Field.GAIN.value)
ENTRY_SHIFT = tl.constexpr(Field.SHIFT.value)
ENTRY_EXPERTS = tl.constexpr(Field.EXPERTS.value)

# The columns of Segments.tiles.
TILE_FIELDS = tl.constexpr(step.TILE_FIELDS)
TILE_FIRST = tl.constexpr(TokenTile._fields.index("first"))
TILE_COUNT = tl.constexpr(TokenTile._fields.index("tokens"))
TILE_SLOT = tl.constexpr(TokenTile._fields.index("slot"))

# The columns of Step.blocks.
BLOCK_FIELDS = tl.constexpr(step.BLOCK_FIELDS)
BLOCK_FIRST = tl.constexpr(QueryBlock._fields.index("first"))
BLOCK_COUNT = tl.constexpr(QueryBlock._fields.index("tokens"))
BLOCK_ROW = tl.constexpr(QueryBlock._fields.index("row"))
BLOCK_POSITION = tl.constexpr(QueryBlock._fields.index("position"))
BLOCK_LENGTH = tl.constexpr(QueryBlock._fields.index("length"))

# The columns of AttentionWork.items.
ITEM_FIELDS = tl.constexpr(attention_work.ITEM_FIELDS)
ITEM_BLOCK = tl.constexpr(WorkItem._fields.index("block"))
ITEM_PART = tl.constexpr(WorkItem._fields.index("part"))
ITEM_PARTS = tl.constexpr(WorkItem._fields.index("parts"))
ITEM_SCRATCH = tl.constexpr(WorkItem._fields.index("scratch"))

# The columns of AttentionWork.joins.
JOIN_FIELDS = tl.constexpr(attention_work.JOIN_FIELDS)
JOIN_TOKEN = tl.constexpr(Join._fields.index("token"))
JOIN_BLOCK = tl.constexpr(Join._fields.index("block"))
JOIN_PARTS = tl.constexpr(Join._fields.index("parts"))
JOIN_SCRATCH = tl.constexpr(Join._fields.index("scratch"))

# The columns of Step.spans.
SPAN_FIELDS = tl.constexpr(step.SPAN_FIELDS)
SPAN_FIRST = tl.constexpr(RowSpan._fields.index("first"))
SPAN_COUNT = tl.constexpr(RowSpan._fields.index("tokens"))
SPAN_ROW = tl.constexpr(RowSpan._fields.index("row"))
SPAN_POSITION = tl.constexpr(RowSpan._fields.index("position"))
SPAN_ACCEPTED = tl.constexpr(RowSpan._fields.index("accepted"))
SPAN_DRAFTED = tl.constexpr(RowSpan._fields.index("drafted"))
