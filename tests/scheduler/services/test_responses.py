"""A reply is the same however its tokens are grouped into messages."""

from hypothesis import given
from hypothesis import strategies as st

from lorakeet.link.plan import Sampling, Score
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.policy.request import End, Request, StepOutput
from lorakeet.scheduler.services.responses import MAX_ENTRIES, Responder
from lorakeet.scheduler.text.lookout import Lookout
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny

ORACLE = tiny.make_tokenizer()
VOCABULARY = Vocabulary(ORACLE.backend_tokenizer)
LETTERS = "ab é🦜"
# Whole characters, their bytes out of order, and special tokens.
TOKENS = st.sampled_from([*VOCABULARY.encode(LETTERS, special=False), *VOCABULARY.special_ids])
GROUPS = st.lists(st.lists(TOKENS, min_size=1, max_size=5), min_size=1, max_size=6)
STRINGS = st.text(LETTERS, min_size=1, max_size=3)


def respond(message, groups):
    """Returns the messages of a reply whose tokens are taken in the given groups."""
    request = Request([1], max_tokens=sum(map(len, groups)), sampling=Sampling())
    responder = Responder(message, request, VOCABULARY, digests=())
    scores = [Score(-1.0, [], [])] if message.HasField("logprobs") else []
    taken = [[StepOutput(request, [token], scores=scores) for token in group] for group in groups]
    taken[-1][-1].end = End.LENGTH
    responses = []
    for outputs in taken:
        if not responder.finished:
            responses += responder.messages(outputs)
    return responses


def joined(responses):
    whole = pb.GenerateResponse()
    for response in responses:
        whole.MergeFrom(response)
    whole.text = "".join(response.text for response in responses)
    return whole


@given(GROUPS, st.lists(STRINGS, max_size=2), st.sampled_from([None, 0]), st.booleans())
def test_grouping_changes_nothing(groups, stops, logprobs, keep_special):
    message = pb.GenerateRequest(stopping={"stop": stops, "keep_special_tokens": keep_special}, logprobs=logprobs)
    tokens = [token for group in groups for token in group]
    grouped = joined(respond(message, groups))
    assert grouped == joined(respond(message, [[token] for token in tokens]))
    if not stops:
        assert grouped.token_ids == tokens
        assert grouped.text == ORACLE.decode(tokens, skip_special_tokens=not keep_special)


def test_a_great_backlog_is_cut_into_messages():
    tokens = VOCABULARY.encode("é", special=False) * MAX_ENTRIES
    responses = respond(pb.GenerateRequest(), [tokens])
    assert [len(response.token_ids) for response in responses] == [MAX_ENTRIES, MAX_ENTRIES]
    assert joined(responses).text == "é" * MAX_ENTRIES


@given(GROUPS, st.lists(STRINGS, min_size=1, max_size=3))
def test_a_lookout_sees_a_string_in_the_tokens_that_end_it(groups, strings):
    lookout = Lookout(VOCABULARY, strings)
    endings = tuple(string.encode() for string in strings)
    tokens = []
    written = b""
    for group in groups:
        old_length = len(written)
        tokens += group
        written += b"".join(VOCABULARY.token_bytes(token) for token in group)
        prefixes = [written[: end + 1] for end in range(old_length, len(written))]
        ends_one = any(prefix.endswith(endings) for prefix in prefixes)
        assert lookout.sees_one(tokens, len(group)) == ends_one
        if ends_one:
            assert any(token in lookout for token in group)
