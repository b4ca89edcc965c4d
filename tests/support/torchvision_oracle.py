"""transformers' image processor needs torchvision. It is installed apart, so that servers in tests run without it."""

import sys
from pathlib import Path

import torch


def make_importable():
    if (folder := Path(sys.prefix) / "oracles").exists():
        sys.path.append(str(folder))
        if torch.version.cuda is None:
            # PyPI's build cannot load its operators into a CPU-only torch, yet insists that these exist.
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
