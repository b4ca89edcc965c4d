"""Triton's interpreter, as the tests use it."""

from dataclasses import replace
from pathlib import Path

from triton.runtime import interpreter

# On PYTHONPATH, it makes executors call `speed_up` too.
SITE = Path(__file__).with_name("interpreter_site")


def speed_up():
    _skip_unread_checks()
    _patch_once_a_launch()


def _skip_unread_checks():
    """It repeats each integer operation in 64 bits for an assertion, which it then drops unless it is debugging."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_a_launch():
    """It patches `triton.language` anew for each call of a helper in each program, which takes a third of its time."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
