"""mlx-lm's adapter_config.json, which holds all the arguments of the training run."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from lorakeet.common.errors import UnsupportedAdapterError, quoted
from lorakeet.lora.config.adapter_config import AdapterConfig
from lorakeet.lora.config.trainer_config import NUMBER, Flag, Text, TrainerConfig, wrong_value

KNOWN_PARAMETERS = {"scale", "alpha", "rank", "dropout", "keys"}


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
        "lr_schedule",
        "mask_prompt",
        "max_seq_length",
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
    # Only whether these are present matters: it dates the file.
    lora_layers: Any = None
    num_layers: Any = None

    @classmethod
    def refuse_unsupported(cls, fields: Mapping[str, Any]) -> None:
        kind = fields.get("fine_tune_type") or "lora"
        if kind not in ("lora", "dora"):
            raise UnsupportedAdapterError(f"its fine_tune_type is {quoted(kind)}, and only lora and dora are served")

    def meaning(self) -> AdapterConfig:
        config = AdapterConfig(
            fixed_scaling=self._parameter("scale"),
            scale_field="lora_parameters.scale",
            use_dora=self.use_dora or self.fine_tune_type == "dora",
            ensure_weight_tying=True,  # MLX runs a tied head through the adapted embedding.
            base_model=self.model,
        )
        self._apply_early_alpha(config)
        unknown = sorted(self.lora_parameters.keys() - KNOWN_PARAMETERS)
        if unknown:
            config.warnings.append(f"lora_parameters has fields that are not applied: {quoted(unknown)}")
        return config

    def _apply_early_alpha(self, config: AdapterConfig) -> None:
        """Until June 2024, mlx-lm's scaling was scale * alpha / rank. Since then, alpha means nothing."""
        present = self.model_fields_set
        is_later = "lora_layers" not in present or "num_layers" in present or "fine_tune_type" in present
        if is_later or self.lora_parameters.get("alpha") is None:
            return
        if "use_dora" in present:  # That field came shortly before the change.
            config.warnings.append(
                "lora_parameters.alpha is not applied, as in mlx-lm since June 2024; "
                "if the adapter is older, multiply its scale by alpha / rank"
            )
            return
        config.format_1_scaling = config.fixed_scaling
        config.fixed_scaling = None
        config.alpha = self._parameter("scale") * self._parameter("alpha")
        config.scale_field = "lora_parameters.scale or alpha"

    def _parameter(self, name: str) -> float:
        value = self.lora_parameters.get(name)
        try:
            return NUMBER.validate_python(value, strict=True)
        except ValidationError as error:
            raise wrong_value(f"lora_parameters.{name}", value, "a finite number") from error
