"""A prompt that is given as embeddings, in place of tokens."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.protos import inference_pb2 as pb

WIRE_DTYPE = np.dtype("<f4")
MAX_MAGNITUDE = 1e15  # A norm squares the values, and the squares' sum must fit in float32.


class Embeddings(NamedTuple):
    values: torch.Tensor  # [tokens, width] float32
    digest: bytes


def count_embeddings(message: pb.Tensor, width: int) -> int:
    """Checks the tensor's shape and size, and returns how many tokens it stands for."""
    shape = list(message.shape)
    if len(shape) != 2 or shape[0] == 0 or shape[1] != width:
        raise InvalidArgumentError(f"the prompt's embeddings have the shape {quoted(shape)}, not [tokens, {width}]")
    tokens = shape[0]
    size = len(message.data)
    expected_size = tokens * width * WIRE_DTYPE.itemsize
    if size != expected_size:
        raise InvalidArgumentError(
            f"the prompt's embeddings have {size} bytes; in float32 their shape needs {expected_size}"
        )
    return tokens


def read_embeddings(data: bytes, width: int, scale: float) -> Embeddings:
    """Checks the values, hashes them, and multiplies them by `scale`. It blocks."""
    values = np.frombuffer(data, WIRE_DTYPE).astype(np.float32)
    if not (np.abs(values) < MAX_MAGNITUDE).all():
        raise InvalidArgumentError("the prompt's embeddings must be finite and within 1e15: they hold NaN or infinity")
    values *= scale
    return Embeddings(torch.from_numpy(values).view(-1, width), hashlib.sha256(data).digest())
