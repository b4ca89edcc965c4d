"""The task that every program is given. The forecast is in no prompt, so an answer that has it came from the tool."""

from pydantic import BaseModel

MODEL = "tools"
INSTRUCTIONS = "You are a helpful assistant."
QUESTION = "What is the weather in Paris?"
SENTENCE = "Jason is 25 years old."

# For the libraries that take a tool as JSON.
FUNCTION = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}

asked_cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked_cities.append(city)
    return "fog"


class Report(BaseModel):
    city: str
    conditions: str


class Person(BaseModel):
    name: str
    age: int
