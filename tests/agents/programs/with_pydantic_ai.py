"""pydantic-ai, whose `openai:` models use the Responses API. It gets typed output by requiring a call."""

from pydantic_ai import Agent
from weather import INSTRUCTIONS, MODEL, QUESTION, Report, get_weather


def agent_on(provider, output_type=str):
    return Agent(f"{provider}:{MODEL}", instructions=INSTRUCTIONS, tools=[get_weather], output_type=output_type)


async def streamed_text(agent):
    async with agent.run_stream(QUESTION) as run:
        return "".join([piece async for piece in run.stream_text(delta=True)])


async def responses():
    return (await agent_on("openai").run(QUESTION)).output


async def responses_streamed():
    return await streamed_text(agent_on("openai"))


async def responses_report():
    return (await agent_on("openai", Report).run(QUESTION)).output


async def chat():
    return (await agent_on("openai-chat").run(QUESTION)).output


async def chat_streamed():
    return await streamed_text(agent_on("openai-chat"))


async def chat_report():
    return (await agent_on("openai-chat", Report).run(QUESTION)).output


async def vllm():
    return (await agent_on("vllm").run(QUESTION)).output


SCENARIOS = [responses, responses_streamed, responses_report, chat, chat_streamed, chat_report, vllm]
