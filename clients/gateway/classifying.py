"""vLLM's route /classify, and its bodies."""

import time
from typing import ClassVar, NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lorakeet.clients.gateway.blends import Addressed
from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.chats import Conversation
from lorakeet.clients.gateway.embeddings import MAX_INPUTS
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Name, NeutralValues, RequestId, parse_object
from lorakeet.clients.gateway.texts import Texts, as_prompts
from lorakeet.clients.gateway.timing import slowest_timing
from lorakeet.clients.gateway.truncation import Truncated
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.protos import inference_pb2 as pb


class ClassifyCall(NamedTuple):
    """All that is kept of a body while it is answered."""

    request: pb.ClassifyRequest
    use_activation: bool


class Classification(Addressed, Truncated):
    """The fields that both forms of the body share."""

    neutral_values: ClassVar[NeutralValues] = {"padding": ("do_not_pad",), "priority": (0,)}

    use_activation: bool = True  # Without it, `probs` has the logits.
    request_id: RequestId = ""
    cache_salt: Name = ""

    def call_for(self, prompts: list[pb.Prompt], context: int) -> ClassifyCall:
        if self.blend:
            raise BadRequestError("blend", "a blend has no classification head")
        self.truncate(prompts, context, output_tokens=0, default_side="right")
        request = pb.ClassifyRequest(
            inputs=prompts,
            adapter=self.model,
            request_id=self.request_id,
            user=self.split_user(),
            cache_salt=self.cache_salt,
        )
        return ClassifyCall(request, self.use_activation)


class TextClassification(Classification):
    input: Texts
    add_special_tokens: bool = True


class ChatClassification(Classification, Conversation):
    add_generation_prompt: bool | None = False


def read_classification(data: bytes, context: int) -> ClassifyCall:
    given = parse_object(data)
    if given.get("messages") is not None:
        chat = ChatClassification.model_validate(given)
        return chat.call_for([chat.as_prompt()], context)
    body = TextClassification.model_validate(given)
    return body.call_for(as_prompts("input", body.input, MAX_INPUTS, body.add_special_tokens), context)


async def classify(request: Request) -> Response:
    visit: Visit = request.state.visit
    call = await visit.parse_body(lambda data: read_classification(data, visit.server.max_context_tokens))
    visit.receipt.propose_id(call.request.request_id)
    response = await Upstream(visit).classify(call.request)

    data = []
    for index, result in enumerate(response.results):
        probs = list(result.probabilities if call.use_activation else result.logits)
        data.append({"index": index, "label": result.label, "probs": probs, "num_classes": len(probs)})
    tokens = response.usage.prompt_tokens
    return JSONResponse(
        {
            "id": f"classify-{visit.receipt.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": call.request.adapter,
            "system_fingerprint": visit.receipt.digest,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
            "timing": slowest_timing([response.timing]),
        }
    )
