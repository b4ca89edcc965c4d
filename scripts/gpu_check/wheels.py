"""Downloads the small packages that a GPU machine without a network may lack, for `make gpu-check` to use there.

Example: make gpu-wheels ARGS='--python-version 3.12'
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from scripts.gpu_check.packages import WHEELS, project_requirement

# The machine must have torch, Triton, transformers, PEFT and pytest, with all that they need.
WITH_DEPENDENCIES = ("cffi", "grpcio", "llguidance", "prometheus-client", "protobuf", "pydantic", "uvloop")
WITH_DEPENDENCIES += ("requests",)  # for gguf, whose other dependencies come with transformers
ALONE = ("gguf", "pytest-timeout")
GLIBC_VERSIONS = range(17, 32)  # pip matches a wheel's exactly, so each is named.


@click.command(help=__doc__)
@click.option("--python-version", default="3.12", show_default=True, help="That of the GPU machine.")
@click.option("--machine", default="x86_64", show_default=True, help="What `uname -m` prints there.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=WHEELS, show_default=True)
def main(python_version: str, machine: str, out: Path) -> None:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += ["--python-version", python_version, "--implementation", "cp"]
    download += [f"--platform=manylinux_2_{version}_{machine}" for version in GLIBC_VERSIONS]
    download += [f"--platform=manylinux2014_{machine}"]

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as fresh:
        for names, flags in ((WITH_DEPENDENCIES, []), (ALONE, ["--no-deps"])):
            requirements = [str(project_requirement(name)) for name in names]
            if subprocess.run([*download, "--dest", fresh, *flags, *requirements]).returncode:
                raise click.ClickException(f"pip could not download {', '.join(names)}, so {out} is as it was")
        for stale in out.glob("*.whl"):  # Only one version of each may be there.
            stale.unlink()
        for wheel in Path(fresh).iterdir():
            wheel.rename(out / wheel.name)

    sizes = [wheel.stat().st_size for wheel in out.glob("*.whl")]
    print(f"{out} has {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB in all. Take it along with the source tree.")


if __name__ == "__main__":
    main()
