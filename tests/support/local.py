"""Log-probabilities from an executor in this process, which starts far sooner than a server."""

from dataclasses import replace

import torch

from lorakeet.executor.process.options import RunnerOptions
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import tiny

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SMALL = RunnerOptions(max_context=64, max_batch_tokens=64, kv_memory=1 << 20, adapter_memory=1 << 20)
TOKENS = tiny.prompt(50)


def score(model, adapter=None, tokens=TOKENS, kernels="auto", load_format="auto", dtype="float32", **options):
    """Of each token but the first, in three chunks."""
    spec = ModelSpec.from_pretrained(model, load_format)
    executor = LocalExecutor(spec, kernels, DEVICE, dtype, replace(SMALL, **options))
    slot, scores = executor.install(adapter) if adapter else 0, []
    executor.admit([Admission(0, tokens, len(tokens), Sampling())], len(tokens))
    for start, count in ((0, 5), (5, 1), (6, len(tokens) - 7)):
        scores += (
            executor.runner.execute(Plan(0, 0, chunks=[Chunk(slot, 0, start, count, count, 0)])).result().scores[0]
        )
    return torch.tensor([entry.logprob for entry in scores])


def expected(oracle, tokens=TOKENS):
    return tiny.logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]


def assert_serves(model, oracle_folder, tmp_path, targets=tiny.PROJECTIONS, **options):
    """With and without an adapter, where the oracle is transformers on `oracle_folder`."""
    adapter = tiny.save_adapter(oracle_folder, tmp_path / "adapter", target_modules=targets, use_dora=True)
    for folder in (None, adapter):
        error = score(model, folder, **options) - expected(tiny.load_peft(oracle_folder, folder))
        assert error.abs().max() < 2e-3
