"""Chunks and sampled tokens come out of the link as they went in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.link import wire
from lorakeet.link.chunks import Chunk, PackedChunks
from lorakeet.link.plan import Plan, Result
from lorakeet.protos import executor_pb2 as pb

NUMBERS = st.integers(0, 2**31 - 1)
CHUNKS = st.lists(st.builds(Chunk, *[NUMBERS] * len(Chunk._fields)), max_size=5)


@given(CHUNKS, CHUNKS)
def test_a_plan_keeps_its_chunks(chunks, late_draws):
    plan = Plan(epoch=1, step=2, chunks=chunks, late_draws=late_draws)
    data = wire.encode_plan(plan, rank=0).SerializeToString()
    assert wire.decode_plan(pb.Plan.FromString(data)) == plan


@given(CHUNKS, CHUNKS)
def test_packed_chunks_read_like_a_list(first, second):
    chunks = first + second
    packed = PackedChunks.of(first).followed_by(second)
    assert [packed[index] for index in range(-len(chunks), len(chunks))] == chunks + chunks
    assert (packed == first) == (not second)
    assert packed[1:-1] == chunks[1:-1]
    assert list(zip(*packed.columns, strict=True)) == chunks
    with pytest.raises(IndexError):
        packed[len(chunks)]


@given(st.lists(st.lists(st.integers(-1, 2**31 - 1), max_size=3), max_size=5))
def test_a_result_keeps_each_token_with_its_chunk(tokens):
    data = wire.encode_result(Result(epoch=1, step=2, tokens=tokens, scores={})).SerializeToString()
    assert wire.decode_result(pb.Result.FromString(data)).tokens == tokens
