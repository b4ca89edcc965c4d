"""Speeds up Triton's interpreter in the executors that a test starts."""

import os
import runpy
import sys
from pathlib import Path

if "lorakeet.executor" in sys.orig_argv and os.environ.get("TRITON_INTERPRET") == "1":
    runpy.run_path(str(Path(__file__).parents[1] / "interpreter.py"))["speed_up"]()
