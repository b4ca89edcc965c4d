"""Fetches one GGUF model from a repository that may have many."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lorakeet.common.errors import NotFoundError, quoted
from lorakeet.loading import hub
from lorakeet.loading.gguf_names import Model, choose

log = logging.getLogger(__name__)


class Fetched(NamedTuple):
    first_part: Path
    commit: str


def fetch_gguf(repository: str, tag: str | None, revision: str | None) -> Fetched:
    """It keeps to the cache's commit if it can, so that fetching one model does not put another out of reach."""
    snapshot = hub.cached(repository, revision)
    if snapshot:
        with suppress(NotFoundError):  # The tag may be newer than that commit, or the Hub may have dropped the commit.
            model = _whole_model(snapshot.file_names(), tag)
            snapshot.fetch([part for part in model.parts if not (snapshot.folder / part).exists()])
            return _fetched(snapshot, model)

    try:
        names = hub.file_names(repository, revision)
    except NotFoundError:
        if snapshot and snapshot.is_listed():
            _whole_model(snapshot.file_names(), tag)  # If the tag is wrong, the choices are of more use.
        raise
    model = _whole_model(names, tag)
    return _fetched(hub.download_named(repository, model.parts, revision), model)


def _whole_model(names: list[str], tag: str | None) -> Model:
    model = choose(names, tag)
    missing = set(model.parts).difference(names)
    if missing:
        raise NotFoundError(f"its split GGUF lacks the part {quoted(min(missing))}")
    return model


def _fetched(snapshot: hub.Snapshot, model: Model) -> Fetched:
    log.info("The GGUF model is %s of %s.", quoted(model.parts[0]), snapshot.repository)
    return Fetched(snapshot.folder / model.parts[0], snapshot.commit)
