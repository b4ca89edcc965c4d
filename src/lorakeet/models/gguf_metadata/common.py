"""The metadata that every GGUF architecture can have, with llama.cpp's defaults."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from lorakeet.common.errors import quoted
from lorakeet.models.options import HeadCount, HeadDim, Size

Shapes = Mapping[str, tuple[int, ...]]  # of a file's tensors, by name

# These tensors hold RoPE's parameters, so they are read as fields.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class Metadata(BaseModel):
    """A field's alias is its key in the file, after the architecture's name. A key that is not declared is refused."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, allow_inf_nan=False)

    unread_keys: ClassVar[frozenset[str]] = frozenset(
        {
            "vocab_size",  # The tensors' shapes say this,
            "attention.value_length",  # and this.
            "pooling_type",  # A request chooses its pooling.
            "rope.scaling.finetuned",
        }
    )
    rotates_part_of_a_head: ClassVar[bool] = False

    block_count: PositiveInt
    nextn_predict_layers: NonNegativeInt = 0  # The last blocks predict further tokens, and are not run.
    context_length: Size | None = None
    embedding_length: Size
    feed_forward_length: Size
    logit_scale: float = 0

    head_count: HeadCount = Field(alias="attention.head_count")
    head_count_kv: HeadCount | None = Field(None, alias="attention.head_count_kv")
    key_length: HeadDim | None = Field(None, alias="attention.key_length")
    rms_epsilon: float | None = Field(None, alias="attention.layer_norm_rms_epsilon")
    causal: bool = Field(True, alias="attention.causal")
    sliding_window: NonNegativeInt = Field(0, alias="attention.sliding_window")

    rope_base: PositiveFloat = Field(10_000, alias="rope.freq_base")
    rope_dimensions: HeadDim | None = Field(None, alias="rope.dimension_count")
    rope_type: Literal["none", "linear", "yarn", "longrope"] = Field("linear", alias="rope.scaling.type")
    rope_factor: float = Field(0, alias="rope.scaling.factor")
    older_rope_factor: float = Field(0, alias="rope.scale_linear")
    original_context_length: NonNegativeInt = Field(0, alias="rope.scaling.original_context_length")
    rope_gain: PositiveFloat = Field(1, alias="rope.scaling.attn_factor")
    rope_divisors: list[float] | None = Field(None, alias="rope_freqs.weight")
    short_factors: list[float] | None = Field(None, alias="rope_factors_short.weight")
    long_factors: list[float] | None = Field(None, alias="rope_factors_long.weight")

    yarn_beta_fast: float = Field(0, alias="rope.scaling.yarn_beta_fast")
    yarn_beta_slow: float = Field(0, alias="rope.scaling.yarn_beta_slow")
    yarn_gain: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_attn_factor")
    yarn_log_multiplier: float = Field(0, alias="rope.scaling.yarn_log_multiplier")
    yarn_truncate: bool = Field(True, alias="rope.scaling.yarn_truncate")
    yarn_extrapolation: float = Field(1, ge=1, le=1, alias="rope.scaling.yarn_ext_factor")

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """Raises a ValueError of one line, which names the key."""
        try:
            metadata = cls.model_validate(fields)
        except ValidationError as error:
            raise ValueError(_explain(error)) from error
        unknown = [key for key, value in (metadata.model_extra or {}).items() if value and key not in cls.unread_keys]
        if unknown:
            raise ValueError(f"its GGUF metadata has {quoted(unknown)}, which are not supported")
        return metadata

    @property
    def layer_count(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def head_dim(self) -> int:
        return self.key_length or self.embedding_length // self.head_count

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return {
            "vocab_size": rows_of("token_embd.weight", shapes),
            "hidden_size": self.embedding_length,
            "intermediate_size": self.feed_forward_length,
            "num_hidden_layers": self.layer_count,
            "num_attention_heads": self.head_count,
            "num_key_value_heads": self.head_count_kv,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.rms_epsilon,
            "tie_word_embeddings": "output.weight" not in shapes,
            "is_causal": self.causal,
            "sliding_window": self.sliding_window or None,
            "max_position_embeddings": self.context_length,
            "rope_parameters": self.rope_parameters(),
            "logit_scale": self.logit_scale or None,
            **_biases(shapes),
        }

    def rope_parameters(self) -> dict[str, Any]:
        parameters = {"rope_theta": self.rope_base, "partial_rotary_factor": self._rotated_share(), **self._scaling()}
        if self.original_context_length:
            parameters["original_max_position_embeddings"] = self.original_context_length
        if self.rope_divisors:
            parameters["divisors"] = self.rope_divisors
        return parameters

    def one_for_each_layer(self, key: str, values: list[Any]) -> list[Any]:
        if len(values) != self.block_count:
            raise ValueError(f"its {key} has {len(values)} values for {self.block_count} blocks")
        return values[: self.layer_count]

    def _rotated_share(self) -> float:
        if self.rope_dimensions in (None, self.head_dim):
            return 1
        if not self.rotates_part_of_a_head or self.rope_dimensions > self.head_dim:
            raise ValueError(f"its rope.dimension_count is {self.rope_dimensions} for heads of {self.head_dim} values")
        return math.nextafter(self.rope_dimensions / self.head_dim, 1)  # Its product with the size is rounded down.

    def _scaling(self) -> dict[str, Any]:
        if self.short_factors or self.long_factors or self.rope_type == "longrope":
            return self._longrope()
        if self.rope_gain != 1:
            raise ValueError("its rope.scaling.attn_factor is supported only with LongRoPE")
        factor = self.rope_factor or self.older_rope_factor
        if not factor or self.rope_type == "none":
            return {"rope_type": "default"}
        if self.rope_type == "linear":
            return {"rope_type": "linear", "factor": factor}
        return {
            "rope_type": "yarn",
            "factor": factor,
            "beta_fast": self.yarn_beta_fast,
            "beta_slow": self.yarn_beta_slow,
            "truncate": self.yarn_truncate,
            "attention_factor": self.yarn_gain,
            "mscale": 1,
            "mscale_all_dim": self.yarn_log_multiplier,
        }

    def _longrope(self) -> dict[str, Any]:
        if not self.short_factors or not self.long_factors:
            raise ValueError("its LongRoPE needs both rope_factors_short.weight and rope_factors_long.weight")
        if (self.rope_factor or self.older_rope_factor) not in (0, 1):
            raise ValueError("its rope.scaling.factor is not supported with LongRoPE")
        return {
            "rope_type": "longrope",
            "short_factor": self.short_factors,
            "long_factor": self.long_factors,
            "attention_factor": self.rope_gain,
        }


def rows_of(name: str, shapes: Shapes) -> int:
    if name not in shapes:
        raise ValueError(f"it lacks the tensor {name}")
    return shapes[name][0]


def _biases(shapes: Shapes) -> dict[str, bool]:
    """The metadata does not say whether the layers have biases, so the tensors do."""
    biased = {name.split(".")[-2] for name in shapes if name.endswith(".bias")}
    options = {"attention_bias": "attn_output" in biased, "mlp_bias": "ffn_up" in biased}
    has_qkv_bias = "attn_q" in biased or "attn_qkv" in biased
    if not (has_qkv_bias and options["attention_bias"]):  # Most families have only `attention_bias`, for all four.
        options["qkv_bias"] = has_qkv_bias
    return options


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = problem["loc"][0]
    if problem["type"] == "missing":
        return f"its GGUF metadata lacks {key}"
    return f"its GGUF metadata has {key}={quoted(problem['input'])}: {problem['msg']}"
