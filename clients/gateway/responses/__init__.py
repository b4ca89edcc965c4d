"""OpenAI's Responses API, without stored state. A request becomes the equivalent chat, which is one Generate call."""

from lorakeet.clients.gateway.responses.routes import ROUTES

__all__ = ["ROUTES"]
