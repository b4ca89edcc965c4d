"""`lorakeet doctor`."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options
from lorakeet.cli.json_output import json_option, print_json
from lorakeet.cli.server_options import count
from lorakeet.common.errors import one_line
from lorakeet.common.lifecycle import heavy_imports
from lorakeet.common.logs import set_up_logging
from lorakeet.common.sizes import format_size

if TYPE_CHECKING:
    from lorakeet.cli.diagnosis import Diagnosis, ModelFacts

LABEL_WIDTH = 10
BILLION = 10**9
MILLION = 10**6


@click.command()
@options.model
@options.revision
@options.load_format
@options.dtype
@options.quantize
@options.kv_dtype
@count("--max-context", "The most tokens in a request. Default: the model's.")
@count("--tensor-parallel", "Executors that split each layer.")
@count("--pipeline-parallel", "Stages that split the layers.")
@options.device
@options.kernels
@json_option
def doctor(as_json: bool, **settings: Any) -> None:
    """Says whether a model is served, what memory it takes, and what this machine would run it on.

    It downloads no weights. The flags are those of `serve`, and the exit status is 1 if a server would not start.

    Example: lorakeet doctor --model HuggingFaceTB/SmolLM3-3B --quantize int8
    """
    set_up_logging("doctor", logging.WARNING)
    with heavy_imports():
        from lorakeet.cli.diagnosis import Question, diagnose

    diagnosis = diagnose(Question(**settings))
    if as_json:
        print_json(asdict(diagnosis))
    else:
        for label, text in _describe(diagnosis).items():
            click.echo(f"{label:<{LABEL_WIDTH}}{text}")
    if diagnosis.problem:
        raise click.exceptions.Exit(1)


def _describe(diagnosis: "Diagnosis") -> dict[str, str]:
    lines = {"Model": one_line(diagnosis.model), "Served": "yes" if diagnosis.served else "no"}
    if diagnosis.facts:
        lines |= _describe_model(diagnosis.facts)
    if machine := diagnosis.machine:
        lines["Device"] = f"{machine.device} ({machine.hardware}), with {format_size(machine.free_bytes)} free"
        lines["Kernels"] = f"{machine.kernels}, in {machine.dtype}"
    if memory := diagnosis.memory:
        each = f" in each of {memory.executors} executors" if memory.executors > 1 else ""
        at_least = "" if memory.is_exact else "at least "
        lines["Weights"] = f"{at_least}{format_size(memory.weight_bytes)}{each}"
        lines["KV cache"] = (
            f"{format_size(memory.short_request_bytes)} for a request of {memory.short_request_tokens:,} tokens, "
            f"and {format_size(memory.longest_request_bytes)} for one of {memory.longest_request_tokens:,}"
        )
    lines["Verdict"] = one_line(diagnosis.problem or diagnosis.advice)
    return lines


def _describe_model(facts: "ModelFacts") -> dict[str, str]:
    if facts.parameters >= BILLION:
        parameters = f"{facts.parameters / BILLION:.1f}B"
    else:
        parameters = f"{facts.parameters / MILLION:.3g}M"
    download = f"{format_size(facts.download_bytes)} to download" if facts.download_bytes else "on this machine"
    return {
        "Family": f"{facts.family}, with {parameters} parameters and a context of {facts.context_tokens:,} tokens",
        "Files": f"{facts.format}, {download}",
        "Chats": "it has a chat template" if facts.has_chat_template else "only with an adapter's own chat template",
    }
