"""Triton's interpreter, as the tests use it."""

from dataclasses import replace
from pathlib import Path

from triton.runtime.interpreter import interpreter_builder

# On PYTHONPATH, it makes executors call the function below too.
SITE = Path(__file__).with_name("interpreter_site")


def skip_unread_checks():
    """It repeats each integer operation in 64 bits for an assertion, which it then drops unless it is debugging."""
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
