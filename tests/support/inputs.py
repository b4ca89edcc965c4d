"""The scheduler's way from a prompt to its ids."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from lorakeet.clients.messages import generate_request
from lorakeet.clients.prompts import prompt_message
from lorakeet.common.config import SchedulerConfig
from lorakeet.scheduler.chat.rendering import ChatRenderer
from lorakeet.scheduler.inputs.attachments import Attachments
from lorakeet.scheduler.inputs.inputs import Inputs
from lorakeet.scheduler.workers.prompts import Prompts

TEXT_MODEL = SimpleNamespace(vision=None, prompt_class=lambda length: 0)
VOCAB_SIZE = 1000


class Door:
    """Inputs without a server around it."""

    def __init__(self, architecture=TEXT_MODEL, **settings):
        config = SchedulerConfig(model="", state_dir=Path(), **settings)
        self.prompts = Prompts(config.max_prompt)
        self.chats = ChatRenderer(self.prompts)
        self.inputs = Inputs(architecture, self.prompts, self.chats, Attachments(memory=None), config)
        self.runner = asyncio.Runner()

    def ids(self, prompt, tokenizer, **options):
        message = generate_request(prompt, options).prompt
        return self.runner.run(self.inputs.token_ids(message, tokenizer, VOCAB_SIZE))

    def open(self, prompt, tokenizer, context):
        async def tokens():
            async with self.inputs.open(prompt_message(prompt), tokenizer, VOCAB_SIZE, context) as prepared:
                return prepared.tokens

        return self.runner.run(tokens())

    def reply_form(self, prompt, tokenizer):
        async def form():
            async with self.inputs.open(prompt, tokenizer, VOCAB_SIZE, context=1 << 20) as prepared:
                return await self.inputs.reply_form(prepared, tokenizer, VOCAB_SIZE)

        return self.runner.run(form())

    def close(self):
        for part in (self.runner, self.inputs, self.chats, self.prompts):
            part.close()
