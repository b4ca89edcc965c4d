"""Catalog records for tests that need no real adapter."""

from lorakeet.scheduler.adapters.catalog.record import Record, StoredVersion
from lorakeet.scheduler.adapters.reader import Summary


def with_version(record, key=None, summary=None, **fields):
    """Adds the next version. Unless they are given, its key and its digest follow from its number."""
    number = record.last_number + 1
    summary = summary or Summary(f"{number:x}".ljust(64, "0"), 8, 4096, ())
    fields = {"created": number} | fields
    return record.with_new(
        StoredVersion(number=number, key=key or f"{record.name}-{number}", summary=summary, **fields)
    )


def with_versions(count, name="sql"):
    record = Record(name)
    for _ in range(count):
        record = with_version(record)
    return record


def numbers(record):
    return [version.number for version in record.versions]
