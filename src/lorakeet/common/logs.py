"""Logging for every process."""

import json
import logging
import os
from datetime import UTC, datetime

LOG_FORMATS = ("text", "json")
FORMAT_VARIABLE = "LORAKEET_LOG_FORMAT"
FIELDS = "fields"  # The key in a log call's `extra` whose values a JSON line gets too.


def set_up_logging(process: str, level: int = logging.INFO, log_format: str | None = None) -> None:
    """Labels each line of the log with `process`, and quiets the libraries. Children inherit `log_format`.

    Call it before grpc and transformers are imported, because they read their variables only once.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its core would repeat our errors, at length.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Children are spawned, never forked.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if log_format:
        os.environ[FORMAT_VARIABLE] = log_format

    handler = logging.StreamHandler()
    if os.environ.get(FORMAT_VARIABLE) == "json":
        handler.setFormatter(JsonFormatter(process))
        logging.captureWarnings(True)
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {process} %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("lorakeet").setLevel(level)


class JsonFormatter(logging.Formatter):
    """Writes each record as one line, with its traceback inside."""

    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": self._process,
            "message": record.getMessage(),
            **getattr(record, FIELDS, {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
