"""A record as JSON. State folders hold these documents, so renaming or adding a field makes a new format."""

import json

from pydantic import TypeAdapter

from lorakeet.scheduler.adapters.catalog.record import Record

DOCUMENT = TypeAdapter(Record)
LARGEST_NUMBER = 2**32 - 1  # that the API can show
LARGEST_SIZE = 2**63 - 1
LATEST_TIME = 2**37  # seconds. Dates end a little later.


def encode(record: Record) -> str:
    return DOCUMENT.dump_json(record).decode()


def decode(document: str) -> Record:
    return DOCUMENT.validate_json(document, strict=True)


def is_complete(document: str, record: Record) -> bool:
    """Tells whether a document has exactly the fields of the record that it gave."""
    return bool(json.loads(document) == DOCUMENT.dump_python(record, mode="json"))


def check(record: Record) -> None:
    """Raises ValueError for a record that no series of edits gives. A database checks only its own structure."""
    numbers = [version.number for version in record.versions]
    if not numbers or numbers != sorted(set(numbers)):
        raise ValueError("a name's versions are missing or out of order")
    if not 1 <= numbers[0] <= numbers[-1] <= record.last_number <= LARGEST_NUMBER:
        raise ValueError("a version's number is out of range")
    if not {*record.lineage, *(share.number for share in record.split)} <= set(numbers):
        raise ValueError("a live or split version is missing")
    if not all(0 < share.fraction <= 1 for share in record.split):
        raise ValueError("a split has a fraction out of range")
    for version in record.versions:
        summary = version.summary
        if not (0 <= summary.rank <= LARGEST_NUMBER and 0 <= summary.size <= LARGEST_SIZE):
            raise ValueError("a version's rank or size is out of range")
        if not 0 <= version.created <= LATEST_TIME:
            raise ValueError("a version's time is out of range")
