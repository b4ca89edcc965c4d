"""instructor, which gets typed output by naming a tool. Its loop sends a failed validation back as the result."""

import instructor
from pydantic import field_validator
from weather import MODEL, SENTENCE, Person

client = instructor.from_provider(f"openai/{MODEL}")


def messages():
    return [{"role": "user", "content": SENTENCE}]  # A retry adds to the list.


def chat_extraction():
    return client.create(response_model=Person, messages=messages())


def chat_streamed_extraction():
    *_, last = client.create_partial(response_model=Person, messages=messages())
    return last


def chat_retried_extraction():
    attempts = []

    class CheckedPerson(Person):
        @field_validator("age")
        @classmethod
        def doubt_once(cls, age):
            attempts.append(age)
            if len(attempts) == 1:
                raise ValueError("Check the age.")
            return age

    person = client.create(response_model=CheckedPerson, messages=messages())
    assert len(attempts) == 2
    return person


def responses_extraction():
    on_responses = instructor.from_provider(f"openai/{MODEL}", mode=instructor.Mode.RESPONSES_TOOLS)
    return on_responses.responses.create(input=SENTENCE, response_model=Person)


SCENARIOS = [chat_extraction, chat_streamed_extraction, chat_retried_extraction, responses_extraction]
