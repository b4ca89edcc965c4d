"""The ids that join a call to its result. Mistral's chat templates take only nine letters and digits."""

import hashlib
import re
import secrets

from lorakeet.scheduler.chat.calls.formats import CALL_FORMATS, CallFormat

SHORT_LENGTH = 9
SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_LENGTH}}}")


def new_call_id(call_format: CallFormat) -> str:
    digits = secrets.token_hex(12)
    if call_format.opener == CALL_FORMATS["mistral"].opener:
        return digits[:SHORT_LENGTH]
    return f"call_{digits}"


def shortened(call_id: str) -> str:
    """Keeps an id's end, as vLLM does, if that will do."""
    end = call_id[-SHORT_LENGTH:]
    if SHORT_ID.fullmatch(end):
        return end
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_LENGTH]
