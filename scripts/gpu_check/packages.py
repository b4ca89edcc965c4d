"""Finds the packages that this machine lacks or has too old, and supplies them from a folder of wheels.

Nothing is installed: the wheels are unpacked into a temporary folder, which goes first on the stages' PYTHONPATH.
"""

import tomllib
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"


class Wheel(NamedTuple):
    path: Path
    version: str

    def requirements(self) -> list[Requirement]:
        with zipfile.ZipFile(self.path) as archive:
            (info,) = (entry for entry in zipfile.Path(archive).iterdir() if entry.name.endswith(".dist-info"))
            return [Requirement(text) for text in metadata.PathDistribution(info).requires or []]


def project_requirement(name: str) -> Requirement:
    """A package that the server itself does not need, such as the oracle PEFT, may have any version."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = {requirement.name: requirement for requirement in map(Requirement, project["dependencies"])}
    return requirements.get(name, Requirement(name))


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


class Supply:
    """What is installed, and the wheels that make up for the rest."""

    def __init__(self, folder: Path) -> None:
        self.used: dict[str, Wheel] = {}
        self.unsuited: set[str] = set()  # Their versions may work even so, which is worth a try.
        self._offered: dict[str, Wheel] = {}
        supported_tags = set(sys_tags())
        for path in sorted(folder.glob("*.whl")):
            name, version, _, tags = parse_wheel_filename(path.name)
            if tags & supported_tags:
                self._offered[name] = Wheel(path, str(version))

    def provide(self, requirements: Iterable[Requirement]) -> list[str]:
        """Takes the wheels that the requirements call for, and returns the packages that are missing even so."""
        lacking = []
        for requirement in requirements:
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                lacking += self._provide(requirement)
        return list(dict.fromkeys(lacking))

    def unpack(self, folder: Path) -> None:
        for wheel in self.used.values():
            with zipfile.ZipFile(wheel.path) as archive:
                archive.extractall(folder)

    def _provide(self, requirement: Requirement) -> list[str]:
        name = canonicalize_name(requirement.name)
        installed = installed_version(name)
        if installed and requirement.specifier.contains(installed, prereleases=True):
            return []

        wheel = self._offered.get(name)
        if wheel and requirement.specifier.contains(wheel.version, prereleases=True):
            self.used[name] = wheel
            return self.provide(wheel.requirements())
        if installed:
            self.unsuited.add(f"{name} is {installed}, not {requirement.specifier}")
            return []
        return [f"{name}{requirement.specifier}"]
