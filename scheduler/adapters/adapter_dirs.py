"""The folders that tenants may read adapters from. Nothing outside them is opened, wherever a link points."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lorakeet.common.adapter_files import ALL_FILES
from lorakeet.common.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, StartupError, quoted
from lorakeet.loading import hub
from lorakeet.lora.files import Files, find_files


class AdapterDirs:
    def __init__(self, folders: Sequence[Path], allow_hub: bool) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise StartupError(f"--adapter-dir {folder} is not a folder")
        self._folders = [folder.resolve() for folder in folders]
        self._allow_hub = allow_hub

    def names(self) -> set[str]:
        names = set()
        for root in filter(Path.is_dir, self._folders):
            with os.scandir(root) as entries:
                names |= {entry.name for entry in entries if entry.is_dir() and _is_plain(entry.name)}
        return names

    def subfolder(self, name: str) -> Path | None:
        """In the first root that has one."""
        candidates = (root / name for root in self._folders if _is_plain(name))
        return next(filter(Path.is_dir, candidates), None)

    def files(self, folder: Path) -> Files:
        return {name: self._inside(path) for name, path in find_files(self._inside(folder)).items()}

    def find(self, source: str, may_read: Callable[[str], bool]) -> Files:
        """LoadAdapter's source: a folder that is absolute or relative to a root, or a Hugging Face id.

        `may_read` judges the root's subfolder that it lies in, or the id: a copy would give away another's adapter.
        """
        if not source or "\0" in source or len(source) > 4096:
            raise InvalidArgumentError("source must be a folder under --adapter-dir, or a Hugging Face id")
        candidates = [Path(source)] if source.startswith("/") else [root / source for root in self._folders]
        for candidate in candidates:
            self._check_reader(real := self._inside(candidate), source, may_read)
            if os.path.isdir(real):  # noqa: PTH112  Path.is_dir raises for a name that is too long.
                for path in (files := self.files(candidate)).values():
                    self._check_reader(path, source, may_read)
                return files
        if "/" in source and hub.is_hub_id(source):
            if not may_read(source):
                raise PermissionDeniedError(f"this API key may not read {quoted(source)}")
            if not self._allow_hub:
                raise PermissionDeniedError(
                    f"{quoted(source)} is not a folder under --adapter-dir, and fetching adapters from the "
                    "Hugging Face Hub needs the server's --allow-hub-adapters"
                )
            return find_files(hub.download(source, ALL_FILES))
        if not self._folders:
            raise PermissionDeniedError("the server has no --adapter-dir to read from; upload the adapter instead")
        raise NotFoundError(f"there is no folder {quoted(source)} under --adapter-dir")

    def _check_reader(self, real: Path, source: str, may_read: Callable[[str], bool]) -> None:
        subfolders = (real.relative_to(root).parts[:1] for root in self._folders if real.is_relative_to(root))
        if not any(may_read("".join(subfolder)) for subfolder in subfolders):
            raise PermissionDeniedError(f"this API key may not read {quoted(source)}")

    def _inside(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(root) for root in self._folders):
            raise PermissionDeniedError(
                f"{quoted(str(path))} is outside every --adapter-dir, once links are followed; "
                "move the adapter under one, or upload it"
            )
        return real


def operator_folder(source: str) -> Path:
    """A source from the command line, which may be anywhere."""
    folder = Path(source).expanduser()
    return folder.resolve() if folder.is_dir() else hub.download(source, ALL_FILES)


def _is_plain(name: str) -> bool:
    return name.isprintable() and 0 < len(name.encode()) < 256 and "/" not in name and not name.startswith(".")
