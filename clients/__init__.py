"""The Python client, sync and asyncio. It needs only grpcio and protobuf."""

from lorakeet.clients.aio import AsyncClient
from lorakeet.clients.errors import (
    AccessError,
    BadRequestError,
    LimitError,
    NotFoundError,
    ServerError,
    UnavailableError,
)
from lorakeet.clients.local import serve
from lorakeet.clients.messages import GenerateOptions
from lorakeet.clients.prompts import ChatOptions, Prompt
from lorakeet.clients.sync import Client

__all__ = [
    "AccessError",
    "AsyncClient",
    "BadRequestError",
    "ChatOptions",
    "Client",
    "GenerateOptions",
    "LimitError",
    "NotFoundError",
    "Prompt",
    "ServerError",
    "UnavailableError",
    "serve",
]
