"""A step's records against plain loops, and the shapes at which a GPU runs steps."""

import random
from collections import Counter

import pytest
import torch

from lorakeet.kernels.attention_work import (
    LEAST_KEYS_FOR_TOKEN,
    LEAST_PART_KEYS,
    MOST_PARTS,
    Join,
    WorkItem,
    scratch_rows,
)
from lorakeet.kernels.gpu import lora, shapes
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import (
    NO_ROW,
    PAGE_TOKENS,
    TILE_TOKENS,
    Guesses,
    QueryBlock,
    StepBuffers,
    StepShape,
    adapter_runs,
    make_segments,
    move_back,
)
from lorakeet.link.chunks import Chunk

ROWS = 70
MAX_TOKENS = 700
CONTEXT = 1 << 17


def make_buffers(rows=ROWS, context=CONTEXT):
    page_table = torch.zeros(1, 1, dtype=torch.int32).expand(rows, ceil_div(context, PAGE_TOKENS))
    return StepBuffers(PagedPool.empty(), page_table, MAX_TOKENS, rope_widths=[6])


def random_chunks(rng):
    longest = rng.choice([1, 1, 4, 18, 300])
    furthest = rng.choice([1, 600, 5000, 130_000])
    chunks = []
    room = MAX_TOKENS
    for row in rng.sample(range(ROWS), rng.choice([1, 2, 9, 33, ROWS])):
        count = min(rng.choice([1, rng.randint(1, longest)]), room)
        start = int(furthest * rng.random() ** rng.choice([1, 8]))
        if count:
            chunks.append(Chunk(rng.choice([0, 1, 1, row + 2]), row, start, count, 0, 0))
        room -= count
    return chunks


def gpu_shape(chunks, group=4):
    tokens = sum(chunk.count for chunk in chunks)
    return shapes.step_shape(tokens, len(chunks), rank=16, dense=False, group=group, max_tokens=MAX_TOKENS)


def without_padding(table):
    records = table.tolist()
    while records and not any(records[-1]):
        records.pop()
    return records


def expected_tiles(slots):
    return [
        [first, min(TILE_TOKENS, run.end - first), run.slot]
        for run in adapter_runs((slot, 1) for slot in slots)
        for first in range(run.first, run.end, TILE_TOKENS)
    ]


def assert_aligned(*holders):
    tensors = [value for holder in holders for value in vars(holder).values() if isinstance(value, torch.Tensor)]
    assert [tensor.data_ptr() % 16 for tensor in tensors] == [0] * len(tensors)


def test_a_step_holds_its_chunks():
    rng = random.Random(0)
    buffers = make_buffers()
    for _ in range(200):
        chunks = random_chunks(rng)
        guesses = [Guesses(rng.randrange(3), rng.randrange(3)) for _ in chunks]
        shape = gpu_shape(chunks, group=rng.choice([1, 3, 4, 71]))
        step = buffers.prepare(chunks, shape, guesses)

        tokens = []
        blocks = []
        spans = []
        for chunk, guessed in zip(chunks, guesses, strict=True):
            end = chunk.start + chunk.count
            spans.append([len(tokens), chunk.count, chunk.row, chunk.start, *guessed])
            for position in range(chunk.start, end):
                if (position - chunk.start) % shape.query_block == 0:
                    blocks.append([len(tokens), min(shape.query_block, end - position), chunk.row, position, end])
                tokens.append([chunk.slot, chunk.row, position])
        padding = [[0, NO_ROW, 0]] * (shape.tokens - len(tokens))
        assert torch.stack([step.segments.slots, step.rows, step.positions], 1).tolist() == tokens + padding
        assert step.segments.token_count.tolist() == [len(tokens)]
        assert without_padding(step.segments.tiles) == expected_tiles(slot for slot, _, _ in tokens)
        assert without_padding(step.blocks) == blocks
        assert without_padding(step.spans) == spans
        assert_aligned(step, step.segments, step.work)


def test_work_items_take_each_part_once_and_are_balanced():
    rng = random.Random(1)
    for _ in range(200):
        chunks = random_chunks(rng)
        shape = gpu_shape(chunks, group=rng.choice([1, 3, 4, 71]))
        # The room depends on the page table, so this one is as small as it can be.
        context = max(chunk.start + chunk.count for chunk in chunks)
        step = make_buffers(len(chunks), context).prepare(chunks, shape)
        blocks = [QueryBlock(*block) for block in without_padding(step.blocks)]
        items = [WorkItem(*item) for item in without_padding(step.work.items)]

        parts = Counter(item.block for item in items)
        wanted = [(block, part, parts[block]) for block in range(len(blocks)) for part in range(max(1, parts[block]))]
        assert sorted(item[:3] for item in items) == wanted

        scratch = {item.block: item.scratch for item in items if item.parts > 1}
        joins = [
            Join(blocks[block].first + index, block, parts[block], first_row + index * parts[block])
            for block, first_row in sorted(scratch.items())
            for index in range(blocks[block].tokens)
        ]
        assert step.work.joins[: step.work.join_count].tolist() == [list(join) for join in joins]
        rows = [join.scratch + part for join in joins for part in range(join.parts)]
        assert len(set(rows)) == len(rows)
        assert set(rows) <= set(range(scratch_rows(shape.tokens, shape.query_block)))

        even_share = ceil_div(sum(block.length for block in blocks), MOST_PARTS)
        for index, block in enumerate(blocks):
            share = max(even_share, LEAST_PART_KEYS, block.tokens * LEAST_KEYS_FOR_TOKEN)
            assert min(share, block.length) <= block.length / parts[index] < 2 * share
        sizes = [ceil_div(blocks[item.block].position + blocks[item.block].tokens, item.parts) for item in items]
        assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize("count", [1, 4])
def test_one_long_row_is_spread_and_its_short_neighbours_are_not_joined(count):
    chunks = [Chunk(0, row, 200, count, 0, 0) for row in range(64)]
    chunks[40] = chunks[40]._replace(start=32768)
    work = make_buffers().prepare(chunks, gpu_shape(chunks)).work
    parts = Counter(block for block, *_ in without_padding(work.items))
    assert parts.pop(40) > 80
    assert list(parts.values()) == [1] * 63
    assert work.join_count == count


@pytest.mark.parametrize("slots", [[], [0], [3], [0, 0, 2], [1] * 33 + [0, 1, 2, 2], [5, 4, 3, 2, 1, 0]])
def test_segments_hold_their_slots(slots):
    segments = make_segments(PagedPool.empty(), slots, rank=8)
    assert segments.token_count.tolist() == [len(slots)]
    assert segments.slots.tolist() == slots
    assert segments.tiles.tolist() == expected_tiles(slots)
    assert segments.rank == (8 if any(slots) else 0)
    assert_aligned(segments)


def test_a_step_moved_back_is_the_earlier_step():
    chunks = [Chunk(0, row, start, 1, 0, 0) for row, start in enumerate([16, 40, 7])]
    earlier = [chunk._replace(start=start) for chunk, start in zip(chunks, [0, 37, 7], strict=True)]
    step = make_buffers().prepare(chunks, gpu_shape(chunks))
    move_back(step, torch.tensor([16, 3], dtype=torch.int32))
    expected = make_buffers().prepare(earlier, gpu_shape(earlier))
    assert step.positions.equal(expected.positions)
    assert step.blocks.equal(expected.blocks)


def test_the_worst_step_fills_the_room_for_records():
    counts = [1, 1, 1, 17, 33]
    chunks = [Chunk(row + 1, row, 0, count, 0, 0) for row, count in enumerate(counts)]
    shape = StepShape(sum(counts), query_block=16, rank=16, dense=False, replayable=True)
    step = make_buffers(rows=len(counts)).prepare(chunks, shape, [Guesses(0, 0)] * len(counts))
    for table in (step.segments.tiles, step.blocks, step.spans):
        assert without_padding(table) == table.tolist()


def test_a_step_that_does_not_fit_is_refused():
    chunks = [Chunk(0, row, 0, 1, 0, 0) for row in range(4)]
    with pytest.raises(ValueError, match="more tokens than its shape"):
        make_buffers().prepare(chunks, gpu_shape(chunks[:2]))
    with pytest.raises(ValueError, match="4 spans has guesses for 1"):
        make_buffers().prepare(chunks, gpu_shape(chunks), [Guesses(0, 0)])


@pytest.mark.parametrize("group", [1, 4, 71])
@pytest.mark.parametrize("adapters", lora.REPLAYED_CLASSES)
def test_short_steps_replay_at_few_shapes(adapters, group):
    def shape_of(tokens, spans, max_tokens=4096):
        return shapes.step_shape(tokens, spans, adapters.rank, adapters.dense, group, max_tokens)

    replayed = set()
    for tokens in range(1, 600):
        for spans in {1, tokens}:
            shape = shape_of(tokens, spans)
            assert shape.replayable == (tokens <= 512)
            assert (shape.query_block == 1) == (spans == tokens)
            assert tokens <= shape.tokens <= (2 * tokens if shape.replayable else tokens)
            assert shape_of(tokens, spans, max_tokens=tokens).tokens == tokens
            if shape.replayable:
                replayed.add(shape)
    assert len(replayed) <= 35
