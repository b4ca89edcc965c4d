"""mlx-lm's adapter_config.json, which holds all the arguments of the training run."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, TypeAdapter, ValidationError

from lorakeet.common.errors import UnsupportedAdapterError, quoted
from lorakeet.lora.config.adapter_config import AdapterConfig
from lorakeet.lora.config.trainer_config import Flag, Number, Text, TrainerConfig, wrong_value

KNOWN_PARAMETERS = {"scale", "rank", "dropout", "keys"}
NUMBER = TypeAdapter[float](Number)


class MlxConfig(TrainerConfig):
    redundant_fields: ClassVar = {
        "adapter_path",
        "batch_size",
        "clear_cache_threshold",
        "config",
        "data",
        "grad_accumulation_steps",
        "grad_checkpoint",
        "hf_dataset",
        "iters",
        "learning_rate",
        "lora_layers",
        "lr_schedule",
        "mask_prompt",
        "max_seq_length",
        "num_layers",
        "optimizer",
        "optimizer_config",
        "project_name",
        "report_to",
        "resume_adapter_file",
        "save_every",
        "seed",
        "steps_per_eval",
        "steps_per_report",
        "test",
        "test_batches",
        "train",
        "val_batches",
        "wandb",
    }

    fine_tune_type: Any = "lora"
    lora_parameters: dict[str, Any] = Field({}, description="an object")
    use_dora: Flag = False
    model: Text = ""

    @classmethod
    def refuse_unsupported(cls, fields: Mapping[str, Any]) -> None:
        kind = fields.get("fine_tune_type") or "lora"
        if kind not in ("lora", "dora"):
            raise UnsupportedAdapterError(f"its fine_tune_type is {quoted(kind)}, and only lora and dora are served")

    def meaning(self) -> AdapterConfig:
        config = AdapterConfig(
            fixed_scaling=self._scale(),
            use_dora=self.use_dora or self.fine_tune_type == "dora",
            ensure_weight_tying=True,  # MLX runs a tied head through the adapted embedding.
            base_model=self.model,
        )
        unknown = sorted(self.lora_parameters.keys() - KNOWN_PARAMETERS)
        if unknown:
            config.warnings.append(f"lora_parameters has fields that are not applied: {quoted(unknown)}")
        return config

    def _scale(self) -> float:
        scale = self.lora_parameters.get("scale")
        try:
            return NUMBER.validate_python(scale, strict=True)
        except ValidationError as error:
            raise wrong_value("lora_parameters.scale", scale, "a finite number") from error
