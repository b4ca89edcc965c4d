"""The GGUF files that the benchmarks open. Each is written on first use, and kept."""

import subprocess
from pathlib import Path

from lorakeet.loading.spec import ModelSpec
from scripts.bench import llama_build, to_gguf

UNQUANTIZED = "F16"
KINDS = ("Q4_K_M", "Q4_0", "Q8_0")


def base_file(spec: ModelSpec, folder: Path, kind: str) -> Path:
    """Returns folder/KIND.gguf. llama-quantize makes the quantized kinds, as it does the files that people download."""
    file = folder / f"{kind}.gguf"
    if file.exists():
        return file
    if kind == UNQUANTIZED:
        folder.mkdir(parents=True, exist_ok=True)
        to_gguf.write_base(spec, file)
    else:
        _quantize(base_file(spec, folder, UNQUANTIZED), file, kind)
    return file


def adapter_files(spec: ModelSpec, adapters: Path, count: int) -> list[Path]:
    """Returns a file for each of the first `count` adapters of a folder. They lie beside that folder."""
    files = [adapters.parent / f"a{index}.gguf" for index in range(count)]
    for file in files:
        if not file.exists():
            to_gguf.write_adapter(spec, adapters / file.stem, file)
    return files


def _quantize(source: Path, file: Path, kind: str) -> None:
    unfinished = file.with_suffix(".part")
    command = [llama_build.built(llama_build.QUANTIZE), source, unfinished, kind]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"llama-quantize could not make {file}:\n{result.stdout}")
    unfinished.rename(file)
