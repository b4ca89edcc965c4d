"""The one place where the bytes of a user's text file become text."""

import json
from pathlib import Path


def decode_text(data: bytes) -> str:
    """Reads UTF-8, -16 or -32, with or without a byte-order mark, by the rule that `json.loads` applies to bytes.

    The rule never guesses, so a file in any other encoding raises UnicodeDecodeError. Line ends become "\\n".
    """
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def read_text_file(path: Path) -> str:
    return decode_text(path.read_bytes())
