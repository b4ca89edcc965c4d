"""Turns a Prompt message of any kind into what the planner runs."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import ContextOverflowError, InvalidArgumentError
from lorakeet.link.plan import Handle
from lorakeet.models.architecture import Architecture
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.rendering import ChatRenderer
from lorakeet.scheduler.inputs.attachments import PREPARERS, Attachment, Attachments
from lorakeet.scheduler.inputs.embeddings import count_embeddings, read_embeddings
from lorakeet.scheduler.inputs.images.placeholders import PlacedTile, Placeholder
from lorakeet.scheduler.inputs.images.tiles import cut_files
from lorakeet.scheduler.policy.request import ImageTile
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary, check_ids
from lorakeet.scheduler.workers.prompts import Prompts


@dataclass
class Input:
    """A prompt that is ready for the planner."""

    tokens: list[int]  # all 0 if the prompt is given as embeddings
    tiles: list[ImageTile] = field(default_factory=list)
    embeddings: Handle | None = None
    salt: bytes = b""  # what the prompt's KV pages depend on, besides its tokens and tiles
    attachment: Attachment | None = None  # the shared memory of the tiles or the embeddings


class ImagePrompt(NamedTuple):
    """A prompt with images, before its pixels are written to shared memory."""

    ids: list[int]
    placed_tiles: list[PlacedTile]


class Inputs:
    """Prepares prompts. Each comes with the tokenizer and vocabulary size of the base model or of its adapter."""

    def __init__(
        self,
        architecture: Architecture,
        prompts: Prompts,
        chats: ChatRenderer,
        attachments: Attachments,
        config: SchedulerConfig,
    ) -> None:
        self.prompts = prompts
        self._architecture = architecture
        self._vision = architecture.vision
        self._chats = chats
        self._attachments = attachments
        self._max_images = config.max_images
        self._threads = ThreadPoolExecutor(PREPARERS, "image")

    async def token_ids(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
        """Returns the ids that `open` would give, however many they are."""
        if prompt.HasField("embeddings"):
            raise InvalidArgumentError("a prompt given as embeddings has no token ids")
        image_files = self._image_files(prompt)
        if not image_files:
            return await self._encode_without_images(prompt, tokenizer, vocab_size)

        text = await self._text(prompt, tokenizer)
        self._placeholder.check_text(text, images=len(image_files))
        async with self._attachments.turn():
            encoded = await self._encode_with_images(text, image_files, tokenizer, vocab_size, max_context=math.inf)
        return encoded.ids

    @asynccontextmanager
    async def open(
        self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int, context: int
    ) -> AsyncIterator[Input]:
        """Prepares a prompt for a context of that many tokens, and holds its attachment until the block ends."""
        prepared = await self._prepare(prompt, tokenizer, vocab_size, max_context=context)
        # Some kinds of RoPE rotate by the prompt's length, so prompts of different classes must share no pages.
        prompt_class = self._architecture.prompt_class(len(prepared.tokens))
        if prompt_class:
            prepared.salt += f"RoPE {prompt_class}".encode()
        try:
            yield prepared
        finally:
            if prepared.attachment is not None:
                prepared.attachment.release()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def _placeholder(self) -> Placeholder:
        assert self._vision
        return Placeholder(self._vision.tiling.tokens.placeholder)

    async def _prepare(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int, max_context: int) -> Input:
        image_files = self._image_files(prompt)
        if image_files:
            text = await self._text(prompt, tokenizer)
            self._placeholder.check_text(text, images=len(image_files))
            async with self._attachments.turn():
                encoded = await self._encode_with_images(text, image_files, tokenizer, vocab_size, max_context)
                return await self._attach_tiles(encoded)
        if prompt.HasField("embeddings"):
            return await self._attach_embeddings(prompt.embeddings, max_context)
        return Input(await self._encode_without_images(prompt, tokenizer, vocab_size))

    def _image_files(self, prompt: pb.Prompt) -> list[bytes]:
        """Returns the prompt's images in order, and refuses them if they cannot be served."""
        files = list(prompt.images)
        for message in prompt.chat.messages:
            for part in message.parts:
                if part.HasField("image"):
                    files.append(part.image)

        if files and not self._vision:
            raise InvalidArgumentError("the prompt has an image, but this model reads only text")
        if prompt.images and not prompt.HasField("text"):
            raise InvalidArgumentError(
                f"prompt.images goes with text that has a {self._placeholder.spelling} for each; a chat has parts"
            )
        if len(files) > self._max_images:
            raise InvalidArgumentError(f"the prompt has {len(files)} images, past the limit of {self._max_images}")
        return files

    async def _text(self, prompt: pb.Prompt, tokenizer: Tokenizer) -> str:
        """Returns the text of a prompt that is given as text or as a chat."""
        if prompt.HasField("text"):
            return prompt.text
        return await self._chats.render(prompt.chat, tokenizer.chat_format, in_parts=self._vision is not None)

    async def _encode_without_images(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
        kind = prompt.WhichOneof("input")
        if kind is None:
            raise InvalidArgumentError("the prompt is empty: give it text, tokens or a chat")
        if kind == "tokens":
            self.prompts.check_size(len(prompt.tokens.ids))
            ids = list(prompt.tokens.ids)
        else:
            text = await self._text(prompt, tokenizer)
            needs_special_tokens = kind == "text"  # A chat's template has written them already.
            ids = await self._encode(text, tokenizer.vocabulary, special=needs_special_tokens)

        check_ids("the prompt", ids, vocab_size)
        if self._vision:
            self._placeholder.check_absent(ids, tokenizer.vocabulary)
        return ids

    async def _encode_with_images(
        self, text: str, files: Sequence[bytes], tokenizer: Tokenizer, vocab_size: int, max_context: float
    ) -> ImagePrompt:
        assert self._vision
        cutting = self._threads.submit(cut_files, files, self._vision.tiling, max_context)
        images = await asyncio.wrap_future(cutting)
        expanded_text = self._placeholder.expand(text, images)
        # transformers' processor adds no special tokens either.
        ids = await self._encode(expanded_text, tokenizer.vocabulary, special=False)
        check_ids("the prompt", ids, vocab_size)
        return ImagePrompt(ids, self._placeholder.place_tiles(ids, images, tokenizer.vocabulary))

    async def _encode(self, text: str, vocabulary: Vocabulary, special: bool) -> list[int]:
        """Returns the text's ids. With `special`, the tokenizer adds its own tokens, such as BOS."""
        self.prompts.check_size(len(text))
        return await self.prompts.off_loop(len(text), partial(vocabulary.encode, text, special))

    async def _attach_tiles(self, encoded: ImagePrompt) -> Input:
        attachment = await self._attachments.write([placed.tile.pixels for placed in encoded.placed_tiles])
        tiles = []
        for placed, handle in zip(encoded.placed_tiles, attachment.handles, strict=True):
            tiles.append(ImageTile(placed.start, placed.tile.tokens, placed.tile.digest, handle))
        return Input(encoded.ids, tiles=tiles, attachment=attachment)

    async def _attach_embeddings(self, message: pb.Tensor, max_context: int) -> Input:
        width = self._architecture.hidden_size
        tokens = count_embeddings(message, width)
        check_length(tokens, max_context)
        async with self._attachments.turn():
            embeddings = await asyncio.wrap_future(self._threads.submit(read_embeddings, message.data, width))
            attachment = await self._attachments.write([embeddings.values])
        return Input([0] * tokens, embeddings=attachment.handles[0], salt=embeddings.digest, attachment=attachment)


def check_length(tokens: int, context: float, output: int = 0) -> None:
    """Refuses a prompt that is empty, or that leaves no room in the context for `output` more tokens."""
    if tokens == 0:
        raise InvalidArgumentError("the prompt is empty: it has no tokens")
    if tokens + output > context:
        raise ContextOverflowError(
            f"the prompt is too long: it has {tokens} tokens, and the context holds {context}, output included"
        )
