"""Oracles that are installed apart, without their dependencies, so that servers in tests run without them."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

# TRL and what it needs, for the path of a trainer's own process
TRAINERS = Path(sys.prefix) / "trainers"


def make_importable():
    if (folder := Path(sys.prefix) / "oracles").exists():
        sys.path.append(str(folder))
        if torch.version.cuda is None:
            # PyPI's torchvision cannot load its operators into a CPU-only torch, yet insists that these exist.
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
        sys.modules["speculators.train.data"] = mock.Mock()  # Its models import a type from there, and no more.
        _import_bitsandbytes()


def _import_bitsandbytes():
    """Without the package `kernels`, with which it would fetch code from the Hub, and without its slow compiling."""
    sys.modules["kernels"] = None
    with suppress(ModuleNotFoundError), mock.patch.object(torch, "compile", lambda function, **_: function):
        importlib.import_module("bitsandbytes")
    del sys.modules["kernels"]
