"""The lines of a batch's two files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lorakeet.common.errors import quoted

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/classify")
FIELDS = {"custom_id", "method", "url", "body"}
RESULT_ID = re.compile(r"batch_req_([0-9]{1,18})")  # It holds the number of the input's line.
UNDECODED = re.compile("[\ud800-\udfff]")


class Job(NamedTuple):
    """One line of the input. One that has a `problem` is answered without the server."""

    line: int
    custom_id: str | None = None
    model: str = ""
    url: str = ""
    body: bytes = b""
    problem: str = ""


def read_jobs(file: Path) -> Iterator[Job]:
    """Yields a job for each line that is not blank. As in `decode_text`, the file is UTF-8, -16 or -32."""
    with file.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with file.open(encoding=encoding, errors="surrogateescape") as lines:
        for number, text in enumerate(lines, start=1):
            if text.strip():
                yield _parse(number, text.removeprefix("\ufeff"))  # Joined files have a mark at each join.


def _parse(number: int, text: str) -> Job:
    if UNDECODED.search(text):
        return Job(number, problem="it is not valid UTF-8")
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Job(number, problem=f"it is not valid JSON: {getattr(error, 'msg', error)}")
    if not isinstance(entry, dict):
        return Job(number, problem="it is not a JSON object")
    custom_id = entry.get("custom_id")
    if not isinstance(custom_id, str) or UNDECODED.search(custom_id):
        return Job(number, problem="its custom_id must be a string")

    problem = _find_problem(entry)
    if problem:
        return Job(number, custom_id, problem=problem)
    body = entry["body"]
    model = json.dumps([body.get("model"), body.get("blend")])
    return Job(number, custom_id, model, entry["url"], json.dumps(body).encode())


def _find_problem(entry: dict[str, Any]) -> str:
    if entry.keys() - FIELDS:
        return f"it has unknown fields: {quoted(sorted(entry.keys() - FIELDS))}"
    if entry.get("method", "POST") != "POST":
        return "its method must be POST"
    if entry.get("url") not in URLS:
        return f"its url must be one of {', '.join(URLS)}"
    if not isinstance(entry.get("body"), dict):
        return "its body must be a JSON object"
    if entry["body"].get("stream"):
        return "a batch's requests cannot be streamed"
    return ""


def answer_line(job: Job, status: int, request_id: str, body: Any) -> bytes:
    """As at OpenAI, a request that the server refused has its error in the response's body."""
    return _result_line(job, {"status_code": status, "request_id": request_id, "body": body}, error=None)


def problem_line(job: Job) -> bytes:
    error = {"code": "invalid_request", "message": f"line {job.line}: {job.problem}", "line": job.line}
    return _result_line(job, None, error)


def _result_line(job: Job, response: Any, error: Any) -> bytes:
    result = {"id": f"batch_req_{job.line}", "custom_id": job.custom_id, "response": response, "error": error}
    return json.dumps(result).encode() + b"\n"


def read_result(text: bytes) -> tuple[int, str | None]:
    """Returns the line of the input that a result answers, and its custom_id. Anything else raises ValueError."""
    match json.loads(text):
        case {"id": str(result_id), "custom_id": str() | None as custom_id} if found := RESULT_ID.fullmatch(result_id):
            return int(found[1]), custom_id
    raise ValueError("it is not the result of a batch")
