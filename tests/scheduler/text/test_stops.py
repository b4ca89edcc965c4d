"""Stop strings that spell hidden tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.scheduler.text.stream import TextStream
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny

ORACLE = tiny.make_tokenizer()
VOCABULARY = Vocabulary(ORACLE.backend_tokenizer)
PIECES = st.sampled_from(["a", "b", "é", "<s>", "<|turn|>"])


def run(reply, stops, keep_special=False, min_tokens=0):
    """Returns the text that is sent, and whether a stop string ended it."""
    stream = TextStream(VOCABULARY, stops, keep_special, starts_text=False)
    sent = ""
    for count, token in enumerate(ORACLE.encode(reply, add_special_tokens=False), start=1):
        sent += stream.push(token, may_stop=count >= min_tokens)
        if stream.stopped:
            break
    return sent + stream.finish(), stream.stopped


@pytest.mark.parametrize(
    ("reply", "stops", "expected"),
    [
        ("a<|turn|>b", ["<|turn|>"], ("a", True)),
        ("a\n<|turn|>user b", ["\n<|turn|>user"], ("a", True)),
        ("a\n<|turn|>used", ["\n<|turn|>user"], ("a\nused", False)),
        ("a<|turn|>b", ["turn", "<", "<|turn"], ("ab", False)),
        ("a<|turn|>bc", ["ab", "<|turn|>x"], ("", True)),
        ("a<s>b", ["<|turn|>"], ("ab", False)),
    ],
)
def test_a_stop_string_matches_a_hidden_token_only_whole(reply, stops, expected):
    assert run(reply, stops) == expected


def test_a_hidden_token_does_not_stop_before_min_tokens():
    assert run("a<s>b<s>c", ["<s>"], min_tokens=3) == ("ab", True)


@given(st.lists(PIECES, max_size=10), st.lists(PIECES, max_size=2), st.lists(PIECES, max_size=1), st.booleans())
def test_hiding_the_tokens_does_not_move_the_stop(reply, before, after, keep_special):
    stop = "".join([*before, "<s>", *after])
    kept, found, _ = "".join(reply).partition(stop)
    expected = ORACLE.decode(ORACLE.encode(kept, add_special_tokens=False), skip_special_tokens=not keep_special)
    assert run("".join(reply), [stop], keep_special) == (expected, bool(found))
