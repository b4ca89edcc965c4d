"""Goes on with a reply that another server began.

A draw depends only on the seed and its position, so the request runs as one that was preempted after those tokens.
"""

from collections.abc import Sequence

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.references import SELECTOR, Reference
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.text.vocabulary import check_ids

DIGEST_LENGTH = 64
ALREADY_ENDED = "resume.token_ids end the reply, so there is nothing to resume"


def check_resume_fields(message: pb.GenerateRequest) -> None:
    if not message.HasField("resume"):
        return
    header = message.resume.header
    if not header.HasField("seed"):
        raise InvalidArgumentError("resume.header must be the header of the reply's first message, which has a seed")
    if message.sampling.HasField("seed") and message.sampling.seed != header.seed:
        raise InvalidArgumentError("resume.header has another seed than the request, so it is of another reply")
    if len(header.adapter_versions) != len(header.adapter_digests):
        raise InvalidArgumentError("resume.header must have one version for each digest")


def as_first_answered(references: Sequence[Reference], header: pb.ReplyHeader) -> list[Reference]:
    """Selects each adapter by its digest, which means the same on every server and after any promotion."""
    digests = header.adapter_digests
    if len(digests) != len(references):
        raise InvalidArgumentError(f"resume.header has {len(digests)} digests, for {len(references)} adapters")
    if not all(len(digest) == DIGEST_LENGTH and SELECTOR.fullmatch(digest) for digest in digests):
        raise InvalidArgumentError(f"a digest in resume.header must have {DIGEST_LENGTH} hexadecimal digits")
    return [Reference(reference.name, digest) for reference, digest in zip(references, digests, strict=True)]


def fast_forward(request: Request, point: pb.ResumePoint, vocab_size: int) -> None:
    """Gives a new request the progress that the client has seen."""
    tokens = list(point.token_ids)
    check_ids("resume.token_ids", tokens, vocab_size)
    has_no_room = bool(tokens) and len(tokens) >= request.max_tokens
    if has_no_room or not request.sampling.stop_token_ids.isdisjoint(tokens):
        raise InvalidArgumentError(ALREADY_ENDED)
    prompt_scores = request.prompt_length - 1 if request.score_prompt else 0
    if point.prompt_logprobs > prompt_scores:
        raise InvalidArgumentError(f"resume.prompt_logprobs is {point.prompt_logprobs}, of only {prompt_scores}")

    progress = request.progress
    progress.tokens += tokens
    progress.inherited = len(tokens)
    progress.scored = prompt_scores if tokens else point.prompt_logprobs  # The scores come before any token.
