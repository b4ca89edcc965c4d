"""The stages that run some of the project's tests on the GPU."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from scripts.gpu_check.bench import Bench
from scripts.gpu_check.packages import ROOT
from scripts.gpu_check.report import Report

KERNEL_TESTS = "tests/kernels"
# These run nothing on a GPU, and import packages that its machine may lack.
CPU_TESTS = ("test_integer_products.py", "test_native*.py", "test_pair_products.py", "test_triton_compiles.py")
SAMPLER_TESTS = "tests/executor/test_sampler.py"
# Some tests have no type in their names, and two files have no back end in theirs.
KERNEL_SELECTION = "(triton or test_lora.py or test_split_attention.py) and (bfloat16 or not float)"
MODEL_TESTS = (
    "tests/executor/test_runner.py::test_replayed_steps_follow_their_buffers[triton]",
    "tests/models/test_families.py::test_triton[qwen3_5_text]",
    "tests/models/test_families.py::test_triton[gemma4_text]",
    "tests/models/test_families.py::test_a_mixture_with_triton",
    "tests/server/test_forms.py::test_triton[untied]",
    "tests/server/test_generate.py::test_a_mixed_batch_matches_peft",
)
# A rehearsal collects all the tests, and runs one of each kind.
REHEARSED_KERNEL_TEST = "test_scale_add_and_join and triton and float32"
REHEARSED_MODEL_TEST = "test_a_mixed_batch_matches_peft"

# The tests run side by side, and by default a server takes most of the card.
SMALL_SERVERS = {"LORAKEET_KV_MEMORY": "256MiB", "LORAKEET_ADAPTER_MEMORY": "256MiB"}
SANITIZER = "compute-sanitizer"
SANITIZER_TOOLS = ("memcheck", "racecheck")
# Within a block that torch's allocator has cached, a stray access would go unseen.
EXACT_ALLOCATIONS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def run_parity(bench: Bench, report: Report) -> None:
    status = _run_pytest(bench, report, kernel_tests(bench.job.rehearsal))
    report.check("kernels match float64", status == 0, f"pytest's status is {status}")


def run_models(bench: Bench, report: Report) -> None:
    selection = ["-k", REHEARSED_MODEL_TEST] if bench.job.rehearsal else []
    status = _run_pytest(bench, report, [*MODEL_TESTS, *selection], SMALL_SERVERS)
    report.check("models match PEFT", status == 0, f"pytest's status is {status}")


def run_sanitizer(bench: Bench, report: Report) -> None:
    program = shutil.which(SANITIZER) or shutil.which(SANITIZER, path="/usr/local/cuda/bin")
    if program is None and bench.job.rehearsal:
        report.fact(SANITIZER, "is not installed, so it was not rehearsed")
        return
    if program is None:
        report.check(f"{SANITIZER} is installed", passed=False, evidence="it comes with CUDA's toolkit")
        return

    for tool in SANITIZER_TOOLS:
        wrapper = [program, "--tool", tool, "--target-processes", "all", "--error-exitcode", "99"]
        wrapper += ["--print-limit", "10"]
        status = _run_pytest(bench, report, kernel_tests(bench.job.rehearsal), EXACT_ALLOCATIONS, wrapper)
        report.check(f"{tool} finds nothing", status == 0, f"its status is {status}, where 99 means a finding")


def kernel_tests(rehearsal: bool) -> list[str]:
    selection = REHEARSED_KERNEL_TEST if rehearsal else KERNEL_SELECTION
    ignored = [f"--ignore-glob={KERNEL_TESTS}/{name}" for name in CPU_TESTS]
    return [KERNEL_TESTS, SAMPLER_TESTS, *ignored, "-k", selection]


def _run_pytest(
    bench: Bench,
    report: Report,
    tests: Sequence[str],
    variables: Mapping[str, str] | None = None,
    wrapper: Sequence[str] = (),
) -> int:
    # The machine's own plugins might be slow, or broken.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **(variables or {})}
    plugins = ["xdist.plugin", "pytest_timeout", "scripts.gpu_check.pytest_plugin", "no:cacheprovider"]
    command = [*wrapper, sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--continue-on-collection-errors"]
    for plugin in plugins:
        command += ["-p", plugin]
    command += [f"--gpu-check-job={bench.job.to_json()}", f"--gpu-check-card={report.card}"]
    if bench.sizes.workers > 1:  # The tests mostly compile, so they gain from more processes than one GPU suggests.
        command.append(f"--numprocesses={bench.sizes.workers}")
    command += tests
    return subprocess.run(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL).returncode
