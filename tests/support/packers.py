"""The quantizers and packers of AutoAWQ and GPTQModel, which write the fixtures of their formats.

Neither package can be imported whole: AutoAWQ needs transformers 4, and GPTQModel a newer torch, and it patches other
libraries. So they are installed without their dependencies, where PEFT does not find them, and their `__init__` is
not run. Stand-ins replace only what rounding and packing never call.
"""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import regex

FOLDER = Path(sys.prefix) / "packers"
PACKAGES = ("awq", "gptqmodel")
BARE_PACKAGES = (*PACKAGES, "gptqmodel.looper", "gptqmodel.models")
STAND_INS = (
    *("awq.quantize.scale", "awq.utils.calib_data", "awq.modules.triton.gemm"),
    *("device_smi", "logbar", "threadpoolctl"),
)

_hidden = {}


@contextmanager
def importable():
    """Their modules are in sys.modules only during the block."""
    if not _hidden:
        _hidden.update({name: _bare_package(name) for name in BARE_PACKAGES})
        _hidden.update({name: mock.MagicMock(__name__=name) for name in STAND_INS})
        _hidden["pcre"] = SimpleNamespace(**vars(regex), Flag=regex)  # It reads the same patterns.
    added = _hidden.keys() - sys.modules.keys()
    for name, module in _hidden.items():
        sys.modules.setdefault(name, module)
    try:
        yield
    finally:
        for name in list(sys.modules):
            if name in added or name.partition(".")[0] in PACKAGES:
                _hidden[name] = sys.modules.pop(name)


def _bare_package(name):
    package = ModuleType(name)
    package.__path__ = [str(FOLDER.joinpath(*name.split(".")))]
    package.DEBUG_ON = False  # GPTQModel's modules import this from their package.
    return package
