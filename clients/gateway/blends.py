"""The fields that say what answers a request: the base model, an adapter, or a blend of adapters."""

from typing import Annotated

from pydantic import Field, PlainValidator, TypeAdapter

from lorakeet.clients.gateway.fields import Body, Items, Name, validate_entries
from lorakeet.protos import inference_pb2 as pb

Weight = Annotated[float, Field(strict=True)]

BLEND_PAIRS: TypeAdapter[list[tuple[str, float]]] = TypeAdapter(Items[tuple[Name, Weight]])


def _validate_blend(given: object) -> dict[str, float]:
    if not isinstance(given, dict) or not given:
        raise ValueError("it should be an object, from one or more adapters' names to their weights")
    return validate_entries(BLEND_PAIRS, given)


class Addressed(Body):
    """A body that names a model, and may ask for a blend on it."""

    model: Name = ""
    blend: Annotated[dict[str, float], PlainValidator(_validate_blend)] | None = None

    def split_user(self) -> str:
        """Returns who keeps one version of a split adapter. OpenAI has two fields for that, and any value will do."""
        labels = self.model_extra or {}
        return str(labels.get("user") or labels.get("safety_identifier") or "")

    def weighted_adapters(self) -> list[pb.WeightedAdapter]:
        return [pb.WeightedAdapter(name=name, weight=weight) for name, weight in (self.blend or {}).items()]


def spelled_blend(model: str) -> list[pb.WeightedAdapter]:
    """Reads a name such as "pirate=0.7,json=0.3" as a blend. A name of any other form gives an empty list."""
    parts = []
    for term in model.split(","):
        name, _, weight = term.rpartition("=")
        if not name.strip():
            return []
        try:
            parts.append(pb.WeightedAdapter(name=name.strip(), weight=float(weight)))
        except ValueError:
            return []
    return parts
