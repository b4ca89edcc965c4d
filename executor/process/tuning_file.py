"""The file of tile sizes that `make gpu-check` writes and an executor reads. It has a TOML table for each card:

["NVIDIA H100 80GB HBM3".lora]
some_size = 64
"""

import json
import logging
import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lorakeet.common.errors import StartupError, first_line, quoted
from lorakeet.common.text_files import read_text_file
from lorakeet.kernels.gpu.tuning import Tuning, describe_sizes

log = logging.getLogger(__name__)

REMEDY = "Mend it, or remove it and run `make gpu-check ARGS='--only tune'`."

Cards = dict[str, dict[str, Any]]  # by card and kernel, a table of sizes


def default_path() -> Path:
    # Unlike Path.home, this does not raise for a user who has no home.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "lorakeet", "tuning.toml")


def card_name(device: torch.device) -> str:
    """Returns the name under which the file keeps a device's sizes."""
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    return "cpu"


def load_tuning(chosen_path: Path | None, card: str) -> Tuning:
    """Returns a card's sizes from the file of --tuning, or else from the default file if there is one."""
    path = chosen_path or default_path()
    if chosen_path is None and not os.access(path, os.F_OK):
        log.info("Tile sizes: the defaults, since there is no %s.", path)
        return Tuning()

    cards = read_cards(path)
    if card not in cards:
        others = ", ".join(map(quoted, cards)) or "no card"
        log.warning("Tile sizes: the defaults, since %s is for %s and not for %s.", path, others, quoted(card))
        return Tuning()

    tuning = Tuning.from_tables(cards[card])
    described = "; ".join(f"{kernel} {describe_sizes(sizes)}" for kernel, sizes in vars(tuning).items())
    log.info("Tile sizes for %s, from %s: %s.", quoted(card), path, described)
    return tuning


def read_cards(path: Path) -> Cards:
    """Checks every card's tables, so that a fault shows on whichever host first reads a shared file."""
    try:
        cards = tomllib.loads(read_text_file(path))
    except (OSError, ValueError) as error:
        raise StartupError(f"the tuning file {path} cannot be read as TOML: {first_line(error)}. {REMEDY}") from error
    for card, tables in cards.items():
        try:
            _check_card(card, tables)
        except ValueError as error:
            raise StartupError(f"the tuning file {path} is wrong at {quoted(card)}: {error}. {REMEDY}") from error
    return cards


def save_sizes(path: Path, card: str, kernel: str, sizes: Any) -> None:
    """Sets one kernel's sizes for one card, and keeps the file's other tables."""
    cards = read_cards(path) if path.exists() else {}
    cards.setdefault(card, {})[kernel] = asdict(sizes)

    lines = ["# Tile sizes from `make gpu-check`."]
    for name, tables in cards.items():
        for table_name, table in tables.items():
            lines += ["", f"[{json.dumps(name, ensure_ascii=False)}.{table_name}]"]
            lines += [f"{key} = {value}" for key, value in table.items()]

    # An executor that starts meanwhile must not find half a file.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    draft.replace(path)


def _check_card(card: str, tables: object) -> None:
    if not isinstance(tables, Mapping) or card in vars(Tuning()):
        raise ValueError('a table is named by a card and a kernel, as in ["NVIDIA H200".lora]')
    Tuning.from_tables(tables)
