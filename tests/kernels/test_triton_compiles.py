import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lorakeet.kernels import gpu
from tests.kernels.compiled.models import ARCHITECTURES
from tests.kernels.compiled.reports import Report
from tests.kernels.compiled.rules import SHARED_MEMORY

REPOSITORY = Path(__file__).parents[2]
PRODUCTS = ("shrink", "expand", "attend", "solve_chunks", "scan_chunks")
MOST_SPILLED_BYTES = 64  # for each thread. It leaves room for the differences between Triton's releases.


@pytest.fixture(scope="module", params=ARCHITECTURES[:2], ids="sm_{}".format)
def reports(request):
    """They come from another process, since this one's kernels may have been made for the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_triton", "--json", "--architecture", str(request.param)]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [Report(**json.loads(line)) for line in done.stdout.splitlines()]


def test_every_kernel_is_compiled(reports):
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"(?<!def )\blaunch\(\s*(?:\w+\.)?(\w+)", sources))
    assert {report.kernel for report in reports} == launched


def test_every_variant_keeps_the_rules(reports):
    for report in reports:
        assert report.shared <= SHARED_MEMORY, report
        if report.dtype == "bfloat16" and report.kernel in PRODUCTS:
            assert report.tensor_cores, report
            assert report.vector_share > 0, report
            assert report.spilled <= MOST_SPILLED_BYTES, report
