"""The rules of a name's versions: which one answers, and which may go."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.common.errors import InvalidArgumentError, LorakeetError, NotFoundError
from lorakeet.scheduler.adapters.catalog import documents
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.ledger.reclaiming import choose_old_blobs
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.references import Reference, select, versioned
from tests.support.records import numbers, with_version, with_versions

USERS = [f"user {number}" for number in range(4000)]


def test_each_rollback_goes_to_the_version_that_was_live_before():
    record = with_version(with_versions(3), held=True).promoted(1)
    lives = []
    for _ in range(2):
        record = record.rolled_back()
        lives.append(record.live)
    assert lives == [3, 2]
    with pytest.raises(InvalidArgumentError, match="no version that was live before"):
        record.rolled_back()


@pytest.mark.parametrize("held", [True, False])
def test_a_rollback_ends_a_canary_whether_or_not_it_had_gone_live(held):
    record = with_version(with_versions(2), held=held).with_split({2: 90, 3: 10}).rolled_back()
    assert {record.answering(user) for user in USERS} == {2}


def test_a_pin_follows_a_promotion_and_a_rollback_but_not_a_load():
    def pinned(record):
        return [version.number for version in record.versions if version.pinned]

    record = with_version(with_versions(1).with_pin(1, True), held=True)
    assert pinned(record) == [1]
    assert pinned(record.promoted(2)) == [2]
    assert pinned(record.promoted(2).rolled_back()) == [1]
    assert pinned(with_version(record)) == []


def test_a_split_keeps_its_shares_and_a_growing_canary_keeps_its_users():
    small, large = (with_versions(2).with_split({1: 100 - share, 2: share}) for share in (10, 50))
    assert Counter(map(small.answering, USERS))[2] == pytest.approx(400, abs=60)
    assert Counter(map(large.answering, USERS))[2] == pytest.approx(2000, abs=100)
    assert all(large.answering(user) == 2 for user in USERS if small.answering(user) == 2)


@pytest.mark.parametrize("weights", [{}, {1: 0}, {1: 5, 2: -1}, {1: float("nan")}, {1: 1e308, 2: 1e308}])
def test_a_split_needs_usable_weights(weights):
    with pytest.raises(InvalidArgumentError, match="weights must be finite"):
        with_versions(2).with_split(weights)


def test_trimming_takes_the_oldest_but_spares_what_a_rollback_needs():
    assert numbers(with_versions(7).trimmed(5)) == [3, 4, 5, 6, 7]
    assert numbers(with_version(with_versions(3).promoted(1)).trimmed(2)) == [1, 4]
    assert numbers(with_versions(3).trimmed(1)) == [3]


NUMBER = st.integers(1, 8)
EDITS = st.one_of(
    st.builds(lambda held, pin: lambda r: with_version(r, held=held, pinned=pin), st.booleans(), st.booleans()),
    st.builds(lambda number: lambda r: r.promoted(number), NUMBER),
    st.builds(lambda number, pinned: lambda r: r.with_pin(number, pinned), NUMBER, st.booleans()),
    st.builds(lambda weights: lambda r: r.with_split(weights), st.dictionaries(NUMBER, st.integers(0, 3), max_size=3)),
    st.just(Record.rolled_back),
)


@given(st.lists(EDITS, max_size=30), st.integers(1, 4))
def test_any_edits_give_a_record_that_can_be_stored_and_that_has_lost_only_old_versions(edits, most):
    record = with_versions(1)
    for edit in edits:
        with suppress(LorakeetError):
            record = edit(record)
        wanted = {version.number for version in record.versions if version.held or version.pinned}
        wanted |= {record.live, *(share.number for share in record.split)}
        record = record.trimmed(most)

        assert wanted <= set(numbers(record))
        assert len(record.versions) <= max(most, len(wanted) + (most > 1))
        assert sum(map(record.fraction_of, numbers(record))) == pytest.approx(1)
        assert record.fraction_of(record.answering("someone")) > 0
        documents.check(record)
        assert documents.decode(documents.encode(record)) == record


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a@2", Reference("a", "2")),
        ("me@acme@10", Reference("me@acme", "10")),
        ("a@0123456789AB", Reference("a", "0123456789AB")),
        *((text, None) for text in ("a", "@2", "a@", "a@-1", "a@abc", "a@٣", "a@2\n", f"a@{'1' * 65}")),
    ],
)
def test_reading_a_reference(text, expected):
    assert versioned(text) == expected


def test_a_digest_selects_its_live_version_or_else_its_newest():
    digits = Summary("1" * 64, 8, 4096, ())
    record = with_version(with_version(with_version(Record("sql"), summary=digits), summary=digits))
    assert select(record, "1" * 12) == 2
    assert select(record.promoted(1), "1" * 64) == 1
    with pytest.raises(NotFoundError, match="no version 11111111111;"):
        select(record, "1" * 11)
    with pytest.raises(InvalidArgumentError, match="give more"):
        select(with_version(record, summary=Summary("1" * 63 + "2", 8, 4096, ())), "1" * 12)


def test_the_order_in_which_old_versions_give_way():
    other = with_version(with_versions(4, "other"), key="loading-1", held=True)
    records = [other, with_versions(4, "loading")]
    order = []
    for size in range(1, 10):
        order += choose_old_blobs(records, size, lambda _: 1, loading="loading").keys - set(order)
    assert order == ["loading-2", "other-1", "other-2", "loading-3", "other-3"]
