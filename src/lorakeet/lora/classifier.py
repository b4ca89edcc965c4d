"""The head of a classifier or a reward model, which PEFT's SEQ_CLS saves whole beside its LoRA."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from lorakeet.common.adapter_files import MODEL_CONFIG
from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.formats import SavedAdapter
from lorakeet.lora.tensors import check_shape, check_storage, row_count

HEAD_KEY = re.compile(r"(base_model\.model\.)?score\.(modules_to_save\.(\w+\.)?)?weight")
UNTRAINED_HEAD_KEY = re.compile(r"(base_model\.model\.)?score\.original_module\.weight")  # PEFT never runs it.
MAX_LABELS = 4096


class HeadSettings(BaseModel):
    """What a classifier's config.json says of its head. Its other fields repeat the base model's."""

    id2label: dict[int, Annotated[str, Field(max_length=1000)] | int] | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    pad_token_id: int | None = None


@dataclass(frozen=True)
class Classifier:
    weight: Tensor  # [labels, hidden]
    labels: tuple[str, ...]
    problem_type: str | None
    pad_token_id: int | None  # The head reads the last token that is not this one.

    def describe(self) -> str:
        """Returns all that a digest covers, besides the weight."""
        return repr((self.labels, self.problem_type, self.pad_token_id))

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.weight.float().T

    def probabilities(self, logits: Tensor) -> Tensor:
        """As transformers' pipeline does, this leaves a regression's outputs as they are."""
        if self.problem_type == "regression":
            return logits
        if self.problem_type == "multi_label_classification" or len(self.labels) == 1:
            return logits.sigmoid()
        return logits.softmax(1)


def split_off_classifier(saved: SavedAdapter, spec: ModelSpec) -> tuple[Classifier | None, Mapping[str, Tensor]]:
    """Returns the adapter's head, if it is a classifier, and its other tensors."""
    if not saved.config.classifies:
        return None, saved.tensors
    if not spec.architecture.causal:
        raise UnsupportedAdapterError("a classification head is served only on a causal model")
    keys = [key for key in saved.tensors if HEAD_KEY.fullmatch(key)]
    if len(keys) != 1:
        raise AdapterError(f"it needs one classification head, as score.weight, and its weights file has {len(keys)}")

    weight = saved.tensors[keys[0]]
    check_storage(keys[0], weight)
    count = row_count(weight)
    check_shape("score.weight", weight, (count, spec.architecture.hidden_size))
    if count > MAX_LABELS:
        raise AdapterError(f"its classification head has {count} labels, past the limit of {MAX_LABELS}")

    settings = _read_settings(saved.head_settings)
    pad_token_id = settings.pad_token_id if "pad_token_id" in settings.model_fields_set else spec.pad_token_id
    classifier = Classifier(weight, _labels(settings, count), settings.problem_type, pad_token_id)
    others = {key: tensor for key, tensor in saved.tensors.items() if not _is_of_head(key)}
    return classifier, others


def _is_of_head(key: str) -> bool:
    return bool(HEAD_KEY.fullmatch(key) or UNTRAINED_HEAD_KEY.fullmatch(key))


def _read_settings(fields: Mapping[str, Any]) -> HeadSettings:
    labels = fields.get("id2label")
    if isinstance(labels, dict) and len(labels) > MAX_LABELS:  # pydantic would describe every wrong entry.
        raise AdapterError(f"id2label has {len(labels)} labels, past the limit of {MAX_LABELS}")
    try:
        return HeadSettings.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise AdapterError(f"{problem['loc'][0]} in {MODEL_CONFIG} is wrong: {problem['msg']}") from error


def _labels(settings: HeadSettings, count: int) -> tuple[str, ...]:
    if settings.id2label is None:
        return tuple(f"LABEL_{index}" for index in range(count))
    if sorted(settings.id2label) != list(range(count)):
        raise AdapterError(
            f"its classification head has {count} labels, but id2label in {MODEL_CONFIG} has the ids "
            f"{quoted(sorted(settings.id2label))}"
        )
    labels = tuple(str(settings.id2label[index]) for index in range(count))
    if not all(label.isprintable() for label in labels):
        raise AdapterError(f"a label in {MODEL_CONFIG} has a character that cannot be printed")
    return labels
