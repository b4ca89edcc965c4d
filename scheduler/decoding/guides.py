"""Gives each request its decoding guide: a constraint if it has one, or else a drafter if the server speculates."""

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import StartupError
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.messages import opens_reply
from lorakeet.scheduler.decoding.constraints import Constraints
from lorakeet.scheduler.decoding.drafts import MAX_DRAFT, ModelDrafter, NgramDrafter
from lorakeet.scheduler.decoding.rules import needs_rule, rule_of
from lorakeet.scheduler.engine.streams import DecodingGuide
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.replies.form import ReplyForm
from lorakeet.scheduler.text.tokenizer import Tokenizer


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
        self._constraints = Constraints()

    async def for_request(
        self,
        message: pb.GenerateRequest,
        request: Request,
        reply: ReplyForm | None,
        tokenizer: Tokenizer,
        vocab_size: int,
    ) -> DecodingGuide | None:
        """Returns the request's guide, which lasts until the calling task ends."""
        if needs_rule(message, reply):
            vocabulary = tokenizer.vocabulary
            end_tokens = [token for token in request.sampling.stop_token_ids if token in vocabulary.special_ids]
            starts_text = opens_reply(message.prompt)
            drops_first_space = starts_text and vocabulary.drops_first_space
            rule = rule_of(message, reply, end_tokens, drops_first_space)
            marker_ids = frozenset(reply.marker_ids.values() if reply else ()) - vocabulary.special_ids
            constraint = await self._constraints.open(rule, vocabulary, vocab_size, marker_ids)
            await constraint.catch_up(request.progress.tokens[request.prompt_length :])
            return constraint
        if self.draft_model:
            return ModelDrafter()
        if self.draft_tokens:
            return NgramDrafter()
        return None

    def close(self) -> None:
        self._constraints.close()
