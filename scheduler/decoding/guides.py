"""Gives each request its advisor: a constraint if it has one, or else a drafter if the server speculates."""

import asyncio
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


class DecodingGuides:
    def __init__(self, config: SchedulerConfig, spec: ModelSpec) -> None:
        if config.speculate and not spec.generates:
            raise StartupError("--speculate needs a model that generates")
        self.draft_tokens = MAX_DRAFT if config.speculate else 0
        self.draft_model = "" if config.speculate in (None, "ngram") else str(config.speculate)
        if self.draft_model:  # Fetched and checked once, here, and not by each executor at the same time.
            read_draft(self.draft_model, spec)
        self._threads = ThreadPoolExecutor(2, "grammar")

    async def for_request(
        self, message: pb.GenerateRequest, request: Request, tokenizer: Tokenizer, vocab_size: int
    ) -> DecodingGuide | None:
        if not message.WhichOneof("constraint"):
            return (ModelDrafter() if self.draft_model else NgramDrafter()) if self.draft_tokens else None
        vocabulary = tokenizer.vocabulary
        ends = [token for token in request.sampling.stop_token_ids if token in vocabulary.special_ids]

        def compile_it() -> DecodingGuide:
            from lorakeet.scheduler.decoding.constraints import Constraint

            return Constraint(message, vocabulary, vocab_size, ends)

        return await asyncio.wrap_future(self._threads.submit(compile_it))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
