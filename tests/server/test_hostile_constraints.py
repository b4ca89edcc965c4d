"""A constraint that would crash, swell or stall llguidance costs only its own request."""

import re

import pytest

from tests.support.calls import ask, ask_together, refused


def chain_of_references(length):
    definitions = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize("options", [{"json_schema": chain_of_references(6500)}, {"regex": "a?" * 100_000}])
def test_it_is_refused_and_the_server_goes_on(server, options):
    with refused("INVALID_ARGUMENT", "too complex"):
        ask(server, [5], **options)
    assert ask(server, [5], regex="ok").text == "ok"


def test_large_honest_constraints_are_served(server):
    assert ask(server, [5], json_schema=chain_of_references(1500)).text == "null"
    choices = [f"label {index}" for index in range(10_000)]
    assert ask(server, [5], choices=choices).text in choices


def test_more_requests_than_a_tenant_has_processes(server):
    answers = ask_together(server, [([5], {"regex": "[0-9]{3}", "seed": seed}) for seed in range(140)])
    assert all(re.fullmatch("[0-9]{3}", answer.text) for answer in answers)
