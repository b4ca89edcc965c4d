"""adapter_config.json, from PEFT or MLX. Each field is applied, known to be redundant, refused, or warned of."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.common.sandbox import Sandbox, SandboxError, first_matches

PEFT_DEFAULT_ALPHA = 8
MAX_PATTERNS = 10_000
APPLIED = """peft_type task_type r lora_alpha use_rslora rank_pattern alpha_pattern use_dora lora_bias modules_to_save
    trainable_token_indices alora_invocation_tokens ensure_weight_tying base_model_name_or_path init_lora_weights"""
# These steer training, or say which tensors exist, which the tensors say better.
REDUNDANT = """auto_mapping peft_version revision inference_mode target_modules exclude_modules layers_to_transform
    layers_pattern lora_dropout bias fan_in_fan_out merge_weights megatron_config megatron_core qalora_group_size
    eva_config corda_config astra_config loftq_config lora_ga_config velora_config monteclora_config runtime_config
    target_modules_to_tie modules_to_tie"""
MLX_FIELDS = """lora_parameters fine_tune_type use_dora model adapter_path batch_size config data grad_checkpoint iters
    grad_accumulation_steps learning_rate lora_layers lr_schedule mask_prompt max_seq_length num_layers optimizer
    optimizer_config project_name report_to resume_adapter_file save_every seed steps_per_eval steps_per_report test
    test_batches train val_batches wandb hf_dataset clear_cache_threshold"""
UNSUPPORTED = {
    "layer_replication": "it repeats the base model's layers",
    "use_qalora": "QA-LoRA pools its inputs by quantization group",
    "use_bdlora": "BD-LoRA has block-diagonal factors",
    "arrow_config": "Arrow routes each token among several adapters",
    "target_parameters": "it adapts expert weights, and this model is dense",
    "enable_lora": "it uses the merged layers of early PEFT",
}
CHANGED_BASE_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
HOW_TO_CONVERT = (
    "Convert it to plain LoRA with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...) "
    "where the method allows that, or else merge it with merge_and_unload() and serve the result as the model"
)
# A literal module path, perhaps anchored or after a wildcard, cannot backtrack for long.
HARMLESS_PATTERN = re.compile(r"\^?(\.\*)?(\w|\\?\.){1,200}\$?")


@dataclass
class AdapterConfig:
    rank: int | None = None
    alpha: float = PEFT_DEFAULT_ALPHA
    fixed_scale: float | None = None  # MLX gives the scale itself
    rank_pattern: dict[str, float] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    trainable_tokens: dict[str, list[int]] = field(default_factory=dict)  # by the end of a module's name
    invocation_tokens: list[int] = field(default_factory=list)
    base_model: str = ""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "AdapterConfig":
        is_mlx = "peft_type" not in fields and ("lora_parameters" in fields or "fine_tune_type" in fields)
        config = _parse_mlx(fields) if is_mlx else _parse_peft(fields)
        known = (MLX_FIELDS if is_mlx else f"{APPLIED} {REDUNDANT}").split()
        if unknown := [name for name, value in fields.items() if name not in known and not _is_empty(value)]:
            config.warnings.append(f"adapter_config.json has unknown fields, which are not applied: {quoted(unknown)}")
        return config

    def scalings(self, ranks: Mapping[str, int]) -> dict[str, tuple[float, float]]:
        """Alpha and the scaling of each module path, given the rank of its tensors."""
        paths = list(ranks)
        configured = _look_up("rank_pattern", self.rank_pattern, paths)
        alphas = _look_up("alpha_pattern", self.alpha_pattern, paths)
        scalings = {}
        for path, rank in ranks.items():
            if self.fixed_scale is not None:
                scalings[path] = self.fixed_scale * rank, self.fixed_scale
                continue
            if (expected := configured.get(path, self.rank)) not in (None, rank):
                raise AdapterError(
                    f"the tensors of {path} have rank {rank}, but adapter_config.json gives r={expected}, "
                    "so its scale is unknown; correct r or rank_pattern"
                )
            alpha = alphas.get(path, self.alpha)
            scalings[path] = alpha, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return scalings


def _parse_peft(fields: Mapping[str, Any]) -> AdapterConfig:
    config = AdapterConfig()
    _refuse_unsupported(fields, config.warnings)
    if fields.get("lora_alpha") is not None:
        config.alpha = _number("lora_alpha", fields["lora_alpha"])
    elif "alpha" in fields:
        raise AdapterError("adapter_config.json has alpha but no lora_alpha, which is the name PEFT reads; rename it")
    else:
        config.warnings.append(f"adapter_config.json has no lora_alpha, so PEFT's {PEFT_DEFAULT_ALPHA} is used")
    if (rank := fields.get("r")) is not None:
        if _number("r", rank) < 1 or rank != int(rank):
            raise _wrong_type("r", rank, "a positive whole number")
        config.rank = int(rank)
    for name in ("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"):
        setattr(config, name, _typed(fields, name, bool, "true or false"))
    for name in ("rank_pattern", "alpha_pattern"):
        patterns = _typed(fields, name, dict, "an object")
        setattr(config, name, {key: _number(f"{name}[{quoted(key)}]", value) for key, value in patterns.items()})
    config.modules_to_save = [str(name) for name in _typed(fields, "modules_to_save", list, "a list of names")]
    config.base_model = _typed(fields, "base_model_name_or_path", str, "a string")
    config.invocation_tokens = _ids("alora_invocation_tokens", fields.get("alora_invocation_tokens") or [])
    indices = fields.get("trainable_token_indices") or {}
    by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
    config.trainable_tokens = {name: _ids("trainable_token_indices", ids) for name, ids in by_module.items()}
    return config


def _refuse_unsupported(fields: Mapping[str, Any], warnings: list[str]) -> None:
    if str(method := fields.get("peft_type") or "LORA").upper() != "LORA":
        raise UnsupportedAdapterError(f"its peft_type is {quoted(method)}, and only LORA is served")
    if (task := fields.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise UnsupportedAdapterError(f"its task_type is {task}, which needs a classification head")
    for name, reason in UNSUPPORTED.items():
        if not _is_empty(fields.get(name)):
            raise UnsupportedAdapterError(f"{name} is not supported: {reason}")
    init = fields.get("init_lora_weights")
    changes_base = isinstance(init, str) and init.lower().startswith(CHANGED_BASE_INITS)
    if changes_base or fields.get("kasa_config") is not None:
        cause = f"init_lora_weights={quoted(init)}" if changes_base else "kasa_config"
        raise UnsupportedAdapterError(f"{cause} means that it was trained on a changed base model. {HOW_TO_CONVERT}")
    if isinstance(init, str) and init.lower() not in PLAIN_INITS:
        warnings.append(f"init_lora_weights={quoted(init)} is unknown, and taken to leave the base model unchanged")


def _parse_mlx(fields: Mapping[str, Any]) -> AdapterConfig:
    if (kind := fields.get("fine_tune_type") or "lora") not in ("lora", "dora"):
        raise UnsupportedAdapterError(f"its fine_tune_type is {quoted(kind)}, and only lora and dora are served")
    parameters = _typed(fields, "lora_parameters", dict, "an object")
    config = AdapterConfig(fixed_scale=_number("lora_parameters.scale", parameters.get("scale")))
    config.use_dora = kind == "dora" or _typed(fields, "use_dora", bool, "true or false")
    config.base_model = _typed(fields, "model", str, "a string")
    config.ensure_weight_tying = True  # MLX runs a tied head through the adapted embedding.
    if unknown := sorted(set(parameters) - {"scale", "rank", "dropout", "keys"}):
        config.warnings.append(f"lora_parameters has fields that are not applied: {quoted(unknown)}")
    return config


def _look_up(name: str, patterns: dict[str, float], paths: list[str]) -> dict[str, float]:
    if len(patterns) > MAX_PATTERNS:
        raise AdapterError(f"{name} has {len(patterns)} entries, past the limit of {MAX_PATTERNS}")
    if len(patterns) <= 32 and all(HARMLESS_PATTERN.fullmatch(pattern) for pattern in patterns):
        matches = first_matches(list(patterns), paths)
    else:
        sandbox = Sandbox()
        try:
            matches = sandbox.call("first_matches", patterns=list(patterns), paths=paths)
        except SandboxError as error:
            raise AdapterError(f"a regex in {name} cannot be matched: {error}") from error
        finally:
            sandbox.close()
    return {path: patterns[match] for path, match in zip(paths, matches, strict=True) if match is not None}


def _is_empty(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def _number(name: str, value: Any) -> float:
    if not _is_number(value):
        raise _wrong_type(name, value, "a finite number")
    return value


def _ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token < 2**31 for token in value):
        raise _wrong_type(name, value, "a list of token ids")
    return value


def _typed(fields: Mapping[str, Any], name: str, kind: type, description: str) -> Any:
    if (value := fields.get(name)) is None:
        return kind()
    if not isinstance(value, kind):
        raise _wrong_type(name, value, description)
    return value


def _wrong_type(name: str, value: Any, description: str) -> AdapterError:
    return AdapterError(f"{name} in adapter_config.json must be {description}, not {quoted(value)}")
