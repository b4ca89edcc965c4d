"""The route /v1/embeddings, and its bodies."""

import base64
from typing import ClassVar, Literal, NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lorakeet.clients.gateway.blends import Addressed
from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.chats import Conversation
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Name, NeutralValues, RequestId, parse_object
from lorakeet.clients.gateway.texts import Texts, as_prompts
from lorakeet.clients.gateway.timing import slowest_timing
from lorakeet.clients.gateway.truncation import Truncated
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.clients.messages import vectors
from lorakeet.protos import inference_pb2 as pb

MAX_INPUTS = 2048
FLOAT32_BYTES = 4


class EmbedCall(NamedTuple):
    """All that is kept of a body while it is answered."""

    model: str
    request: pb.EmbedRequest
    encoding_format: str
    dimensions: int | None


class Embeddings(Addressed, Truncated):
    """The fields that both forms of the body share."""

    neutral_values: ClassVar[NeutralValues] = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "normalize": (True,),
        "padding": ("do_not_pad",),
        "priority": (0,),
        "use_activation": (True,),
    }

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    request_id: RequestId = ""
    cache_salt: Name = ""

    def call_for(self, prompts: list[pb.Prompt], context: int) -> EmbedCall:
        self.truncate(prompts, context, output_tokens=0, default_side="right")
        request = pb.EmbedRequest(
            inputs=prompts,
            blend=self.weighted_adapters(),
            normalize=True,
            request_id=self.request_id,
            user=self.split_user(),
            cache_salt=self.cache_salt,
        )
        return EmbedCall(self.model, request, self.encoding_format, self.dimensions)


class TextEmbeddings(Embeddings):
    input: Texts
    add_special_tokens: bool = True


class ChatEmbeddings(Embeddings, Conversation):
    add_generation_prompt: bool | None = False


def read_embeddings(data: bytes, context: int) -> EmbedCall:
    given = parse_object(data)
    if given.get("messages") is not None:
        chat = ChatEmbeddings.model_validate(given)
        return chat.call_for([chat.as_prompt()], context)
    body = TextEmbeddings.model_validate(given)
    return body.call_for(as_prompts("input", body.input, MAX_INPUTS, body.add_special_tokens), context)


async def embed(request: Request) -> Response:
    visit: Visit = request.state.visit
    call = await visit.parse_body(lambda data: read_embeddings(data, visit.server.max_context_tokens))
    visit.receipt.propose_id(call.request.request_id)
    upstream = Upstream(visit)
    model = await upstream.address(call.request, call.model)
    response = await upstream.embed(call.request)

    width = response.embeddings.shape[1]
    if call.dimensions not in (None, width):
        raise BadRequestError("dimensions", f"this model's embeddings have {width} dimensions, and cannot be shortened")
    encode = _base64_vectors if call.encoding_format == "base64" else vectors
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(encode(response))
    ]
    usage = {"prompt_tokens": response.usage.prompt_tokens, "total_tokens": response.usage.prompt_tokens}
    return JSONResponse(
        {
            "id": f"embd-{visit.receipt.request_id}",
            "object": "list",
            "data": data,
            "model": model,
            "system_fingerprint": visit.receipt.digest,
            "usage": usage,
            "timing": slowest_timing([response.timing]),
        }
    )


def _base64_vectors(response: pb.EmbedResponse) -> list[str]:
    """Encodes each embedding as OpenAI does: its little-endian float32 values, in base64."""
    data = response.embeddings.data
    vector_bytes = FLOAT32_BYTES * response.embeddings.shape[1]
    rows = [data[start : start + vector_bytes] for start in range(0, len(data), vector_bytes)]
    return [base64.b64encode(row).decode() for row in rows]
