"""What the registry needs of a catalog."""

from typing import Protocol

from lorakeet.scheduler.adapters.catalog.record import Record


class Catalog(Protocol):
    """A durable table with one record for each name.

    Every method blocks. A change is atomic, and survives a crash once its method has returned.
    A change that cannot be stored raises a LorakeetError, and leaves the catalog as it was.
    """

    def get(self, name: str) -> Record | None:
        """Returns the name's record, or None if the name is not registered."""

    def records(self) -> list[Record]:
        """Returns every record, in no particular order."""

    def blob_keys(self) -> set[str]:
        """Returns every key that some version refers to."""

    def replace(self, record: Record, *, expected: Record | None) -> bool:
        """Stores `record`, unless its name has changed since the caller read `expected`. Returns whether it did.

        An `expected` of None means that the name was not registered.
        """

    def delete(self, name: str) -> None:
        """Removes the name's record, if it has one."""
