"""Turns a request's progress into the messages of its stream."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lorakeet.common.errors import NotANumberError
from lorakeet.link.plan import Score
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.policy.request import End, Progress, Request
from lorakeet.scheduler.text.stream import TextStream
from lorakeet.scheduler.text.vocabulary import Vocabulary

# Of tokens and alternatives in a message, which keeps it far below a client's usual limit of 4 MB.
MAX_ENTRIES = 8192
REASONS = {End.STOP: pb.FINISH_REASON_STOP, End.LENGTH: pb.FINISH_REASON_LENGTH}


class Responder:
    def __init__(
        self, message: pb.GenerateRequest, request: Request, vocabulary: Vocabulary, digests: Sequence[str]
    ) -> None:
        self.finished = False
        self._request, self._vocabulary, self._digests = request, vocabulary, digests
        stopping = message.stopping
        self._text = TextStream(
            vocabulary, stopping.stop, stopping.keep_special_tokens, message.prompt.HasField("chat")
        )
        self._alternatives = message.logprobs
        self._generated = self._scored = 0

    def messages(self, updates: Sequence[Progress]) -> Iterator[pb.GenerateResponse]:
        """One message, unless a great deal has piled up."""
        response, most = pb.GenerateResponse(), MAX_ENTRIES // (1 + self._alternatives)
        for progress in updates:
            for score in progress.prompt_scores:
                if len(response.prompt_logprobs) >= most:
                    yield response
                    response = pb.GenerateResponse()
                self._scored += 1
                self._write_score(response.prompt_logprobs.add(), self._request.tokens[self._scored], score)
            if len(response.token_ids) >= most:
                yield response
                response = pb.GenerateResponse()
            self._write_tokens(response, progress)
            if end := End.STOP if self._text.stopped else progress.end:
                self._finish(response, end)
                break
        yield response

    def _write_tokens(self, response: pb.GenerateResponse, progress: Progress) -> None:
        for index, token in enumerate(progress.tokens):
            self._generated += 1
            response.token_ids.append(token)
            response.text += self._text.push(token, may_stop=self._generated >= self._request.sampling.min_tokens)
            if progress.scores:
                self._write_score(response.logprobs.add(), token, progress.scores[index])
            if self._text.stopped:
                return

    def _write_score(self, entry: pb.TokenLogprob, token: int, score: Score) -> None:
        spell = self._vocabulary.token_bytes
        entry.token_id, entry.logprob, entry.token = token, score.logprob, spell(token)
        # A step ranks as many alternatives, over as wide a vocabulary, as any of its requests needs.
        for other, logprob in zip(score.top_ids[: self._alternatives], score.top_logprobs, strict=False):
            if logprob > -math.inf:
                entry.top.add(token_id=other, logprob=logprob, token=spell(other))

    def _finish(self, response: pb.GenerateResponse, end: End) -> None:
        self.finished = True
        response.text += self._text.finish()
        response.finish_reason = REASONS[end]
        response.usage.prompt_tokens = self._request.prompt_length
        response.usage.cached_prompt_tokens = self._request.cached_tokens or 0
        response.usage.generated_tokens = self._generated
        response.adapter_digests.extend(self._digests)


def embed_response(ends: Sequence[Progress], normalize: bool) -> pb.EmbedResponse:
    values = np.frombuffer(b"".join(end.vector for end in ends), np.float32).reshape(len(ends), -1)
    if not np.isfinite(values).all():
        raise NotANumberError
    if normalize:
        values = values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12)
    response = pb.EmbedResponse(embeddings=pb.Tensor(shape=values.shape, data=values.astype("<f4").tobytes()))
    response.usage.prompt_tokens = sum(end.request.prompt_length for end in ends)
    response.usage.cached_prompt_tokens = sum(end.request.cached_tokens or 0 for end in ends)
    return response
