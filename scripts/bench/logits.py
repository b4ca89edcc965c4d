"""Each engine's logits, over the whole vocabulary, after every token of a text."""

import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.process.options import RunnerOptions
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from scripts.bench import llama_build, to_gguf
from scripts.bench.native import compile_source
from scripts.bench.steps import LocalExecutor

Logits = Callable[[list[int]], Tensor]
"""From n token ids to float32 logits of shape [n, vocabulary]."""


def of_lorakeet(model: Path, dtype: str = "auto") -> Logits:
    """Has an executor score the tokens as a prompt, and keeps what its head returns, of which a reply has only part."""
    spec = ModelSpec.from_pretrained(model)
    executor = LocalExecutor(spec, "auto", "cpu", spec.serving_dtype(dtype), RunnerOptions())
    head = executor.runner.model.head
    kept = []

    def keeping_head(*arguments: object) -> Tensor:
        logits = head(*arguments)
        kept.append(logits.clone())
        return logits

    executor.runner.model.head = keeping_head

    def run(tokens: list[int]) -> Tensor:
        prompt = [*tokens, 0]  # The head runs only for tokens that have another after them.
        executor.admit([Admission(0, prompt, len(prompt), Sampling())], len(prompt))
        kept.clear()
        chunk = Chunk(slot=0, row=0, start=0, count=len(tokens), scored=len(tokens), samples=0)
        executor.runner.execute(Plan(0, 0, chunks=[chunk]))
        return torch.cat(kept)

    return run


def of_transformers(spec: ModelSpec, dtype: torch.dtype, gguf_file: Path | None = None) -> Logits:
    """Runs the checkpoint, or the exactly widened weights of a GGUF file made from it. It loads on first use."""

    @cache
    def load() -> torch.nn.Module:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=dtype)
        if gguf_file:
            to_gguf.read_into(model, spec, gguf_file)
        return model

    @torch.no_grad()
    def run(tokens: list[int]) -> Tensor:
        return load()(torch.tensor([tokens])).logits[0].float()

    return run


def of_llama_cpp(file: Path) -> Logits:
    """llama.cpp's server gives no logits for a prompt, so a small program asks its library."""

    def run(tokens: list[int]) -> Tensor:
        command = [_llama_program(), file, str(torch.get_num_threads()), *map(str, tokens)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return torch.tensor(np.frombuffer(output, np.float32)).view(len(tokens), -1)

    return run


@cache
def _llama_program() -> Path:
    source = llama_build.built(llama_build.SOURCE)
    libraries = llama_build.built(llama_build.LIBRARY).parent.resolve()
    includes = [f"-I{source / 'include'}", f"-I{source / 'ggml/include'}"]
    return compile_source("llama_logits", [*includes, f"-L{libraries}", "-lllama", f"-Wl,-rpath,{libraries}"])
