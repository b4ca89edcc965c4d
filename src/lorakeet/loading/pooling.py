"""The pooling that sentence-transformers' files ask for, beside a base model or an adapter."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakeet.common.adapter_files import MODULES, POOLING_CONFIG
from lorakeet.common.errors import first_line, quoted
from lorakeet.common.text_files import read_text_file

SERVED_MODES = ("mean", "lasttoken")
# Before `pooling_mode`, each mode had a flag of its own.
MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# A request says for itself whether its vectors are normalised.
SERVED_MODULES = ("Transformer", "Pooling", "Normalize")


@dataclass(frozen=True)
class SavedPooling:
    """Nothing here stops a model or an adapter from generating. What cannot be served only refuses Embed."""

    mode: str | None = None
    obstacle: str | None = None  # why no pooling would give the vectors that it was trained for

    def refusal(self, request_has_pooling: bool) -> str | None:
        if self.obstacle:
            return self.obstacle
        if request_has_pooling or self.mode is None or self.mode in SERVED_MODES:
            return None
        return (
            f"its pooling mode is {quoted(self.mode)}, and only {' and '.join(SERVED_MODES)} are served; "
            "a request may set its own pooling"
        )


def read_model_pooling(folder: Path) -> SavedPooling | None:
    try:
        texts = {name: read_text_file(folder / name) for name in (MODULES, POOLING_CONFIG) if (folder / name).exists()}
    except (OSError, ValueError) as error:
        return SavedPooling(obstacle=f"its pooling files cannot be read: {first_line(error)}")
    return parse_pooling(texts.get(MODULES), texts.get(POOLING_CONFIG))


def parse_pooling(modules: str | None, pooling_config: str | None) -> SavedPooling | None:
    """Takes the texts of the two files, or None for one that is absent."""
    if modules is None and pooling_config is None:
        return None
    try:
        obstacle = _unserved_module(json.loads(modules or "[]"), has_pooling_config=pooling_config is not None)
        mode = None if pooling_config is None else _mode(json.loads(pooling_config))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        return SavedPooling(obstacle=f"its {MODULES} or {POOLING_CONFIG} is malformed: {first_line(error)}")
    return SavedPooling(mode, obstacle)


def _unserved_module(modules: Any, has_pooling_config: bool) -> str | None:
    for module in modules:
        kind = module["type"].rpartition(".")[2]
        if kind not in SERVED_MODULES:
            return f"its {MODULES} has a {quoted(kind)} module, which is not served"
        if kind == "Pooling" and not has_pooling_config:
            return f"its {MODULES} has a Pooling module at {quoted(module.get('path'))}, but it has no {POOLING_CONFIG}"
    return None


def _mode(config: Any) -> str:
    """Several modes mean their vectors joined end to end."""
    stated = config.get("pooling_mode")
    if isinstance(stated, str):
        return stated.lower()
    modes = stated or [mode for flag, mode in MODES_BY_FLAG.items() if config.get(flag)]
    return "+".join(modes) or "mean"
