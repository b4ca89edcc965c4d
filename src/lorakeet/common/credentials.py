"""Reads certificates and shared secrets. Their contents never appear in a message."""

from pathlib import Path

from lorakeet.common.errors import StartupError

MIN_SECRET = 16


def read_file(flag: str, path: Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}") from error


def read_secret(path: Path) -> bytes:
    if len(secret := read_file("--executor-secret-file", path).strip()) < MIN_SECRET:
        raise StartupError(f"the secret in {path} needs {MIN_SECRET} bytes or more; try `openssl rand -hex 32`")
    return secret
