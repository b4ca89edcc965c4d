"""Turns a Prompt message of any kind into what the planner runs."""

import asyncio
import hashlib
import math
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.link.plan import Handle
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.tiling import PLACEHOLDER, Tiling
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.inputs.attachments import PREPARERS, Attachment, Attachments
from lorakeet.scheduler.inputs.images.decode import check_header, decode
from lorakeet.scheduler.inputs.images.tiles import Piece, cut
from lorakeet.scheduler.policy.request import ImageTile
from lorakeet.scheduler.text.prompts import Prompts, check_ids
from lorakeet.scheduler.text.tokenizer import Tokenizer


@dataclass
class Input:
    tokens: list[int]
    tiles: list[ImageTile] = field(default_factory=list)
    embeddings: Handle | None = None
    salt: bytes = b""  # what the prompt's keys depend on, besides its tokens and tiles
    attachment: Attachment | None = None


class Inputs:
    def __init__(self, spec: ModelSpec, prompts: Prompts, attachments: Attachments, max_images: int) -> None:
        self._max_images = max_images
        self._spec, self.prompts, self._attachments = spec, prompts, attachments
        self._threads = ThreadPoolExecutor(PREPARERS, "image")

    async def token_ids(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
        if prompt.HasField("embeddings"):
            raise InvalidArgumentError("a prompt given as embeddings has no token ids")
        if not (files := self._image_files(prompt)):
            return await self._without_images(prompt, tokenizer, vocab_size)
        text = await self._text_for(files, prompt, tokenizer)
        async with self._attachments.turn():
            return (await self._with_images(text, files, tokenizer, vocab_size, math.inf))[0]

    @asynccontextmanager
    async def open(
        self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int, context: int
    ) -> AsyncIterator[Input]:
        if files := self._image_files(prompt):
            text = await self._text_for(files, prompt, tokenizer)
            async with self._attachments.turn():
                opened = await self._attach_tiles(*await self._with_images(text, files, tokenizer, vocab_size, context))
        elif prompt.HasField("embeddings"):
            opened = await self._attach_embeddings(prompt.embeddings, context)
        else:
            opened = Input(await self._without_images(prompt, tokenizer, vocab_size))
        if prompt_class := self._spec.rope.prompt_class(len(opened.tokens)):
            opened.salt += f"RoPE {prompt_class}".encode()
        try:
            yield opened
        finally:
            if opened.attachment:
                opened.attachment.release()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _image_files(self, prompt: pb.Prompt) -> list[bytes]:
        parts = (part for message in prompt.chat.messages for part in message.parts)
        files = [*prompt.images, *(part.image for part in parts if part.HasField("image"))]
        if files and not self._spec.vision:
            raise InvalidArgumentError("the prompt has an image, but this model reads only text")
        if prompt.images and not prompt.HasField("text"):
            raise InvalidArgumentError(
                f"prompt.images goes with text that has a {PLACEHOLDER} for each; a chat has parts"
            )
        if len(files) > self._max_images:
            raise InvalidArgumentError(f"the prompt has {len(files)} images, past the limit of {self._max_images}")
        return files

    async def _text(self, prompt: pb.Prompt, tokenizer: Tokenizer) -> str:
        if prompt.HasField("text"):
            return prompt.text
        return await self.prompts.render(prompt.chat, tokenizer, in_parts=self._spec.vision is not None)

    async def _text_for(self, files: Sequence[bytes], prompt: pb.Prompt, tokenizer: Tokenizer) -> str:
        _check_placeholders((text := await self._text(prompt, tokenizer)).count(PLACEHOLDER), len(files))
        return text

    async def _without_images(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
        if (kind := prompt.WhichOneof("input")) is None:
            raise InvalidArgumentError("the prompt is empty: give it text, tokens or a chat")
        if kind == "tokens":
            self.prompts.check_size(len(prompt.tokens.ids))
            ids = list(prompt.tokens.ids)
        else:  # A template writes the special tokens itself.
            ids = await self.prompts.encode(await self._text(prompt, tokenizer), tokenizer, special=kind == "text")
        check_ids("the prompt", ids, vocab_size)
        if self._spec.vision:
            _check_placeholders(ids.count(tokenizer.vocabulary.token_id(PLACEHOLDER) or -1), 0)
        return ids

    async def _with_images(
        self, text: str, files: Sequence[bytes], tokenizer: Tokenizer, vocab_size: int, context: float
    ) -> tuple[list[int], list[tuple[int, Piece]]]:
        """The token ids, and each tile with its first position."""
        assert self._spec.vision
        work = self._threads.submit(_cut_all, files, self._spec.vision.tiling, context)
        replacements, pieces = await asyncio.wrap_future(work)
        expanded = "".join(map("".join, zip(text.split(PLACEHOLDER), [*replacements, ""], strict=True)))
        ids = await self.prompts.encode(expanded, tokenizer, special=False)  # As transformers' processor does.
        check_ids("the prompt", ids, vocab_size)
        placeholder = tokenizer.vocabulary.token_id(PLACEHOLDER)
        places, firsts = np.flatnonzero(np.equal(ids, placeholder or -1)), np.cumsum([0, *(p.tokens for p in pieces)])
        if len(places) != firsts[-1]:
            raise InvalidArgumentError(f"the tokenizer does not keep each {PLACEHOLDER} as one token of its own")
        return ids, list(zip(places[firsts[:-1]].tolist(), pieces, strict=True))

    async def _attach_tiles(self, ids: list[int], placed: list[tuple[int, Piece]]) -> Input:
        attachment = await self._attachments.write([piece.pixels for _, piece in placed])
        pairs = zip(placed, attachment.handles, strict=True)
        tiles = [ImageTile(start, piece.tokens, piece.digest, handle) for (start, piece), handle in pairs]
        return Input(ids, tiles, attachment=attachment)

    async def _attach_embeddings(self, message: pb.Tensor, context: int) -> Input:
        shape, data, width = list(message.shape), message.data, self._spec.hidden_size
        if len(shape) != 2 or shape[1] != width or not shape[0]:
            raise InvalidArgumentError(f"the prompt's embeddings have the shape {quoted(shape)}, not [tokens, {width}]")
        if len(data) != 4 * shape[0] * width:
            raise InvalidArgumentError(
                f"the prompt's embeddings have {len(data)} bytes; in float32 their shape needs {4 * shape[0] * width}"
            )
        check_length(shape[0], context)
        async with self._attachments.turn():
            values, digest = await asyncio.wrap_future(self._threads.submit(_read_embeddings, data))
            attachment = await self._attachments.write([values.view(shape)])
        return Input([0] * shape[0], [], attachment.handles[0], digest, attachment)


def check_length(tokens: int, context: float, output: int = 0) -> None:
    if not tokens:
        raise InvalidArgumentError("the prompt is empty: it has no tokens")
    if tokens + output > context:
        raise InvalidArgumentError(
            f"the prompt is too long: it has {tokens} tokens, and the context holds {context}, output included"
        )


def _check_placeholders(placeholders: int, images: int) -> None:
    if placeholders != images:
        raise InvalidArgumentError(
            f"the prompt has {placeholders} {PLACEHOLDER} placeholders for {images} images, and needs one for each"
        )


def _cut_all(files: Sequence[bytes], tiling: Tiling, context: float) -> tuple[list[str], list[Piece]]:
    for number, data in enumerate(files, 1):
        check_header(data, number)
    replacements, pieces = [], []
    for number, data in enumerate(files, 1):
        replacement, more = cut(decode(data, number), tiling)
        replacements.append(replacement)
        pieces += more
        if (tokens := sum(piece.tokens for piece in pieces)) > context:
            raise InvalidArgumentError(
                f"the prompt is too long: up to image {number} its images take {tokens} tokens, "
                f"and the context holds {context}"
            )
    return replacements, pieces


def _read_embeddings(data: bytes) -> tuple[torch.Tensor, bytes]:
    values = np.frombuffer(data, "<f4").astype(np.float32)
    if not (np.abs(values) < 1e15).all():  # A norm squares them.
        raise InvalidArgumentError("the prompt's embeddings must be finite and within 1e15: they hold NaN or infinity")
    return torch.from_numpy(values), hashlib.sha256(data).digest()
