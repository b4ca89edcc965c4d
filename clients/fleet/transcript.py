"""What a Generate stream has delivered, from which another server can go on."""

import grpc

from lorakeet.clients.fleet.methods import adapter_of
from lorakeet.protos import inference_pb2 as pb


class CannotResumeError(grpc.RpcError):
    """A server of an older release has ignored `resume`, and started the reply again."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.UNAVAILABLE

    def details(self) -> str:
        return "the reply's server has gone, and the others are of a release that cannot resume it"


class Transcript:
    """The request is kept serialized, since one of many small entries takes many times its size in memory."""

    def __init__(self, request: pb.GenerateRequest | bytes) -> None:
        if isinstance(request, bytes):
            self._request = request
            request = pb.GenerateRequest.FromString(request)
        else:
            self._request = request.SerializeToString()
        self.adapter = adapter_of(request)
        self.is_complete = False
        self._has_begun = False
        self._point = pb.ResumePoint()
        self._point.CopyFrom(request.resume)  # The caller may be resuming a stream of its own.

    @property
    def can_go_on(self) -> bool:
        """A server of an older release does not tell its seed."""
        return not self._has_begun or self._point.header.HasField("seed")

    def request(self) -> bytes:
        if not self._has_begun:
            return self._request
        request = pb.GenerateRequest.FromString(self._request)
        request.resume.CopyFrom(self._point)
        return request.SerializeToString()

    def note(self, response: pb.GenerateResponse) -> None:
        """Takes in a message, and removes a later server's header, so that the caller sees one stream."""
        point = self._point
        if not self._has_begun:
            self._has_begun = True
            point.header.CopyFrom(response.header)
        elif response.HasField("header"):
            if not response.header.HasField("seed"):
                raise CannotResumeError
            response.ClearField("header")
        point.token_ids.extend(response.token_ids)
        point.prompt_logprobs += len(response.prompt_logprobs)
        self.is_complete = response.finish_reason != pb.FINISH_REASON_UNSPECIFIED
