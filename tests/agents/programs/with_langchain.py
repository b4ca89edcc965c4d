"""LangChain's agent and its structured output."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from weather import INSTRUCTIONS, MODEL, QUESTION, SENTENCE, Person, Report, get_weather

on_chat = ChatOpenAI(model=MODEL)
on_responses = ChatOpenAI(model=MODEL, use_responses_api=True)
START = {"messages": [{"role": "user", "content": QUESTION}]}


def agent_on(model, **options):
    return create_agent(model, tools=[get_weather], system_prompt=INSTRUCTIONS, **options)


def streamed_text(model):
    chunks = agent_on(model).stream(START, stream_mode="messages")
    return "".join(chunk.text for chunk, source in chunks if source["langgraph_node"] == "model")


def chat():
    return agent_on(on_chat).invoke(START)["messages"][-1].text


def chat_streamed():
    return streamed_text(on_chat)


def chat_report():
    return agent_on(on_chat, response_format=Report).invoke(START)["structured_response"]


def chat_extraction():
    return on_chat.with_structured_output(Person).invoke(SENTENCE)


def responses():
    return agent_on(on_responses).invoke(START)["messages"][-1].text


def responses_streamed():
    return streamed_text(on_responses)


SCENARIOS = [chat, chat_streamed, chat_report, chat_extraction, responses, responses_streamed]
