"""The Generate calls that one chat or completion asks for."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lorakeet.clients.gateway.display import Display
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.protos import inference_pb2 as pb

MAX_CHOICES = 1024  # prompts times n
MAX_BATCH = 128 << 20  # bytes, in the messages of all the choices


@dataclass
class Batch:
    """All that is kept of a body while it is answered. It holds each prompt once, whatever `n` is."""

    model: str
    prompts: list[pb.Prompt]
    request: pb.GenerateRequest  # the fields that are the same for every choice
    n: int
    seed: int | None
    stream: bool
    include_usage: bool
    display: Display = field(default_factory=Display)

    def __post_init__(self) -> None:
        self.count = len(self.prompts) * self.n
        if self.count > MAX_CHOICES:
            raise BadRequestError("n", f"the prompts times n must be at most {MAX_CHOICES}")

        prompt_bytes = sum(prompt.ByteSize() for prompt in self.prompts)
        self.size = self.n * prompt_bytes + self.count * self.request.ByteSize()
        if self.size > MAX_BATCH:
            raise BadRequestError(
                "n", f"the prompts and their options, times n, come to {self.size} bytes, past the limit of {MAX_BATCH}"
            )

    def messages(self) -> Iterator[bytes]:
        """Yields each choice's GenerateRequest: `n` for the first prompt, then `n` for the second, and so on.

        They are serialized, because a message of many small entries takes many times its size in memory.
        """
        for prompt in self.prompts:
            self.request.prompt.CopyFrom(prompt)
            for choice in range(self.n):
                if self.seed is not None:  # With one seed for all, the choices would be equal.
                    self.request.sampling.seed = (self.seed + choice) % 2**64
                yield self.request.SerializeToString()
