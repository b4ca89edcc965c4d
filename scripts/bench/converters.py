"""Writes a checkpoint and its adapters as GGUF in 16 bits, with the converters in llama.cpp's source."""

import logging
import runpy
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from scripts.bench import llama_build


def convert(
    model: Path, adapters: Sequence[Path], out: Path, model_flags: Sequence[str] = ()
) -> tuple[Path, list[Path]]:
    """Returns the model's file and each adapter's. Those that exist are kept."""
    source = llama_build.built(llama_build.SOURCE)
    base_file = out / "F16.gguf"
    adapter_files = [out / f"{adapter.name}.gguf" for adapter in adapters]
    commands = {base_file: [source / "convert_hf_to_gguf.py", model, *model_flags]}
    for adapter, file in zip(adapters, adapter_files, strict=True):
        commands[file] = [source / "convert_lora_to_gguf.py", adapter, "--base", model]

    # The converters import their own version of the gguf package, so they share a process that has no other.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        for file, command in commands.items():
            if not file.exists():
                process.submit(_run_converter, [str(word) for word in command], file).result()
    return base_file, adapter_files


def _run_converter(command: list[str], file: Path) -> None:
    script = command[0]
    unfinished = file.with_suffix(".part")
    logging.disable(logging.WARNING)  # They log each tensor.
    source = Path(script).parent
    if str(source) not in sys.path:
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        _forget_gguf()
    # The converter would join pairs of Qwen3.5's projections, and llama.cpp then refuses any adapter for them.
    import_module("conversion.qwen").Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    sys.argv = [*command, "--outtype", "f16", "--outfile", str(unfinished)]
    runpy.run_path(script, run_name="__main__")
    unfinished.rename(file)


def _forget_gguf() -> None:
    """A spawned process imports its parent's main module, and with it the installed package."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "gguf":
            del sys.modules[name]
