"""Turns requests' outputs into the responses of Generate and Embed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from lorakeet.common.errors import InvalidArgumentError, NotANumberError
from lorakeet.link.plan import Score
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.messages import opens_reply
from lorakeet.scheduler.policy.request import End, Request, StepOutput
from lorakeet.scheduler.replies.form import ReplyForm
from lorakeet.scheduler.replies.harmony_parser import HarmonyParser
from lorakeet.scheduler.replies.parser import ReplyParser
from lorakeet.scheduler.services.resuming import ALREADY_ENDED
from lorakeet.scheduler.text.lookout import Lookout
from lorakeet.scheduler.text.stream import TextStream
from lorakeet.scheduler.text.vocabulary import Vocabulary

# The most tokens and alternatives in a message. It keeps a message far below a client's usual limit of 4 MB.
MAX_ENTRIES = 8192
FINISH_REASONS = {End.STOP: pb.FINISH_REASON_STOP, End.LENGTH: pb.FINISH_REASON_LENGTH}
MIN_NORM = 1e-12  # keeps a vector of zeros from being divided by zero


class Responder:
    """Writes the messages of one Generate stream. It decodes the text, and so it is what finds stop strings."""

    def __init__(
        self,
        message: pb.GenerateRequest,
        request: Request,
        vocabulary: Vocabulary,
        digests: Sequence[str],
        eos_ids: frozenset[int] = frozenset(),
        reply: ReplyForm | None = None,
    ) -> None:
        self.finished = False
        self._request = request
        self._vocabulary = vocabulary
        self._digests = digests
        stopping = message.stopping
        stops = list(stopping.stop)
        # An end token's spelling would spoil a call that has no closing tag.
        keep_special = stopping.keep_special_tokens and not (reply and reply.calls)
        self._parser: ReplyParser | HarmonyParser | None = None
        if reply:
            hidden_ids = () if keep_special else vocabulary.special_ids
            if reply.is_harmony:
                self._parser = HarmonyParser(reply, hidden_ids)
            else:
                self._parser = ReplyParser(reply, message.HasField("constraint"), hidden_ids)
            if reply.calls and reply.calls.handover:
                stops.append(reply.calls.handover)
        self._text = TextStream(
            vocabulary,
            stops,
            keep_special=keep_special,
            starts_text=opens_reply(message.prompt),
            end_ids=eos_ids & request.sampling.stop_token_ids,
            markers=self._parser.flagged_tokens if self._parser else None,
            kept_stops=set(stopping.stop) if stopping.keep_stop_string else (),
        )
        self.lookout = _lookout_for(vocabulary, stops, reply)
        has_scores = message.HasField("logprobs") or message.prompt_logprobs
        self._is_plain = not (stops or reply or has_scores)  # Nothing has to look at each token.
        self._alternatives = message.logprobs
        self._tokens_per_message = MAX_ENTRIES // (1 + self._alternatives)
        self._generated = 0  # tokens written
        self._unsent_text = ""  # A parser keeps its own.
        self._reasoning_tokens = 0
        self._scored = request.progress.scored  # prompt scores written

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Reads the tokens that another server has sent, and drops all that it has sent with them."""
        for _ in self.messages([StepOutput(self._request, tokens)]):
            if self.finished:
                raise InvalidArgumentError(ALREADY_ENDED)

    def messages(self, outputs: Sequence[StepOutput]) -> Iterator[pb.GenerateResponse]:
        """Yields one message for the outputs, or several if a great deal has piled up."""
        if self._is_plain:
            tokens = [token for output in outputs for token in output.tokens]
            if len(tokens) <= self._tokens_per_message:
                yield self._plain_message(tokens, outputs[-1].end)
                return

        response = pb.GenerateResponse()
        for output in outputs:
            for score in output.prompt_scores:
                if len(response.prompt_logprobs) >= self._tokens_per_message:
                    yield response
                    response = pb.GenerateResponse()
                self._write_prompt_score(response, score)

            if len(response.token_ids) >= self._tokens_per_message:
                yield self._with_text(response)
                response = pb.GenerateResponse()
            self._write_tokens(response, output)

            if self._has_stopped():
                self._finish(response, End.STOP)
                break
            if output.end:
                self._finish(response, output.end)
                break
        yield self._with_text(response)

    def _plain_message(self, tokens: Sequence[int], end: End | None) -> pb.GenerateResponse:
        self._generated += len(tokens)
        response = pb.GenerateResponse(token_ids=tokens)
        self._unsent_text += self._text.push_all(tokens)
        if end:
            self._finish(response, end)
        return self._with_text(response)

    def _write_prompt_score(self, response: pb.GenerateResponse, score: Score) -> None:
        self._scored += 1  # First, since the prompt's first token has no score.
        token = self._request.prompt[self._scored]
        self._write_score(response.prompt_logprobs.add(), token, score)

    def _write_tokens(self, response: pb.GenerateResponse, output: StepOutput) -> None:
        for index, token in enumerate(output.tokens):
            self._generated += 1
            may_stop = self._generated >= self._request.sampling.min_tokens
            response.token_ids.append(token)
            self._add_text(self._text.push(token, may_stop))
            if output.scores:
                span = self._text.span
                entry = response.logprobs.add(text_offset=span.start, text_length=len(span))
                self._write_score(entry, token, output.scores[index])
            if self._has_stopped():
                return

    def _has_stopped(self) -> bool:
        return self._text.stopped or bool(self._parser and self._parser.is_complete)

    def _add_text(self, text: str) -> None:
        parser = self._parser
        if parser is None:
            self._unsent_text += text
            return
        was_thinking = parser.is_thinking
        parser.push(text)
        if was_thinking or parser.is_thinking:
            self._reasoning_tokens = self._generated

    def _with_text(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        """Completes a message with all that has been decoded since the last."""
        if self._parser is None:
            response.text = self._unsent_text
            self._unsent_text = ""
            return response
        parts = self._parser.take_parts()
        response.reasoning = parts.reasoning
        response.text = parts.text
        response.tool_calls.extend(parts.calls)
        return response

    def _write_score(self, entry: pb.TokenLogprob, token: int, score: Score) -> None:
        entry.token_id = token
        entry.logprob = score.logprob
        entry.token = self._vocabulary.token_bytes(token)
        # A step ranks as many alternatives, over as wide a vocabulary, as any of its requests needs.
        top_ids = score.top_ids[: self._alternatives]
        for other, logprob in zip(top_ids, score.top_logprobs, strict=False):
            if logprob > -math.inf:
                entry.top.add(token_id=other, logprob=logprob, token=self._vocabulary.token_bytes(other))

    def _finish(self, response: pb.GenerateResponse, end: End) -> None:
        self.finished = True
        self._add_text(self._text.finish())
        response.finish_reason = FINISH_REASONS[end]
        if self._parser:
            self._parser.finish(is_cut_short=end is End.LENGTH)
            if self._parser.call_count and end is End.STOP:
                response.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        response.usage.prompt_tokens = self._request.prompt_length
        response.usage.cached_prompt_tokens = self._request.progress.cached_tokens or 0
        response.usage.generated_tokens = self._generated
        response.usage.reasoning_tokens = self._reasoning_tokens
        response.adapter_digests.extend(self._digests)


def _lookout_for(vocabulary: Vocabulary, stops: Sequence[str], reply: ReplyForm | None) -> Lookout | None:
    """Watches for the text that can end a reply without the planner's knowing: a stop string, or a call's end."""
    endings = list(stops)
    if reply and reply.calls:
        endings.append(reply.calls.closer or reply.calls.opener)
    if not endings:
        return None
    return Lookout(vocabulary, endings)


def embed_response(outputs: Sequence[StepOutput], normalize: bool) -> pb.EmbedResponse:
    """Builds the response from the last output of each input's request."""
    vectors = pooled_vectors(outputs)
    if normalize:
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors = vectors / norms.clip(min=MIN_NORM)

    embeddings = pb.Tensor(shape=vectors.shape, data=vectors.astype("<f4").tobytes())
    return pb.EmbedResponse(embeddings=embeddings, usage=pooled_usage(outputs))


def pooled_vectors(outputs: Sequence[StepOutput]) -> npt.NDArray[np.float32]:
    data = b"".join(output.vector for output in outputs)
    vectors = np.frombuffer(data, np.float32).reshape(len(outputs), -1)
    if not np.isfinite(vectors).all():
        raise NotANumberError
    return vectors


def pooled_usage(outputs: Sequence[StepOutput]) -> pb.Usage:
    requests = [output.request for output in outputs]
    return pb.Usage(
        prompt_tokens=sum(request.prompt_length for request in requests),
        cached_prompt_tokens=sum(request.progress.cached_tokens or 0 for request in requests),
    )
