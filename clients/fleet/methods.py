"""How each RPC meets several servers."""

from enum import Enum, auto
from typing import Any

INFERENCE = "/lorakeet.v1.InferenceService/"
ADAPTERS = "/lorakeet.v1.AdapterService/"
SERVER_INFO = f"{INFERENCE}GetServerInfo"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING = 1  # in a health check's reply


class Delivery(Enum):
    ANY = auto()  # Repeating it does no harm, so it goes to one server after another until one answers.
    ONCE = auto()  # It goes to one server that has just answered. If that one fails, the change may have been made.
    ALL = auto()


DELIVERIES = {
    f"{ADAPTERS}LoadAdapter": Delivery.ONCE,
    f"{ADAPTERS}UploadAdapter": Delivery.ONCE,
    f"{ADAPTERS}UnloadAdapter": Delivery.ONCE,
    f"{ADAPTERS}RollBackAdapter": Delivery.ONCE,
    f"{INFERENCE}Pause": Delivery.ALL,
    f"{INFERENCE}Resume": Delivery.ALL,
}


def delivery_of(method: str) -> Delivery:
    return DELIVERIES.get(method, Delivery.ANY)


def is_refusal(method: str, response: Any) -> bool:
    """Tells whether a reply says that its server cannot serve, so that another may have a better one."""
    return method == HEALTH_CHECK and response.status != SERVING


def adapter_of(request: Any) -> str:
    """Returns what a request is routed by. A name's versions go together."""
    names = [part.name for part in getattr(request, "blend", ())] or [getattr(request, "adapter", "")]
    return "+".join(name.partition("@")[0] for name in names)
