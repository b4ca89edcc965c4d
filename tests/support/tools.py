"""Programs that only some tests need. Without one those tests skip, but in CI they fail."""

import os
import shutil

import pytest


def need(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        report_missing(missing)


def report_missing(tools):
    if os.environ.get("LORAKEET_TEST_ALL_TOOLS"):
        pytest.fail(f"not installed: {tools}")
    pytest.skip(f"not installed: {tools}")
