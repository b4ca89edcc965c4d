"""Stages that go wrong."""

import os
import signal
import subprocess
import sys
import time

SLEEPER = [sys.executable, "-c", "import time; time.sleep(120)"]


def hang(bench, report):
    """An executor has a session of its own, as the second child has."""
    children = [subprocess.Popen(SLEEPER), subprocess.Popen(SLEEPER, start_new_session=True)]
    report.fact("children", [child.pid for child in children])
    time.sleep(120)


def hang_alone(bench, report):
    report.fact("processes", [os.getpid(), subprocess.Popen(SLEEPER).pid])
    time.sleep(120)


def crash(bench, report):
    report.figure("before the crash", 1.5, "ms")
    os.kill(os.getpid(), signal.SIGKILL)
