"""Runs every scenario of one program, and writes what happened as JSON: `python run.py PROGRAM REPORT`.

The programs are written as their libraries' users write them. They find the gateway through OPENAI_BASE_URL.
"""

import asyncio
import importlib
import inspect
import json
import os
import sys
import traceback
from pathlib import Path

import fence
import weather


def outcome_of(scenario, runner):
    weather.asked_cities.clear()
    try:
        result = runner.run(scenario()) if inspect.iscoroutinefunction(scenario) else scenario()
    except Exception:
        return {"error": traceback.format_exc()}
    return {"result": result, "asked_cities": list(weather.asked_cities)}


def main(program_name, report):
    fence.allow_only(os.environ["OPENAI_BASE_URL"])
    program = importlib.import_module(program_name)
    with asyncio.Runner() as runner:  # One event loop serves all, since a library keeps its connections.
        outcomes = {scenario.__name__: outcome_of(scenario, runner) for scenario in program.SCENARIOS}
    Path(report).write_text(json.dumps(outcomes, default=lambda typed: typed.model_dump()))


if __name__ == "__main__":
    main(*sys.argv[1:])
