import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lorakeet.kernels import gpu

SMALLEST_SHARED_MEMORY = 99 << 10  # that a block may have on any GPU from sm_80 on


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), str(architecture)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]

    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"(?<!def )\blaunch\(\s*(?:\w+\.)?(\w+)", sources))
    assert {report["kernel"] for report in reports} == launched
    for report in reports:
        assert report["cubin"] > 0
        assert report["shared"] <= SMALLEST_SHARED_MEMORY, report
        if report["dtype"] == "torch.bfloat16" and report["kernel"] in ("shrink", "expand", "attend"):
            assert report["tensor_cores"], report
            assert report["wide_loads"], report
