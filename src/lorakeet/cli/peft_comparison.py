"""`lorakeet adapters check --against-peft`: scores one probe text with a real server and with PEFT."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorakeet.cli import launch, peft_oracle
from lorakeet.clients import AsyncClient
from lorakeet.common.errors import LorakeetError, first_line
from lorakeet.common.extras import require_extra
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.scheduler.adapters.reader import Parsed

PROBE = "A lighthouse keeper counted 314 ships last winter, and wrote each name in a small green book."
PLAIN_TOKENS_FIRST = 4
PROBED_ROWS = 4  # of each table whose rows the adapter changes


def compare_with_peft(spec: ModelSpec, folder: Path, parsed: Parsed, dtype: str) -> str:
    require_extra("peft", "--against-peft")

    tokens = _probe_tokens(parsed)[: spec.architecture.max_positions]
    files = find_files(folder)
    try:
        base_model = peft_oracle.load_base(spec, files, parsed.model.overrides.vocab_size)
    except Exception as error:  # transformers raises many kinds.
        message = f"transformers cannot load {spec.name}, so nothing was compared: {first_line(error)}"
        raise LorakeetError(message) from error
    without_adapter = _logprobs(base_model, tokens)
    try:
        expected = _logprobs(peft_oracle.load_adapter(base_model, files, spec.architecture), tokens)
    except Exception as error:  # PEFT raises many kinds.
        raise LorakeetError(f"PEFT cannot load this adapter, so nothing was compared: {first_line(error)}") from error
    del base_model  # The server needs the memory.

    difference = (_served_logprobs(spec, folder, dtype, tokens) - expected).abs()
    effect = (expected - without_adapter).abs()
    return (
        f"difference from PEFT in log-probabilities, over {len(difference)} tokens in {dtype}: "
        f"largest {difference.max():.2e}, mean {difference.mean():.2e} "
        f"(the adapter itself moves them by up to {effect.max():.2e})"
    )


def _probe_tokens(parsed: Parsed) -> list[int]:
    """The probe text, with the adapter's invocation and some of the tokens whose rows it changes put inside."""
    model = parsed.model
    text = parsed.tokenizer.vocabulary.encode(PROBE, special=True)
    changed = {model.overrides.vocab_size - 1}
    for rows in model.overrides.rows.values():
        changed.update(list(rows)[:PROBED_ROWS])
    return [*text[:PLAIN_TOKENS_FIRST], *model.invocation_tokens, *sorted(changed), *text[PLAIN_TOKENS_FIRST:]]


@torch.no_grad()
def _logprobs(model: Any, tokens: list[int]) -> Tensor:
    """The log-probability of each token but the first."""
    scores: Tensor = model(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return scores[range(len(tokens) - 1), tokens[1:]]


def _served_logprobs(spec: ModelSpec, folder: Path, dtype: str, tokens: list[int]) -> Tensor:
    served: list[float] = []

    async def score(address: str) -> None:
        async with AsyncClient(address) as client:
            async for response in client.generate(tokens, adapter="checked", max_tokens=0, prompt_logprobs=True):
                served.extend(entry.logprob for entry in response.prompt_logprobs)

    logging.getLogger("lorakeet").setLevel(logging.ERROR)
    settings = {"model": spec.name, "listen": "127.0.0.1:0", "adapters": {"checked": str(folder)}, "dtype": dtype}
    launch.serve(settings, device="auto", kernels="auto", while_serving=score)
    return torch.tensor(served)
