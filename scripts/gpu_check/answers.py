"""Holds the server's 16-bit answers to PEFT in float32. PEFT's own 16-bit error says how near they can be."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.clients import Client
from lorakeet.loading.spec import ModelSpec
from scripts.bench.systems import PEFT_BASE, cast_parameters
from scripts.bench.tenants import random_prompt
from scripts.gpu_check.bench import Sizes
from scripts.gpu_check.report import Report

MOST_OVER_PEFTS_ERROR = 2
LEAST_EFFECT_OVER_ALLOWED = 2


class Answer(NamedTuple):
    adapter: str
    tokens: list[int]  # the prompt and the output
    logprobs: list[float]  # of each token but the first


def ask(address: str, spec: ModelSpec, adapters: Sequence[str], sizes: Sizes) -> list[Answer]:
    """Sends one request for each adapter, all at once."""

    def answer(adapter: str) -> Answer:
        prompt = random_prompt(spec, sizes.request_prompt)
        options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": True}
        entries = []
        for response in client.generate(prompt, adapter=adapter, max_tokens=sizes.request_output, **options):
            entries += [*response.prompt_logprobs, *response.logprobs]
        if len(entries) != len(prompt) - 1 + sizes.request_output:
            raise RuntimeError(f"only {len(entries)} log-probabilities came back")
        tokens = [prompt[0], *(entry.token_id for entry in entries)]
        return Answer(adapter, tokens, [entry.logprob for entry in entries])

    with Client(address) as client, ThreadPoolExecutor(len(adapters)) as threads:
        return list(threads.map(answer, adapters))


def judge(report: Report, answers: Sequence[Answer], peft: torch.nn.Module, dtype: torch.dtype) -> None:
    """`peft` is in `dtype`, and is left so."""
    adapters = [answer.adapter for answer in answers]
    rounded = _score(peft, answers, adapters)
    try:
        cast_parameters(peft, torch.float32)
        exact = _score(peft, answers, adapters)
        without_adapters = _score(peft, answers, [""] * len(answers))
    finally:
        cast_parameters(peft, dtype)

    ours = _mean_errors(torch.tensor([answer.logprobs for answer in answers]), exact).max().item()
    pefts = _mean_errors(rounded, exact).max().item()
    allowed = MOST_OVER_PEFTS_ERROR * pefts
    evidence = f"the worst request's log-probabilities are {ours:.2g} off on average, and PEFT's own {pefts:.2g}"
    report.check("answers match PEFT in float32", ours <= allowed, evidence)

    has_adapter = torch.tensor([bool(adapter) for adapter in adapters])
    effect = _mean_errors(without_adapters, exact)[has_adapter].min().item()
    is_telling = effect > LEAST_EFFECT_OVER_ALLOWED * allowed
    report.check("that check would notice a dropped adapter", is_telling, f"one moves them by {effect:.2g} or more")


@torch.no_grad()
def _score(peft: torch.nn.Module, answers: Sequence[Answer], adapters: Sequence[str]) -> Tensor:
    tokens = torch.tensor([answer.tokens for answer in answers], device=peft.device)
    logits = peft(input_ids=tokens, adapter_names=[adapter or PEFT_BASE for adapter in adapters]).logits
    logprobs = logits[:, :-1].float().log_softmax(2)
    return logprobs.gather(2, tokens[:, 1:, None]).squeeze(2).cpu()


def _mean_errors(logprobs: Tensor, exact: Tensor) -> Tensor:
    """Returns one for each request."""
    return (logprobs - exact).abs().mean(1)
