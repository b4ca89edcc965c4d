"""Which base model a registry's adapters are for, so that no server of another uses them by mistake."""

from collections.abc import Mapping

from psycopg.types.json import Jsonb

from lorakeet.scheduler.adapters.shared.database import Database
from lorakeet.scheduler.adapters.shared.schema import registry_field, writing

# Of a model's identity, these do not depend on its dtype or on how a release describes its layers.
FACTS = ("vocab_size", "hidden_size", "layers", "weights")
NAME = "name"  # It is only for messages.

Base = dict[str, str]


def base_of(name: str, identity: Mapping[str, str]) -> Base:
    return {NAME: name} | {fact: identity[fact] for fact in FACTS}


def read_base(database: Database) -> Base | None:
    with database.reading() as connection:
        base: Base | None = registry_field(connection, "base")
    return base


def claim_base(database: Database, base: Base) -> str | None:
    """Records the first base that comes. For another, returns how the two differ."""
    with writing(database) as connection:
        connection.execute("UPDATE lorakeet_registry SET base = %s WHERE base IS NULL", [Jsonb(base)])
        first = registry_field(connection, "base")
    different = [fact for fact in FACTS if base[fact] != first[fact]]
    if not different:
        return None
    return f"the registry's adapters are for {first[NAME]}, from which {base[NAME]} differs in {', '.join(different)}"
