"""Gives each request its decoding guide: a constraint if it has one, or else a drafter if the server speculates."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import StartupError
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.decoding.drafts import MAX_DRAFT, ModelDrafter, NgramDrafter
from lorakeet.scheduler.engine.streams import DecodingGuide
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary

GRAMMAR_THREADS = 2


class DecodingGuides:
    def __init__(self, config: SchedulerConfig, spec: ModelSpec) -> None:
        if config.speculate and not spec.architecture.generates:
            raise StartupError("--speculate needs a model that generates")
        self.draft_tokens = MAX_DRAFT if config.speculate else 0
        self.draft_model = ""
        if config.speculate and config.speculate != "ngram":
            self.draft_model = str(config.speculate)
            # It is fetched and checked once, here, and not by each executor at the same time.
            read_draft(self.draft_model, spec)
        self._threads = ThreadPoolExecutor(GRAMMAR_THREADS, thread_name_prefix="grammar")

    async def for_request(
        self, message: pb.GenerateRequest, request: Request, tokenizer: Tokenizer, vocab_size: int
    ) -> DecodingGuide | None:
        if message.WhichOneof("constraint"):
            vocabulary = tokenizer.vocabulary
            end_tokens = [token for token in request.sampling.stop_token_ids if token in vocabulary.special_ids]
            compiling = self._threads.submit(_compile_constraint, message, vocabulary, vocab_size, end_tokens)
            return await asyncio.wrap_future(compiling)
        if self.draft_model:
            return ModelDrafter()
        if self.draft_tokens:
            return NgramDrafter()
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _compile_constraint(
    message: pb.GenerateRequest, vocabulary: Vocabulary, vocab_size: int, end_tokens: Sequence[int]
) -> DecodingGuide:
    # Imported here, so that a server loads llguidance only once a request needs it.
    from lorakeet.scheduler.decoding.constraints import Constraint

    return Constraint(message, vocabulary, vocab_size, end_tokens)
