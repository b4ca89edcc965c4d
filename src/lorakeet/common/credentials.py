"""Reads certificates and shared secrets. Their contents never appear in a message."""

from pathlib import Path

from lorakeet.common.errors import StartupError

MIN_SECRET = 16  # bytes


def read_file(flag: str, path: Path) -> bytes:
    """Reads the file that a flag names. A failure stops start-up with a message that names the flag."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}") from error


def read_secret(path: Path) -> bytes:
    """Reads the secret that a scheduler and its executors share."""
    secret = read_file("--executor-secret-file", path).strip()
    if len(secret) < MIN_SECRET:
        raise StartupError(f"the secret in {path} needs {MIN_SECRET} bytes or more; try `openssl rand -hex 32`")
    return secret
