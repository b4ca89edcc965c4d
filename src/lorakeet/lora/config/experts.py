"""What an adapter_config.json says of how the tensors of its experts are laid out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.models.names import module_name

B_LAYOUT = "lora_B_layout"
UNSLOTH_RECORD = "unsloth_fused_expert_lora"
UNSLOTH_FIXED = "unsloth_fixed"
RELEASE = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})")
FIRST_UNTRANSPOSED_PEFT = (0, 19, 1)


@dataclass(frozen=True, kw_only=True)
class ExpertHints:
    target_parameters: frozenset[str] = frozenset()
    peft_version: str | None = None
    b_layout: Any = None
    b_layouts: Mapping[str, Any] = field(default_factory=dict)  # by a parameter's name, or by the end of it
    unsloth_fixed: bool = False

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "ExpertHints":
        """Unsloth's marks stand in the config itself, or in its auto_mapping."""
        auto_mapping = fields.get("auto_mapping")
        marks = {**auto_mapping, **fields} if isinstance(auto_mapping, dict) else fields
        record = _object(marks, UNSLOTH_RECORD)
        parameters = _object(record, "parameters")
        layouts = {name: _object(parameters, name).get(B_LAYOUT) for name in parameters}
        version = fields.get("peft_version")
        return cls(
            target_parameters=frozenset(fields.get("target_parameters", ())),
            peft_version=None if version is None else str(version),
            b_layout=marks.get(B_LAYOUT, record.get(B_LAYOUT)),
            b_layouts={name: layout for name, layout in layouts.items() if layout is not None},
            unsloth_fixed=bool(marks.get(UNSLOTH_FIXED)),
        )

    @property
    def never_transposes(self) -> bool:
        release = RELEASE.match(self.peft_version or "")
        return release is not None and tuple(map(int, release.groups())) >= FIRST_UNTRANSPOSED_PEFT

    @property
    def names_its_writer(self) -> bool:
        return self.peft_version is not None or self.unsloth_fixed or self.b_layout is not None or bool(self.b_layouts)

    def targets(self, parameter: str) -> bool:
        return not self.target_parameters.isdisjoint(_endings(parameter))

    def b_layout_of(self, parameter: str) -> Any:
        """The most exact name wins."""
        names = [f"base_model.model.{parameter}", *_endings(parameter), module_name(parameter)]
        return next((self.b_layouts[name] for name in names if name in self.b_layouts), self.b_layout)


def _endings(path: str) -> list[str]:
    """The names by which PEFT's target_parameters may mean a path, longest first."""
    segments = path.split(".")
    return [".".join(segments[first:]) for first in range(len(segments))]


def _object(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = fields.get(name)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise AdapterError(f"{quoted(name)} in adapter_config.json must be an object, not {quoted(value)}")
    return value
