import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from scripts.gpu_check.catalog import STAGES
from scripts.gpu_check.packages import ROOT, Supply
from scripts.gpu_check.stages.tests import MODEL_TESTS, kernel_tests
from scripts.gpu_check.wheels import ALONE, WITH_DEPENDENCIES

BARRED = "import sys; sys.modules.update(dict.fromkeys(['pydantic', 'cffi', 'gguf', 'llguidance', 'grpc']))"


def write_wheel(folder, name, version, *requirements, tag="py3-none-any"):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {text}" for text in requirements)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}/__init__.py", "")
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))


def test_a_wheel_is_taken_only_for_what_is_missing_or_too_old(tmp_path):
    write_wheel(tmp_path, "first_one", "1.0", "click>=900", "psutil", "absent; extra == 'more'")
    write_wheel(tmp_path, "click", "900.0")
    write_wheel(tmp_path, "psutil", "900.0")
    supply = Supply(tmp_path)
    assert supply.provide([Requirement("First-One")]) == []

    supply.unpack(tmp_path / "site")
    assert {path.parent.name for path in tmp_path.glob("site/*/__init__.py")} == {"first_one", "click"}


def test_all_that_is_lacking_is_named(tmp_path):
    write_wheel(tmp_path, "needy", "1.0", "absent>=2")
    write_wheel(tmp_path, "foreign", "1.0", tag="cp27-cp27m-win32")
    supply = Supply(tmp_path)
    assert supply.provide(map(Requirement, ["needy", "foreign", "pytest>=900", "torch"])) == ["absent>=2", "foreign"]
    assert supply.unsuited == {f"pytest is {pytest.__version__}, not >=900"}


def test_the_stages_that_claim_to_need_no_wheel_import_none():
    """A GPU machine's own packages must do for them."""
    offered = {*WITH_DEPENDENCIES, *ALONE} - {"pytest-timeout"}
    modules = [stage.function.partition(":")[0] for stage in STAGES if offered.isdisjoint(stage.needs)]
    assert len(modules) == 5
    imports = f"import scripts.gpu_check.__main__, {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", f"{BARRED}; {imports}"], cwd=ROOT, check=True)


def collected_without(modules, tests):
    """Returns pytest's list of the tests, from a process that cannot import those modules."""
    barred = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    collect = f"import pytest; sys.exit(pytest.main({['--collect-only', '--quiet', *tests]}))"
    done = subprocess.run([sys.executable, "-c", f"{barred}; {collect}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    return done.stdout


def test_the_parity_stage_finds_its_tests_without_cffi_and_pydantic():
    """Here, other packages need pydantic, so our own module that does stands in for it."""
    listed = collected_without(["cffi", "lorakeet.models.config"], kernel_tests(rehearsal=False))
    for file in ("parity", "recurrent", "lora", "split_attention", "quantized_products", "mixture", "sampler"):
        assert f"test_{file}.py::" in listed


def test_the_models_stage_finds_its_tests_without_the_formats_libraries_and_the_extras():
    libraries = ["compressed_tensors", "mistral_common"]
    extras = ["grpc_health", "grpc_reflection", "openai", "starlette", "psycopg"]
    assert f"{len(MODEL_TESTS)} tests collected" in collected_without(libraries + extras, MODEL_TESTS)
