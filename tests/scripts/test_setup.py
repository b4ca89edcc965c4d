"""What setup.py does when the compiler fails, is missing or is not wanted. It builds a source of one line here."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(tmp_path):
    shutil.copy(ROOT / "setup.py", tmp_path)
    native = tmp_path / "src/lorakeet/kernels/cpu/native"
    native.mkdir(parents=True)
    (native / "attention.cpp").write_text("#error this source is broken\n")

    def run(**variables):
        environment = os.environ | {"LORAKEET_SKIP_KERNELS": "", "CXX": "c++"} | variables
        command = [sys.executable, "setup.py", "build_ext"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_a_compilers_error_fails_the_build_and_is_shown(build):
    done = build()
    assert done.returncode == 1
    assert "this source is broken" in done.stderr
    assert "LORAKEET_SKIP_KERNELS=1" in done.stderr


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"LORAKEET_SKIP_KERNELS": "1"}, "LORAKEET_SKIP_KERNELS is set"),
        ({"PATH": "/nonexistent"}, "no C++ compiler was found"),
    ],
)
def test_the_kernels_can_be_left_out(build, variables, reason):
    done = build(**variables)
    assert done.returncode == 0, done.stderr
    assert reason in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has this build")
@pytest.mark.parametrize("old_assembler", [False, True])
def test_an_old_assembler_leaves_out_only_the_avx_vnni_build(build, tmp_path, old_assembler):
    (tmp_path / "src/lorakeet/kernels/cpu/native/attention.cpp").write_text("int answer() { return 42; }\n")
    done = build(CXX="c++ -Wa,-march=corei7" if old_assembler else "c++")
    assert done.returncode == 0, done.stderr
    built = {library.name.partition(".")[0] for library in tmp_path.rglob("*.so")}
    assert built - {"_avx_vnni"} == {"_portable", "_avx2", "_avx512", "_avx512_vnni", "_avx512_bf16"}
    assert ("_avx_vnni" not in built) == old_assembler
    assert ("avx_vnni build is left out" in done.stderr) == old_assembler
