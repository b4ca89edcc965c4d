"""Reads certificates and shared secrets. Their contents never appear in a message."""

import ssl
from pathlib import Path

from lorakeet.common.config import TlsFiles
from lorakeet.common.errors import StartupError

MIN_SECRET = 16  # bytes


def read_file(flag: str, path: Path) -> bytes:
    """Reads the file that a flag names. A failure stops start-up with a message that names the flag."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}") from error


def check_tls_files(flag: str, cert: Path | None, key: Path | None, client_ca: Path | None) -> TlsFiles | None:
    """Checks the files of the flags that start with `flag`. Returns None if none of them is given."""
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError(f"TLS needs both {flag}-cert and {flag}-key")
    read_file(f"{flag}-key", key)
    read_file(f"{flag}-cert", cert)
    try:  # gRPC would only say that it cannot listen.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError as error:
        raise StartupError(f"the files of {flag}-* must be PEM, with an unencrypted key that fits: {error}") from error
    return TlsFiles(cert=str(cert), key=str(key), client_ca=str(client_ca) if client_ca else None)


def read_secret(path: Path) -> bytes:
    """Reads the secret that a scheduler and its executors share."""
    secret = read_file("--executor-secret-file", path).strip()
    if len(secret) < MIN_SECRET:
        raise StartupError(f"the secret in {path} needs {MIN_SECRET} bytes or more; try `openssl rand -hex 32`")
    return secret
