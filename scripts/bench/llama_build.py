"""llama.cpp's programs, libraries and source, built for this processor on first use."""

import os
import subprocess
import sys
from pathlib import Path

from scripts.bench.tenants import WORK

SERVER = "bin/llama-server"
QUANTIZE = "bin/llama-quantize"
LIBRARY = "bin/libllama.so"
SOURCE = "source/vendor/llama.cpp"


def built(part: str) -> Path:
    """Returns the path of one of the parts above."""
    folder = WORK / "llama.cpp"
    if not (folder / SERVER).exists() or not (folder / part).exists():
        script = Path(__file__).with_name("build_llama_cpp.sh")
        subprocess.run([script, folder], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return folder / part
