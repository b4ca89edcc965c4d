"""Fetches files from the Hugging Face Hub, into its client's cache."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import get_cached_repo_tree, model_info, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from lorakeet.common.errors import NotFoundError, first_line, quoted

log = logging.getLogger(__name__)

# Seconds to wait for the Hub's first answer: when files are needed, and when the cache will do without them.
LONG_WAIT = 30
SHORT_WAIT = 3
LOG_IN = "set HF_TOKEN or run `hf auth login`"


@dataclass(frozen=True)
class Snapshot:
    """What the cache holds of one commit of a repository."""

    repository: str
    folder: Path

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch(self, names: Sequence[str]) -> None:
        """Adds those of these files that the commit has."""
        patterns = [glob.escape(name) for name in names]
        if not patterns or self.has_all(patterns):
            return
        with _explained(self.repository):
            self._reach_hub(LONG_WAIT)
            snapshot_download(self.repository, revision=self.commit, allow_patterns=patterns)

    def top_up(self, patterns: Sequence[str]) -> None:
        """Adds the files that match, if the Hub will give them, and otherwise only warns."""
        missing = self._missing(patterns)
        if missing == []:
            return
        try:
            self._reach_hub(SHORT_WAIT)
            download(self.repository, patterns, self.commit)
        except Exception as error:  # The Hub's client and its transport share no narrower class.
            lack = f"lacks {', '.join(missing)}" if missing else "may lack some files"
            log.warning("The cached copy of %s %s, and is used as it is: %s", self.repository, lack, _reason(error))

    def has_all(self, patterns: Sequence[str]) -> bool:
        return self._missing(patterns) == []

    def is_listed(self) -> bool:
        return self._listing() is not None

    def file_names(self) -> list[str]:
        """The commit's files, or those in the cache if there is no list of them and the Hub is out of reach."""
        listing = self._listing()
        if listing is not None:
            return listing
        with suppress(NotFoundError):
            return file_names(self.repository, self.commit, SHORT_WAIT)
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def _listing(self) -> list[str] | None:
        """The commit's files. The cache has no list of them if they were only ever fetched one by one."""
        try:
            return [file.path for file in get_cached_repo_tree(self.repository, revision=self.commit)]
        except CachedRepoTreeNotFoundError:
            return None

    def _missing(self, patterns: Sequence[str]) -> list[str] | None:
        """The files that match and are not in the cache, or None if only the Hub can tell."""
        listing = self._listing()
        if listing is None:
            return None
        wanted = [name for name in listing if any(_matches(name, pattern) for pattern in patterns)]
        return [name for name in wanted if not (self.folder / name).exists()]

    def _reach_hub(self, wait: float) -> None:
        """Fails soon if the Hub is out of reach, where a download would wait without end, or try many times."""
        model_info(self.repository, revision=self.commit, timeout=wait)


class Remote:
    """One commit of a repository, whose files are read in part, and never through the cache."""

    def __init__(self, repository: str, revision: str | None) -> None:
        from huggingface_hub import HfFileSystem  # A server has no use for it.

        _check_is_id(repository)
        self.repository = repository
        with _explained(repository):
            info = model_info(repository, revision=revision, timeout=LONG_WAIT)
        listed = [file.rfilename for file in info.siblings or []]
        self.names = [name for name in listed if not name.startswith("/") and ".." not in name.split("/")]
        self._root = f"{repository}@{info.sha}"
        self._files = HfFileSystem()

    def matching(self, patterns: Sequence[str]) -> list[str]:
        return [name for name in self.names if any(_matches(name, pattern) for pattern in patterns)]

    def size(self, name: str) -> int:
        with _explained(self.repository):
            return int(self._files.info(f"{self._root}/{name}")["size"])

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with _explained(self.repository), self._files.open(f"{self._root}/{name}", "rb", cache_type="none") as file:
            yield file


def is_hub_id(source: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) is not None


def cached(model: str, revision: str | None = None) -> Snapshot | None:
    """What has been downloaded of a model, without asking the Hub."""
    try:
        folder = snapshot_download(model, revision=revision, local_files_only=True, ignore_patterns="*")
    except (OSError, ValueError):  # Nothing has been, or it is not an id.
        return None
    return Snapshot(model, Path(folder))


def file_names(source: str, revision: str | None = None, wait: float = LONG_WAIT) -> list[str]:
    """Asks the Hub what a repository has, and changes nothing in the cache."""
    _check_is_id(source)
    with _explained(source):
        files = model_info(source, revision=revision, timeout=wait).siblings or []
    return [file.rfilename for file in files]


def download_named(source: str, names: Sequence[str], revision: str | None = None) -> Snapshot:
    patterns = [glob.escape(name) for name in names]
    with _explained(source):
        return Snapshot(source, Path(snapshot_download(source, revision=revision, allow_patterns=patterns)))


def download(source: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Returns the folder of the files that match. Of subfolders, only files that are named in full are fetched."""
    _check_is_id(source)
    at_top = [pattern for pattern in patterns if "/" not in pattern]
    in_subfolders = [pattern for pattern in patterns if "/" in pattern]
    with _explained(source):
        snapshot = _download_top_level(source, at_top, revision)
    if snapshot.is_listed():  # If not, the Hub is out of reach, and the client has fallen back on its cache.
        snapshot.fetch(in_subfolders)
    return snapshot.folder


def _check_is_id(source: str) -> None:
    if not is_hub_id(source):
        raise NotFoundError(f"there is no folder {quoted(source)}")


def _download_top_level(source: str, patterns: list[str], revision: str | None) -> Snapshot:
    # The client's wildcards match slashes too.
    fetch = partial(snapshot_download, source, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    try:
        return Snapshot(source, Path(fetch()))
    except Exception as error:
        # Before version 2, the client does not fall back on its cache if the Hub drops the connection.
        if _refusal_behind(error) is None:
            with suppress(OSError):
                snapshot = Snapshot(source, Path(fetch(local_files_only=True)))
                if snapshot.has_all(patterns):
                    return snapshot
        raise


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client and its transport share no narrower class.
        message = f"{quoted(source)} is not a folder, and cannot be fetched from Hugging Face: {_reason(error)}"
        raise NotFoundError(message) from error


def _reason(error: BaseException) -> str:
    """The client wraps some of the Hub's refusals in errors of its own, and begins the others with a bare status."""
    refusal = _refusal_behind(error)
    if refusal is None:
        return first_line(error)
    if isinstance(refusal, GatedRepoError):
        return f"the model is gated; accept its terms on its page, then {LOG_IN}"
    if isinstance(refusal, RevisionNotFoundError):
        return "it has no branch, tag or commit by the name that --revision gives"
    if isinstance(refusal, RepositoryNotFoundError):
        return f"there is no such repository, or it is private; for a private one, {LOG_IN}"
    status = refusal.response.status_code
    answer = f"the Hub answered {status}"
    if refusal.server_message:
        answer += f", {quoted(refusal.server_message)}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"with a token that may read it, {LOG_IN}; {answer}"
    return answer


def _refusal_behind(error: BaseException | None) -> HfHubHTTPError | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error
