"""The GGUF architectures that have experts, or may have."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from lorakeet.models.config import FULL_ATTENTION
from lorakeet.models.gguf_metadata.architectures import Lfm2, Qwen35, Windowed
from lorakeet.models.gguf_metadata.common import Metadata, Shapes
from lorakeet.models.mixture_config import ChosenCount, ExpertCount
from lorakeet.models.options import Size


class Llama(Metadata):
    """A file that has experts holds Mixtral."""

    expert_count: NonNegativeInt = 0
    expert_used_count: NonNegativeInt = 0

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        config = super().as_config(shapes)
        if not self.expert_count:
            return config
        experts = {"num_experts": self.expert_count, "num_experts_per_tok": self.expert_used_count}
        return config | experts | {"model_type": "mixtral"}


class Mixture(Metadata):
    feed_forward_length: Size | None = None  # type: ignore[assignment]
    expert_count: ExpertCount
    expert_used_count: ChosenCount
    expert_feed_forward_length: Size

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return super().as_config(shapes) | {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
        }


class Qwen3Moe(Mixture):
    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return super().as_config(shapes) | {"norm_topk_prob": True}  # No key holds it, and llama.cpp always does so.


class Qwen35Moe(Mixture, Qwen35):
    unread_keys = Qwen35.unread_keys

    expert_shared_feed_forward_length: Size

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return super().as_config(shapes) | {"shared_expert_intermediate_size": self.expert_shared_feed_forward_length}


class Lfm2Moe(Mixture, Lfm2):
    head_count_kv: list[NonNegativeInt] = Field(alias="attention.head_count_kv")
    leading_dense_block_count: NonNegativeInt = 0
    expert_gating_func: Literal[2]  # the sigmoid
    expert_weights_scale: float = 0

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return super().as_config(shapes) | {
            "block_auto_adjust_ff_dim": None,
            "num_dense_layers": self.leading_dense_block_count,
            "use_expert_bias": any(".exp_probs_b." in name for name in shapes),
            "routed_scaling_factor": self.expert_weights_scale or 1,
        }


class GptOss(Mixture, Windowed):
    """Every layer has the same RoPE."""

    window_pattern: NonNegativeInt | list[bool] = Field(2, alias="attention.sliding_window_pattern")
    sliding_rope_base: PositiveFloat | None = Field(None, alias="rope.freq_base_swa")
    # Early files lack the key, and the published models do not truncate.
    yarn_truncate: bool = Field(False, alias="rope.scaling.yarn_truncate")

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        if self.sliding_rope_base not in (None, self.rope_base):
            raise ValueError("its rope.freq_base_swa differs from its rope.freq_base, but gpt-oss has one table")
        config = super().as_config(shapes)
        return config | {
            "intermediate_size": self.expert_feed_forward_length,
            "moe_intermediate_size": None,
            "rope_parameters": config["rope_parameters"][FULL_ATTENTION],
        }


MIXTURES: dict[str, type[Metadata]] = {
    "gpt-oss": GptOss,
    "lfm2moe": Lfm2Moe,
    "llama": Llama,
    "qwen35moe": Qwen35Moe,
    "qwen3moe": Qwen3Moe,
}
