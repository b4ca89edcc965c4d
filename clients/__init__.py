"""The Python client, sync and asyncio. It needs only grpcio and protobuf."""

from lorakeet.clients.aio import AsyncClient
from lorakeet.clients.messages import GenerateOptions, Prompt, ServerError
from lorakeet.clients.sync import Client

__all__ = ["AsyncClient", "Client", "GenerateOptions", "Prompt", "ServerError"]
