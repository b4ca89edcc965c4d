"""Logging for both processes."""

import logging
import os


def set_up_logging(process: str, level: int = logging.INFO) -> None:
    """Labels each line of the log with `process`, and quiets the libraries.

    Call it before grpc and transformers are imported, because they read their variables only once.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its core would repeat our errors, at length.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Children are spawned, never forked.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lorakeet").setLevel(level)
