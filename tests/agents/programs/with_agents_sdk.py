"""The OpenAI Agents SDK, which uses the Responses API unless it is told otherwise."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI
from weather import INSTRUCTIONS, MODEL, QUESTION, Report, get_weather

agent = Agent(
    name="Assistant",
    instructions=INSTRUCTIONS,
    model=MODEL,
    tools=[function_tool(get_weather)],
)


def on_chat():
    return agent.clone(model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI()))


async def streamed_text(agent):
    pieces = []
    async for event in Runner.run_streamed(agent, QUESTION).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            pieces.append(event.data.delta)
    return "".join(pieces)


async def responses():
    return (await Runner.run(agent, QUESTION)).final_output


async def responses_streamed():
    return await streamed_text(agent)


async def responses_report():
    return (await Runner.run(agent.clone(output_type=Report), QUESTION)).final_output


async def chat():
    return (await Runner.run(on_chat(), QUESTION)).final_output


async def chat_streamed():
    return await streamed_text(on_chat())


SCENARIOS = [responses, responses_streamed, responses_report, chat, chat_streamed]
