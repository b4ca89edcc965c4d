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
from tests.kernels.compiled.rules import violations

# With an empty cache, and other tests on the same cores, one architecture can compile for over five minutes.
pytestmark = pytest.mark.timeout(900)

REPOSITORY = Path(__file__).parents[2]
PRODUCTS = (
    "shrink",
    "expand",
    "add_dense",
    "product",
    "attend",
    "solve_chunks",
    "scan_chunks",
    "shrink_experts",
    "multiply_experts",
)


@pytest.fixture(scope="module", params=ARCHITECTURES, ids="sm_{}".format)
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
    assert [(violations(report), report) for report in reports if violations(report)] == []


def test_every_product_in_16_bits_is_on_tensor_cores(reports):
    products = [report for report in reports if report.kernel in PRODUCTS and report.dtype != "float32"]
    assert {report.kernel for report in products} == set(PRODUCTS)
    assert [report for report in products if not report.tensor_cores] == []
