"""Oracles that are installed apart, without their dependencies, so that servers in tests run without them."""

import sys
from pathlib import Path
from unittest import mock

import torch


def make_importable():
    if (folder := Path(sys.prefix) / "oracles").exists():
        sys.path.append(str(folder))
        if torch.version.cuda is None:
            # PyPI's torchvision cannot load its operators into a CPU-only torch, yet insists that these exist.
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
        sys.modules["speculators.train.data"] = mock.Mock()  # Its models import a type from there, and no more.
