import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lorakeet.kernels import gpu

SMALLEST_SHARED_MEMORY = 99 << 10  # that a block may have on any GPU from sm_80 on
PRODUCTS = ("shrink", "expand", "attend", "solve_chunks", "scan_chunks")
MOST_SPILLED_BYTES = 64  # for each thread. It leaves room for the differences between Triton's releases.
RECURRENT = ("convolve_with_ring", "keep_in_ring", "write_records", "solve_chunks", "scan_chunks", "scan_tokens")


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), str(architecture)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]

    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"(?<!def )\blaunch\(\s*(?:\w+\.)?(\w+)", sources))
    assert {report["kernel"] for report in reports} == launched
    for report in reports:
        assert report["cubin"] > 0
        assert report["shared"] <= SMALLEST_SHARED_MEMORY, report
        if report["dtype"] == "torch.bfloat16" and report["kernel"] in PRODUCTS:
            assert report["tensor_cores"], report
            assert report["wide_loads"], report
            assert report["spilled"] <= MOST_SPILLED_BYTES, report

    # A recurrent layer compiles nothing new when a step has another number of tokens.
    for kernel in RECURRENT:
        own = [report for report in reports if report["kernel"] == kernel]
        assert len({report["variant"] for report in own}) == len({report["dtype"] for report in own}), kernel
