"""PEFT's adapter_config.json, which Unsloth, Axolotl and most other trainers write too."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.lora.config.adapter_config import AdapterConfig
from lorakeet.lora.config.experts import ExpertHints
from lorakeet.lora.config.trainer_config import Flag, Number, Text, TrainerConfig, is_set
from lorakeet.models.names import EMBEDDING

DEFAULT_ALPHA = 8
TOKEN_TASKS = ("TOKEN_CLS", "QUESTION_ANS")
UNSUPPORTED_FIELDS = {
    "layer_replication": "it repeats the base model's layers",
    "use_qalora": "QA-LoRA pools its inputs by quantization group",
    "use_bdlora": "BD-LoRA has block-diagonal factors",
    "arrow_config": "Arrow routes each token among several adapters",
    "enable_lora": "it uses the merged layers of early PEFT",
}
CHANGED_BASE_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
HOW_TO_CONVERT = (
    "Convert it to plain LoRA with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...) "
    "where the method allows that, or else merge it with merge_and_unload() and serve the result as the model"
)

TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]


class PeftConfig(TrainerConfig):
    redundant_fields: ClassVar = {
        # This has been checked.
        "peft_type",
        # These say which tensors exist, which the tensors say better.
        "bias",
        "exclude_modules",
        "layers_pattern",
        "layers_to_transform",
        "modules_to_tie",
        "target_modules",
        "target_modules_to_tie",
        # These steer training or loading.
        "astra_config",
        "corda_config",
        "eva_config",
        "fan_in_fan_out",
        "inference_mode",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_config",
        "megatron_core",
        "merge_weights",
        "monteclora_config",
        "qalora_group_size",
        "revision",
        "runtime_config",
        "velora_config",
    }

    r: Annotated[Number, Field(ge=1, multiple_of=1)] | None = Field(None, description="a positive whole number")
    lora_alpha: Number = DEFAULT_ALPHA
    rank_pattern: dict[str, Number] = Field({}, description="an object of finite numbers")
    alpha_pattern: dict[str, Number] = Field({}, description="an object of finite numbers")
    use_rslora: Flag = False
    use_dora: Flag = False
    lora_bias: Flag = False
    ensure_weight_tying: Flag = False
    modules_to_save: list[Any] = Field([], description="a list of names")
    trainable_token_indices: dict[str, TokenIds] = Field({}, description="a list of token ids")
    alora_invocation_tokens: TokenIds = Field([], description="a list of token ids")
    base_model_name_or_path: Text = ""
    init_lora_weights: Any = True
    peft_version: Any = None
    task_type: Any = None
    # ExpertHints reads these.
    target_parameters: Annotated[list[str], Field(fail_fast=True)] = Field([], description="a list of names")
    auto_mapping: Any = None
    lora_B_layout: Any = None
    unsloth_fused_expert_lora: Any = None
    unsloth_fixed: Any = None

    @classmethod
    def refuse_unsupported(cls, fields: Mapping[str, Any]) -> None:
        method = fields.get("peft_type") or "LORA"
        if not isinstance(method, str) or method.upper() != "LORA":
            raise UnsupportedAdapterError(f"its peft_type is {quoted(method)}, and only LORA is served")
        task = fields.get("task_type")
        if task in TOKEN_TASKS:
            raise UnsupportedAdapterError(f"its task_type is {task}, whose head scores every token; SEQ_CLS is served")
        for name, reason in UNSUPPORTED_FIELDS.items():
            if is_set(fields.get(name)):
                raise UnsupportedAdapterError(f"{name} is not supported: {reason}")

        init = fields.get("init_lora_weights")
        if isinstance(init, str) and init.lower().startswith(CHANGED_BASE_INITS):
            raise _changed_base(f"init_lora_weights={quoted(init)}")
        if "kasa_config" in fields:
            raise _changed_base("kasa_config")
        if "alpha" in fields and "lora_alpha" not in fields:
            raise AdapterError(
                "adapter_config.json has alpha but no lora_alpha, which is the name PEFT reads; rename it"
            )

    def meaning(self) -> AdapterConfig:
        return AdapterConfig(
            rank=None if self.r is None else int(self.r),
            alpha=self.lora_alpha,
            rank_pattern=self.rank_pattern,
            alpha_pattern=self.alpha_pattern,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
            lora_bias=self.lora_bias,
            ensure_weight_tying=self.ensure_weight_tying,
            classifies=self.task_type == "SEQ_CLS" or (self.task_type is None and "score" in self.modules_to_save),
            is_early_peft=self.peft_version is None,
            modules_to_save=[str(name) for name in self.modules_to_save],
            trainable_tokens=self.trainable_token_indices,
            invocation_tokens=tuple(self.alora_invocation_tokens),
            experts=ExpertHints.read({name: value for name, value in self if value is not None}),
            base_model=self.base_model_name_or_path,
            warnings=self._warnings(),
        )

    def _warnings(self) -> list[str]:
        warnings = []
        init = self.init_lora_weights
        if isinstance(init, str) and init.lower() not in PLAIN_INITS:
            warnings.append(f"init_lora_weights={quoted(init)} is unknown, and taken to leave the base model unchanged")
        if "lora_alpha" not in self.model_fields_set:
            warnings.append(f"adapter_config.json has no lora_alpha, so PEFT's {DEFAULT_ALPHA} is used")
        return warnings

    @field_validator("trainable_token_indices", mode="before")
    @classmethod
    def _a_plain_list_is_the_embeddings(cls, indices: Any) -> Any:
        if not indices:
            return {}
        return indices if isinstance(indices, dict) else {EMBEDDING: indices}

    @field_validator("alora_invocation_tokens", mode="before")
    @classmethod
    def _false_is_no_tokens(cls, tokens: Any) -> Any:
        return tokens or []


def _changed_base(cause: str) -> UnsupportedAdapterError:
    return UnsupportedAdapterError(f"{cause} means that it was trained on a changed base model. {HOW_TO_CONVERT}")
