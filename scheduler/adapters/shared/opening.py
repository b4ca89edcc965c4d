"""Opens a shared registry, for a server or for a command."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import StartupError
from lorakeet.scheduler.adapters.blobs.local import holds_blobs
from lorakeet.scheduler.adapters.ledger.mirror import Mirror
from lorakeet.scheduler.adapters.shared import schema
from lorakeet.scheduler.adapters.shared.base_model import base_of, claim_base
from lorakeet.scheduler.adapters.shared.cache import Cache
from lorakeet.scheduler.adapters.shared.catalog import PostgresCatalog
from lorakeet.scheduler.adapters.shared.copies import Copies
from lorakeet.scheduler.adapters.shared.database import Database
from lorakeet.scheduler.adapters.shared.ledger import SharedLedger
from lorakeet.scheduler.adapters.shared.stores import open_store
from lorakeet.scheduler.adapters.state_folder import locked

log = logging.getLogger(__name__)

CACHE = "cache"  # in the state folder
CACHE_BUDGET = 16 << 30  # bytes, without --adapter-disk


@dataclass(frozen=True)
class SharedRegistry:
    database: Database
    catalog: PostgresCatalog
    copies: Copies


@dataclass(frozen=True)
class SharedStorage:
    """Implements Storage."""

    registry: SharedRegistry
    cache: Cache
    keep_unused_seconds: float

    def ledger(self, mirror: Mirror, keep_versions: int) -> SharedLedger:
        registry = self.registry
        return SharedLedger(
            registry.catalog, registry.copies, self.cache, mirror, keep_versions, self.keep_unused_seconds
        )


def open_registry(database: Database, store: str) -> SharedRegistry:
    """Sets up a new registry, or checks that this is the store of one that exists."""
    copies = Copies(database, open_store(store))
    schema.set_up(database)
    copies.claim_store()
    return SharedRegistry(database, PostgresCatalog(database), copies)


@contextmanager
def open_shared_storage(config: SchedulerConfig, model: str, identity: Mapping[str, str]) -> Iterator[SharedStorage]:
    assert config.registry
    assert config.adapter_store
    folder = config.state_dir
    with ExitStack() as stack:
        registry = open_registry(stack.enter_context(closing(Database(config.registry))), config.adapter_store)
        mismatch = claim_base(registry.database, base_of(model, identity))
        if mismatch and not config.allow_other_base:
            raise StartupError(f"{mismatch}; use another database, or if it is the same model, --allow-other-base")
        if mismatch:
            log.warning("As --allow-other-base allows, %s.", mismatch)
        try:
            stack.enter_context(locked(folder))
            cache = Cache(folder / CACHE, config.adapter_disk or CACHE_BUDGET, registry.copies)
        except OSError as error:
            raise StartupError(f"cannot use the state folder {folder}: {error}") from error
        if holds_blobs(folder):
            log.warning("The state folder's own adapters are not served. `lorakeet registry import` copies them in.")
        log.info("Adapters are shared through the registry, and the state folder only caches their files.")
        yield SharedStorage(registry, cache, config.keep_unused_files)
