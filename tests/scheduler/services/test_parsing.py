"""Entries are counted in a message's bytes. protobuf's own parser is the oracle."""

import asyncio

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.common.config import Limits
from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.services.parsing import Parser
from lorakeet.scheduler.services.validation import EntryLimit, entry_limits

CHAT = {"messages": [{"role": "user", "parts": [{"text": "é"}, {"image": b"\xff\0"}]}] * 3}
GENERATE = pb.GenerateRequest(
    prompt={"chat": CHAT, "images": [b"", b"a"]},
    blend=[{"name": "a", "weight": -1}] * 4,
    sampling={"seed": 2**64 - 1, "temperature": 0.5, "logit_bias": dict.fromkeys([0, 1, 200, 70_000, 2**32 - 1], 1)},
    stopping={"stop": ["a"] * 7, "stop_token_ids": [0, 127, 128, 2**32 - 1] * 2},
    choices={"options": [""] * 9},
)
EMBED = pb.EmbedRequest(inputs=[{"chat": CHAT}, {"chat": CHAT}, {"tokens": {"ids": [300]}}, {"tokens": {"ids": [1]}}])


def parse(message_class, data, limits=None):
    parser = Parser(message_class.DESCRIPTOR, limits or entry_limits(Limits()))
    return asyncio.run(parser.parse(data))


@pytest.mark.parametrize(
    ("message", "path", "count"),
    [
        (GENERATE, "prompt.chat.messages", 3),
        (GENERATE, "prompt.chat.messages.parts", 6),
        (GENERATE, "prompt.images", 2),
        (GENERATE, "blend", 4),
        (GENERATE, "sampling.logit_bias", 5),
        (GENERATE, "stopping.stop", 7),
        (GENERATE, "stopping.stop_token_ids", 8),
        (GENERATE, "choices.options", 9),
        (EMBED, "inputs", 4),
        (EMBED, "inputs.chat.messages.parts", 12),
        (EMBED, "inputs.tokens.ids", 2),
        (pb.TokenizeRequest(prompt={"embeddings": {"shape": [1, 2, 3]}}), "prompt.embeddings.shape", 3),
        (pb.DetokenizeRequest(token_ids=range(1000)), "token_ids", 1000),
        (pb.UploadAdapterRequest(file_sizes={"a": 1, "b" * 100: 2}), "file_sizes", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_holds_exactly_for_the_sum_over_the_call(message, path, count):
    name = path.rpartition(".")[2]
    data = message.SerializeToString()
    assert parse(type(message), data, {name: EntryLimit(count)}) == message
    with pytest.raises(InvalidArgumentError, match=f"^{path} has too many entries: the limit is {count - 1} "):
        parse(type(message), data, {name: EntryLimit(count - 1)})


def test_every_limit_is_for_a_field_that_exists():
    names = {field.name for message in pb.DESCRIPTOR.message_types_by_name.values() for field in message.fields}
    assert set(entry_limits(Limits())) <= names


@pytest.mark.parametrize(
    ("entry", "cause"),
    [(b"\x0a\x00", "prompt has too many"), (b"\x38\x01", "prompt_logprobs has"), (b"\xf8\x7f\x01", "does not know")],
)
def test_single_and_unknown_fields_cannot_be_repeated_without_end(entry, cause):
    assert parse(pb.GenerateRequest, entry * 2) == pb.GenerateRequest.FromString(entry * 2)
    with pytest.raises(InvalidArgumentError, match=cause):
        parse(pb.GenerateRequest, entry * 1_000_000)


def test_numbers_that_are_not_packed_count_too():
    data = b"\x08\x05" * 3 + b"\x0a\x02\x06\x07"
    assert parse(pb.DetokenizeRequest, data, {"token_ids": EntryLimit(5)}).token_ids == [5, 5, 5, 6, 7]
    with pytest.raises(InvalidArgumentError, match="too many"):
        parse(pb.DetokenizeRequest, data, {"token_ids": EntryLimit(4)})


def test_the_event_loop_turns_while_entries_are_counted():
    data = pb.TokenizeRequest(prompt={"chat": {"messages": [{}] * 10_000}}).SerializeToString()

    async def count_turns():
        parsing = asyncio.create_task(Parser(pb.TokenizeRequest.DESCRIPTOR, {}).parse(data))
        turns = 0
        while not parsing.done():
            turns += 1
            await asyncio.sleep(0)
        return turns

    assert asyncio.run(count_turns()) > 20


@settings(max_examples=200)
@given(st.data())
def test_damaged_bytes_give_protobufs_message_or_a_refusal(data):
    damaged = bytearray(GENERATE.SerializeToString(deterministic=True))
    start = data.draw(st.integers(0, len(damaged)))
    removed = data.draw(st.integers(0, 3) | st.just(len(damaged)))
    damaged[start : start + removed] = data.draw(st.binary(max_size=4))
    try:
        expected = pb.GenerateRequest.FromString(bytes(damaged)).SerializeToString(deterministic=True)
    except DecodeError:
        expected = None
    try:
        outcome = parse(pb.GenerateRequest, bytes(damaged)).SerializeToString(deterministic=True)
    except InvalidArgumentError as error:
        outcome = expected if "wire type 3" in str(error) else None  # protobuf skips the groups of proto2.
    assert outcome == expected
