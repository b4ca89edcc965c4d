"""What an adapter's config means, whichever trainer wrote it."""

import math
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from lorakeet.common.errors import AdapterError
from lorakeet.common.sandbox import Sandbox, SandboxError, first_matches
from lorakeet.lora.config.experts import ExpertHints

# A literal module path, perhaps anchored or after a wildcard, cannot backtrack for long.
HARMLESS_PATTERN = re.compile(r"\^?(\.\*)?(\w|\\?\.){1,200}\$?")
MAX_PATTERNS_IN_PROCESS = 32


class Scale(NamedTuple):
    alpha: float
    scaling: float  # what multiplies B A x


@dataclass(kw_only=True)
class AdapterConfig:
    rank: int | None = None
    alpha: float = 0
    fixed_scaling: float | None = None  # Some trainers give the scaling itself, in place of a rank and an alpha.
    scale_field: str = "lora_alpha or alpha_pattern"  # where the trainer keeps the scale, for messages
    format_1_scaling: float | None = None  # what the first release took the scaling to be, where it was wrong
    rank_pattern: Mapping[str, float] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    classifies: bool = False  # It has a classification head of its own.
    is_early_peft: bool = False  # It was saved before version 0.18, the first that records its version.
    modules_to_save: list[str] = field(default_factory=list)
    trainable_tokens: Mapping[str, list[int]] = field(default_factory=dict)  # by the end of a module's name
    invocation_tokens: tuple[int, ...] = ()
    experts: ExpertHints = field(default_factory=ExpertHints)
    base_model: str = ""
    warnings: list[str] = field(default_factory=list)

    def scales(self, ranks: Mapping[str, int]) -> dict[str, Scale]:
        """The scale of each module path, given the rank of its tensors."""
        if self.fixed_scaling is not None:
            return {path: Scale(self.fixed_scaling * rank, self.fixed_scaling) for path, rank in ranks.items()}

        targets = {path: self._target_name(path) for path in ranks}
        configured_ranks = _look_up("rank_pattern", self.rank_pattern, list(targets.values()))
        alphas = _look_up("alpha_pattern", self.alpha_pattern, list(targets.values()))
        scales = {}
        for path, rank in ranks.items():
            configured_rank = configured_ranks.get(targets[path], self.rank)
            if configured_rank is not None and configured_rank != rank:
                raise AdapterError(
                    f"the tensors of {path} have rank {rank}, but adapter_config.json gives r={configured_rank}, "
                    "so its scale is unknown; correct r or rank_pattern"
                )
            alpha = alphas.get(targets[path], self.alpha)
            divisor = math.sqrt(rank) if self.use_rslora else rank
            scales[path] = Scale(alpha, alpha / divisor)
        return scales

    def saves(self, path: str) -> bool:
        """Whether `modules_to_save` names this module, or one that contains it."""
        return any(f".{name}." in f".{path}." for name in self.modules_to_save)

    def _target_name(self, path: str) -> str:
        """Where PEFT adapted a module's weight as a parameter, its patterns saw that parameter's name."""
        weight = f"{path}.weight"
        return weight if self.experts.targets(weight) else path


def _look_up(name: str, values: Mapping[str, float], paths: list[str]) -> dict[str, float]:
    """The value of the first pattern that matches each path, for the paths that have one."""
    matches = _match(name, list(values), paths)
    return {path: values[pattern] for path, pattern in zip(paths, matches, strict=True) if pattern is not None}


def _match(name: str, patterns: list[str], paths: list[str]) -> list[str | None]:
    if len(patterns) <= MAX_PATTERNS_IN_PROCESS and all(HARMLESS_PATTERN.fullmatch(pattern) for pattern in patterns):
        return first_matches(patterns, paths)
    with closing(Sandbox()) as sandbox:
        try:
            matches: list[str | None] = sandbox.call("first_matches", patterns=patterns, paths=paths)
        except SandboxError as error:
            raise AdapterError(f"a regex in {name} cannot be matched: {error}") from error
    return matches
