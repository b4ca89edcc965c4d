"""vLLM's routes that convert between text and token ids."""

from typing import ClassVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lorakeet.clients.gateway.blends import Addressed
from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.chats import Conversation
from lorakeet.clients.gateway.fields import Count, Items, parse_object
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.protos import inference_pb2 as pb


class Tokenize(Addressed):
    """The fields that both forms of /tokenize share."""

    return_token_strs: bool = False


class TokenizeText(Tokenize):
    prompt: str
    add_special_tokens: bool = True

    def as_prompt(self) -> pb.Prompt:
        return pb.Prompt(text=self.prompt, add_special_tokens=self.add_special_tokens)


class TokenizeChat(Tokenize, Conversation):
    # vLLM takes this for the templates that it gives it to. Here it never changes a prompt.
    ignored_fields: ClassVar[tuple[str, ...]] = (*Tokenize.ignored_fields, "response_format")


class Detokenize(Addressed):
    tokens: Items[Count]


def read_tokenize(data: bytes) -> tuple[str, pb.TokenizeRequest]:
    """Returns a body's model and its request."""
    given = parse_object(data)
    form = TokenizeText if given.get("messages") is None else TokenizeChat
    body = form.model_validate(given)
    call = pb.TokenizeRequest(
        prompt=body.as_prompt(), blend=body.weighted_adapters(), return_pieces=body.return_token_strs
    )
    return body.model, call


def read_detokenize(data: bytes) -> tuple[str, pb.DetokenizeRequest]:
    """Returns a body's model and its request."""
    body = Detokenize.parse(data)
    return body.model, pb.DetokenizeRequest(token_ids=body.tokens, blend=body.weighted_adapters())


async def tokenize(request: Request) -> Response:
    visit: Visit = request.state.visit
    model, call = await visit.parse_body(read_tokenize)
    upstream = Upstream(visit)
    await upstream.address(call, model)
    tokenized = await upstream.tokenize(call)
    return JSONResponse(
        {
            "count": len(tokenized.token_ids),
            "max_model_len": upstream.server.max_context_tokens,
            "tokens": list(tokenized.token_ids),
            "token_strs": list(tokenized.pieces) if call.return_pieces else None,
        }
    )


async def detokenize(request: Request) -> Response:
    visit: Visit = request.state.visit
    model, call = await visit.parse_body(read_detokenize)
    upstream = Upstream(visit)
    await upstream.address(call, model)
    decoded = await upstream.detokenize(call)
    return JSONResponse({"prompt": decoded.text})
