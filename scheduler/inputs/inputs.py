"""Turns a Prompt message of any kind into what the planner runs."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import InvalidArgumentError
from lorakeet.link.plan import Handle
from lorakeet.models.architecture import Architecture
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.messages import Conversation, read_chat
from lorakeet.scheduler.chat.rendering import ChatRenderer
from lorakeet.scheduler.inputs.attachments import Attachment, Attachments
from lorakeet.scheduler.inputs.chats.encoding import ChatText
from lorakeet.scheduler.inputs.chats.guard import ChatGuard
from lorakeet.scheduler.inputs.embeddings import count_embeddings, read_embeddings
from lorakeet.scheduler.inputs.framing import check_framing, framed
from lorakeet.scheduler.inputs.images.placeholders import PlacedTile, Placeholder
from lorakeet.scheduler.inputs.images.tiles import cut_files
from lorakeet.scheduler.inputs.lengths import check_length, check_text_can_fit
from lorakeet.scheduler.policy.request import ImageTile
from lorakeet.scheduler.replies.form import ReplyForm, reply_form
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
    conversation: Conversation | None = None  # if it is a chat


@dataclass(frozen=True)
class RawText:
    """A text in which every control token's spelling is that token."""

    text: str

    def encode(self, vocabulary: Vocabulary) -> list[int]:
        return vocabulary.encode(self.text, special=False)


class WrittenPrompt(NamedTuple):
    """A prompt that is given as text or as a chat, before it is encoded."""

    prompt: pb.Prompt
    source: RawText | ChatText
    image_files: Sequence[bytes]
    conversation: Conversation | None = None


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
        self._model_name = config.model
        self._chats = chats
        self._attachments = attachments
        self._max_images = config.max_images
        self._allows_control_tokens = config.allow_control_tokens
        placeholders = [self._placeholder.spelling] if self._vision else []
        self._guard = ChatGuard(prompts, placeholders)

    async def token_ids(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
        """Returns the ids that `open` would give, however many they are."""
        if prompt.HasField("embeddings"):
            raise InvalidArgumentError("a prompt given as embeddings has no token ids")
        self._check_kind(prompt)
        if prompt.HasField("tokens"):
            return await self._given_ids(prompt, tokenizer.vocabulary, vocab_size, max_context=math.inf)

        written = await self._write(prompt, tokenizer, max_context=math.inf)
        if not written.image_files:
            return await self._encode_without_images(written, tokenizer.vocabulary, vocab_size)
        async with self._attachments.turn():
            encoded = await self._encode_with_images(written, tokenizer.vocabulary, vocab_size, max_context=math.inf)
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

    async def reply_form(self, prepared: Input, tokenizer: Tokenizer, vocab_size: int) -> ReplyForm | None:
        """Returns what the reply to a prompt may hold besides text, if anything."""
        conversation = prepared.conversation
        if conversation is None:
            return None
        chat_format = tokenizer.chat_format.of(conversation)
        call_format = None
        if conversation.toolset.parameters:
            call_format = await self._chats.call_format(chat_format, in_parts=self._vision is not None)
        return reply_form(
            conversation, prepared.tokens, chat_format.thinking, call_format, tokenizer.vocabulary, vocab_size
        )

    def close(self) -> None:
        self._attachments.close()

    @property
    def _placeholder(self) -> Placeholder:
        assert self._vision
        return Placeholder(self._vision.tiling.tokens.placeholder)

    async def _prepare(self, prompt: pb.Prompt, tokenizer: Tokenizer, vocab_size: int, max_context: int) -> Input:
        self._check_kind(prompt)
        vocabulary = tokenizer.vocabulary
        if prompt.HasField("embeddings"):
            return await self._attach_embeddings(prompt.embeddings, max_context)
        max_uncut = math.inf if prompt.HasField("truncation") else max_context
        if prompt.HasField("tokens"):
            return Input(await self._given_ids(prompt, vocabulary, vocab_size, max_uncut))

        written = await self._write(prompt, tokenizer, max_uncut)
        if not written.image_files:
            ids = await self._encode_without_images(written, vocabulary, vocab_size)
            return Input(ids, conversation=written.conversation)
        async with self._attachments.turn():
            encoded = await self._encode_with_images(written, vocabulary, vocab_size, max_context)
            check_length(len(encoded.ids), max_context)
            return replace(await self._attach_tiles(encoded), conversation=written.conversation)

    def _check_kind(self, prompt: pb.Prompt) -> None:
        self._check_image_count(len(prompt.images))
        if prompt.images and not prompt.HasField("text"):
            raise InvalidArgumentError(
                f"prompt.images goes with text that has a {self._placeholder.spelling} for each; a chat has parts"
            )
        if prompt.WhichOneof("input") is None:
            raise InvalidArgumentError("the prompt is empty: give it text, tokens or a chat")
        check_framing(prompt)

    def _check_image_count(self, count: int) -> None:
        if count and not self._vision:
            raise InvalidArgumentError(f"the prompt has an image, but {self._why_only_text()}")
        if count > self._max_images:
            raise InvalidArgumentError(f"the prompt has {count} images, past the limit of {self._max_images}")

    def _why_only_text(self) -> str:
        unserved = self._architecture.unserved_inputs
        if unserved:
            return f"only the text half of {self._model_name} is served, so it reads no {' or '.join(unserved)}"
        return "this model reads only text"

    async def _given_ids(
        self, prompt: pb.Prompt, vocabulary: Vocabulary, vocab_size: int, max_context: float
    ) -> list[int]:
        count = len(prompt.tokens.ids)
        self.prompts.check_size(count)
        if count > max_context:
            check_length(count, max_context)

        def read() -> list[int]:
            return self._checked(framed(list(prompt.tokens.ids), prompt, vocabulary), vocabulary, vocab_size)

        return await self.prompts.off_loop(count, read)

    async def _write(self, prompt: pb.Prompt, tokenizer: Tokenizer, max_context: float) -> WrittenPrompt:
        if prompt.HasField("chat"):
            written = await self._write_chat(prompt, tokenizer, max_context)
        else:
            text = prompt.text
            await self._check_text(text, tokenizer.vocabulary, max_context)
            written = WrittenPrompt(prompt, RawText(text), list(prompt.images))
        if written.image_files and prompt.HasField("truncation"):
            raise InvalidArgumentError("a prompt that has images cannot be truncated")
        if written.image_files:
            self._placeholder.check_text(written.source.text, images=len(written.image_files))
        return written

    async def _write_chat(self, prompt: pb.Prompt, tokenizer: Tokenizer, max_context: float) -> WrittenPrompt:
        async def render(conversation: Conversation) -> str:
            return await self._chats.render(conversation, tokenizer.chat_format, in_parts=self._vision is not None)

        chat = prompt.chat
        conversation = await self.prompts.off_loop(chat.ByteSize(), partial(read_chat, chat, self.prompts.check_size))
        self._check_image_count(len(conversation.images))
        text = await render(conversation)
        await self._check_text(text, tokenizer.vocabulary, max_context)
        if self._allows_control_tokens:
            return WrittenPrompt(prompt, RawText(text), conversation.images, conversation)
        protected = await self._guard.protect(conversation, text, tokenizer, render)
        return WrittenPrompt(prompt, protected, conversation.images, conversation)

    async def _check_text(self, text: str, vocabulary: Vocabulary, max_context: float) -> None:
        self.prompts.check_size(len(text))
        await check_text_can_fit(text, vocabulary, max_context, self.prompts)

    async def _encode_without_images(
        self, written: WrittenPrompt, vocabulary: Vocabulary, vocab_size: int
    ) -> list[int]:
        def encode() -> list[int]:
            ids = framed(written.source.encode(vocabulary), written.prompt, vocabulary)
            return self._checked(ids, vocabulary, vocab_size)

        return await self.prompts.off_loop(len(written.source.text), encode)

    def _checked(self, ids: list[int], vocabulary: Vocabulary, vocab_size: int) -> list[int]:
        """Checks the ids of a prompt that has no images, and returns them."""
        check_ids("the prompt", ids, vocab_size, vocabulary)
        if self._vision:
            self._placeholder.check_absent(ids, vocabulary)
        return ids

    async def _encode_with_images(
        self, written: WrittenPrompt, vocabulary: Vocabulary, vocab_size: int, max_context: float
    ) -> ImagePrompt:
        assert self._vision
        cut = partial(cut_files, written.image_files, self._vision.tiling, max_context)
        images = await self._attachments.workers.run(cut)
        expanded = replace(written.source, text=self._placeholder.expand(written.source.text, images))
        self.prompts.check_size(len(expanded.text))

        def encode() -> ImagePrompt:
            ids = framed(expanded.encode(vocabulary), written.prompt, vocabulary)
            check_ids("the prompt", ids, vocab_size, vocabulary)
            return ImagePrompt(ids, self._placeholder.place_tiles(ids, images, vocabulary))

        return await self.prompts.off_loop(len(expanded.text), encode)

    async def _attach_tiles(self, encoded: ImagePrompt) -> Input:
        attachment = await self._attachments.write([placed.tile.pixels for placed in encoded.placed_tiles])
        tiles = []
        for placed, handle in zip(encoded.placed_tiles, attachment.handles, strict=True):
            tiles.append(ImageTile(placed.start, placed.tile.tokens, placed.tile.digest, handle))
        return Input(encoded.ids, tiles=tiles, attachment=attachment)

    async def _attach_embeddings(self, message: pb.Tensor, max_context: int) -> Input:
        architecture = self._architecture
        if architecture.per_layer_inputs:
            raise InvalidArgumentError(
                f"{self._model_name} takes no prompt as embeddings, because each of its layers also looks up "
                "the token's id; send text or tokens"
            )
        width = architecture.hidden_size
        scale = architecture.embedding_scale if architecture.scales_given_embeddings else 1
        tokens = count_embeddings(message, width)
        check_length(tokens, max_context)
        async with self._attachments.turn():
            embeddings = await self._attachments.workers.run(partial(read_embeddings, message.data, width, scale))
            attachment = await self._attachments.write([embeddings.values])
        return Input([0] * tokens, embeddings=attachment.handles[0], salt=embeddings.digest, attachment=attachment)
