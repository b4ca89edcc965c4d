"""Triton's interpreter, as the tests use it."""

from dataclasses import replace

from triton.runtime.interpreter import interpreter_builder


def skip_unread_checks():
    """It repeats each integer operation in 64 bits for an assertion, which it then drops unless it is debugging."""
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
