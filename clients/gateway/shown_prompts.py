"""Finds what a reply shows of its prompts: their ids, and the text that it echoes."""

from lorakeet.clients.gateway.batch import Batch
from lorakeet.clients.gateway.display import ShownPrompt
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.protos import inference_pb2 as pb


async def show_prompt(prompt: pb.Prompt, batch: Batch, upstream: Upstream) -> ShownPrompt:
    """Calls the server only for what the body has asked to see."""
    display = batch.display
    adapter = batch.request.adapter
    blend = batch.request.blend
    is_chat = prompt.HasField("chat")
    echoes_tokens = display.echo and not is_chat

    token_ids: tuple[int, ...] = ()
    if echoes_tokens or display.token_ids or display.continuous_usage:
        tokenized = await upstream.tokenize(pb.TokenizeRequest(prompt=prompt, adapter=adapter, blend=blend))
        token_ids = tuple(tokenized.token_ids)
    if not display.echo:
        return ShownPrompt(token_ids)
    if is_chat:
        return ShownPrompt(token_ids, echo=_last_message_of_replier(prompt.chat))

    decoded = await upstream.detokenize(pb.DetokenizeRequest(token_ids=token_ids, adapter=adapter, blend=blend))
    first_token = decoded.tokens[0] if decoded.tokens else b""
    return ShownPrompt(token_ids, _text_of(prompt, decoded), first_token)


def _last_message_of_replier(chat: pb.Chat) -> str:
    """Returns the last message's text if the reply has the same role, which is what vLLM echoes."""
    if not chat.messages:
        return ""
    last = chat.messages[-1]
    opens_no_reply = chat.HasField("add_generation_prompt") and not chat.add_generation_prompt
    goes_on = chat.continue_final_message or opens_no_reply
    if last.role != "assistant" and not goes_on:
        return ""
    return "\n".join(part.text for part in last.parts if part.HasField("text"))


def _text_of(prompt: pb.Prompt, decoded: pb.DetokenizeResponse) -> str:
    """Returns a completion's prompt as text: as it was written, or what truncation has left of it."""
    if not prompt.text:
        return decoded.text
    may_be_cut = prompt.HasField("truncation") and len(decoded.tokens) == prompt.truncation.max_tokens
    if not may_be_cut:
        return prompt.text

    is_as_written = prompt.text.startswith if prompt.truncation.keep_start else prompt.text.endswith
    after_bos = decoded.text.removeprefix(decoded.tokens[0].decode(errors="replace"))
    for kept in (decoded.text, after_bos, after_bos.removeprefix(" ")):  # A tokenizer may add BOS, and then a space.
        if is_as_written(kept):
            return kept
    return decoded.text
