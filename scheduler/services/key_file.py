"""Reads and checks the file of `--api-keys`.

No message quotes anything from the file, because a slip can put a key in any field, or make it a field's name.
The errors of tomllib and pydantic do quote their input, so they are never shown or chained.
"""

import difflib
import hashlib
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from lorakeet.common.credentials import read_file
from lorakeet.common.errors import StartupError
from lorakeet.common.text_files import decode_text

MIN_KEY = 16  # characters
DIGEST_BYTES = 32
MIN_WEIGHT = 1e-3
MAX_WEIGHT = 1e6


class KeyFileError(ValueError):
    """A fault in the key file, described without any of the file's text."""


class KeyEntry(BaseModel):
    """One [[keys]] table."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, hide_input_in_errors=True)

    key: str | None = Field(default=None, repr=False)
    sha256: str | None = Field(default=None, repr=False)
    tenant: str = ""
    weight: float = 1
    adapters: list[str] = ["*"]
    manage: bool = False

    @property
    def digest(self) -> bytes:
        """The SHA-256 of the key, whichever way the entry gives it."""
        if self.key is not None:
            return key_digest(self.key)
        assert self.sha256 is not None
        return bytes.fromhex(self.sha256)

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str) -> str:
        if len(key) < MIN_KEY or not key.isascii() or not key.isprintable() or " " in key:
            raise KeyFileError(f"its key needs {MIN_KEY} or more ASCII characters, without spaces")
        return key

    @field_validator("sha256")
    @classmethod
    def _check_sha256(cls, sha256: str) -> str:
        if not _is_hex_digest(sha256):
            raise KeyFileError(f"its sha256 needs {2 * DIGEST_BYTES} hex digits")
        return sha256

    @field_validator("weight")
    @classmethod
    def _check_weight(cls, weight: float) -> float:
        if not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            raise KeyFileError("its weight must be from 0.001 to 1e6")
        return weight

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        has_one_key = (self.key is None) != (self.sha256 is None)
        if not self.tenant or not has_one_key:
            raise KeyFileError("it needs a tenant, and either key or sha256")
        return self


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def read_key_file(file: Path) -> list[KeyEntry]:
    data = read_file("--api-keys", file)
    try:
        return _parse_entries(_parse_toml(data))
    except KeyFileError as error:
        raise StartupError(f"--api-keys {file}: {error}") from None


def _parse_toml(data: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(data))
    except ValueError as error:
        # tomllib ends its messages with the position, as in "(at line 3, column 7)".
        _, marker, position = str(error).rpartition(" (at ")
        if not marker:
            raise KeyFileError("it is not TOML") from None
        raise KeyFileError(f"it is not TOML (at {position}") from None


def _parse_entries(document: dict[str, Any]) -> list[KeyEntry]:
    if set(document) != {"keys"} or not isinstance(document["keys"], list):
        raise KeyFileError("it needs a [[keys]] table for each key, and nothing else")

    entries: dict[bytes, KeyEntry] = {}  # by digest
    tenant_weights: dict[str, float] = {}
    for number, table in enumerate(document["keys"], start=1):
        try:
            entry = KeyEntry.model_validate(table)
        except ValidationError as error:
            raise KeyFileError(f"entry {number}: {_describe(error)}") from None
        if entry.digest in entries:
            raise KeyFileError(f"entry {number}: it repeats an earlier key")
        if tenant_weights.get(entry.tenant, entry.weight) != entry.weight:
            raise KeyFileError(f"entry {number}: its weight differs from that of its tenant's other keys")
        entries[entry.digest] = entry
        tenant_weights[entry.tenant] = entry.weight
    return list(entries.values())


def _describe(error: ValidationError) -> str:
    """Describes an entry's first fault in our own words. The only names that it shows are KeyEntry's."""
    fault = error.errors(include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, KeyFileError):
        return str(cause)
    if not fault["loc"]:
        return "it is not a table"

    field = str(fault["loc"][0])
    if field not in KeyEntry.model_fields:
        return f"it has an unknown field; {_suggest_field(field)}"
    if field == "adapters":
        return 'its adapters has the wrong type; list names in quotes, such as ["acme-*"]'
    return f"its {field} has the wrong type"


def _suggest_field(unknown: str) -> str:
    fields = list(KeyEntry.model_fields)
    close_matches = difflib.get_close_matches(unknown, fields, n=1)
    if close_matches:
        return f"did you mean {close_matches[0]}?"
    return f"use {fields}"


def _is_hex_digest(text: str) -> bool:
    try:
        return len(bytes.fromhex(text)) == DIGEST_BYTES
    except ValueError:
        return False
