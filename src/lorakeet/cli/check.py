"""`lorakeet adapters check`: reads an adapter as a server would, and can measure it against PEFT."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lorakeet.cli import launch
from lorakeet.clients import AsyncClient
from lorakeet.common.adapter_files import NEW_EMBEDDINGS
from lorakeet.common.errors import AdapterError, LorakeetError, first_line
from lorakeet.common.sizes import exact_size
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.assemble import Contents
from lorakeet.lora.files import Files, find_files, read_tensors
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.adapter_dirs import operator_folder
from lorakeet.scheduler.adapters.reader import AdapterReader, Parsed
from lorakeet.scheduler.text.tokenizer import Tokenizers

PROBE = "A lighthouse keeper counted 314 ships last winter, and wrote each name in a small green book."


def check_adapter(source: str, model: str, dtype: str, against_peft: bool) -> Iterator[str]:
    spec = ModelSpec.from_pretrained(model)
    reader, folder = (
        AdapterReader(plan_shards(spec), spec.serving_dtype(dtype), Tokenizers(spec)),
        operator_folder(source),
    )
    try:
        parsed = reader.parse(files := find_files(folder))
        summary = reader.pack(parsed)[0].summary
    except (AdapterError, OSError) as error:
        raise AdapterError(f"a server would refuse {source}: {error}") from error
    yield from _describe(parsed.contents, spec)
    yield f"largest rank: {summary.rank}"
    yield f"size: {exact_size(summary.size)} as {spec.serving_dtype(dtype)}"
    yield f"digest: {summary.digest}"
    yield from (f"warning: {warning}" for warning in summary.warnings)
    if against_peft:
        yield _compare(spec, folder, files, parsed, "float32" if dtype == "auto" else dtype)


def _describe(contents: Contents, spec: ModelSpec) -> Iterator[str]:
    """Modules that differ only in their layer share a line."""
    groups: defaultdict[tuple[str, str], int] = defaultdict(int)
    for name, lora in contents.loras.items():
        extras = ", DoRA" * (lora.magnitude is not None) + ", bias" * (lora.bias is not None)
        groups[re.sub(r"\d+", "*", name), f"rank {lora.rank}, scale {lora.scaling:.4g}{extras}"] += 1
    for name, parameter in contents.replaced:
        groups[re.sub(r"\d+", "*", name), f"saved {parameter}"] += 1
    for name, rows in contents.rows.items():
        groups[name, f"{len(rows)} token rows"] += 1
    yield "modules:"
    for (name, change), count in sorted(groups.items()):
        yield f"  {name}: {change}" + (f" ({count} of {spec.layers} layers)" if "*" in name else "")
    if contents.vocab_size > spec.vocab_size:
        yield f"added tokens: {contents.vocab_size - spec.vocab_size}"
    if contents.invocation_tokens:
        yield f"aLoRA invocation: {list(contents.invocation_tokens)}"


def _compare(spec: ModelSpec, folder: Path, files: Files, parsed: Parsed, dtype: str) -> str:
    contents = parsed.contents
    text = parsed.tokenizer.vocabulary.encode(PROBE, special=True)
    changed = sorted({contents.vocab_size - 1, *(token for rows in contents.rows.values() for token in [*rows][:4])})
    tokens = [*text[:4], *contents.invocation_tokens, *changed, *text[4:]][: spec.max_positions]
    expected, base = _peft_logprobs(spec, folder, files, contents.vocab_size, tokens)
    served: list[float] = []

    async def score(address: str) -> None:
        async with AsyncClient(address) as client:
            async for response in client.generate(tokens, adapter="checked", max_tokens=0, prompt_logprobs=True):
                served.extend(entry.logprob for entry in response.prompt_logprobs)

    logging.getLogger("lorakeet").setLevel(logging.ERROR)
    settings = {"model": spec.name, "listen": "127.0.0.1:0", "adapters": {"checked": str(folder)}, "dtype": dtype}
    launch.serve(settings, "auto", "auto", score)
    difference = (torch.tensor(served) - expected).abs()
    return (
        f"difference from PEFT in log-probabilities, over {len(served)} tokens in {dtype}: "
        f"largest {difference.max():.2e}, mean {difference.mean():.2e} "
        f"(the adapter itself moves them by up to {(expected - base).abs().max():.2e})"
    )


@torch.no_grad()
def _peft_logprobs(
    spec: ModelSpec, folder: Path, files: Files, vocab_size: int, tokens: list[int]
) -> list[torch.Tensor]:
    """With the adapter, and without."""
    try:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar
    except ImportError as error:
        raise LorakeetError("--against-peft needs the extra lorakeet[peft]") from error

    def logprobs(model: Any) -> torch.Tensor:
        scores: torch.Tensor = model(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        return scores[range(len(tokens) - 1), tokens[1:]]

    disable_progress_bar()
    added = read_tensors(files, NEW_EMBEDDINGS)
    model: Any = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=torch.float32)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    if "output_embeddings" in added:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, table in (("input_embeddings", model.get_input_embeddings()), ("output_embeddings", model.lm_head)):
        if name in added:
            table.weight[spec.vocab_size : spec.vocab_size + len(added[name])] = added[name]
    base = logprobs(model)
    try:
        return [logprobs(PeftModel.from_pretrained(model, str(folder))), base]
    except Exception as error:  # PEFT raises many kinds.
        raise LorakeetError(f"PEFT cannot load this adapter, so nothing was compared: {first_line(error)}") from error
