"""Python imports this as it starts. It gives executors the pretend GPU, and leaves every other process alone."""

import json
import os
import sys
from pathlib import Path

if {"executor", "lorakeet.executor"} & set(sys.orig_argv):
    sys.path.insert(0, str(Path(__file__).parents[4]))
    import tests.support.pretend_gpu  # noqa: F401

    del sys.path[0]  # The repository's `kernels` folder must not be found under that name.

    from tests.support.interpreter import speed_up
    from tests.support.pretend_gpu.install import install
    from tests.support.pretend_gpu.remote import VARIABLE, ControlledGPU

    speed_up()
    installation = install(ControlledGPU(**json.loads(os.environ[VARIABLE])))
    installation.__enter__()
