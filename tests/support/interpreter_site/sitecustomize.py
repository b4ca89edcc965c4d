"""Speeds up Triton's interpreter in the executors that a test starts."""

import os
import sys

if "lorakeet.executor" in sys.orig_argv and os.environ.get("TRITON_INTERPRET") == "1":
    from tests.support import interpreter

    interpreter.skip_unread_checks()
