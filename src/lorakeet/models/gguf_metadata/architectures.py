"""Each GGUF architecture's own keys, and the facts that its files leave out because llama.cpp knows them."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lorakeet.models.config import FULL_ATTENTION, SLIDING_ATTENTION
from lorakeet.models.gguf_metadata.common import Metadata, Shapes, rows_of
from lorakeet.models.options import HeadCount, HeadDim, Size

WINDOW_PATTERN = "attention.sliding_window_pattern"


class Windowed(Metadata):
    """Only some layers slide. The pattern says which do, or else that every nth does not."""

    window_pattern: NonNegativeInt | list[bool] = Field(alias="attention.sliding_window_pattern")
    sliding_rope_base: PositiveFloat | None = Field(None, alias="rope.freq_base_swa")

    def sliding_layers(self) -> list[bool]:
        if not self.sliding_window:
            return [False] * self.layer_count
        if isinstance(self.window_pattern, list):
            return self.one_for_each_layer(WINDOW_PATTERN, self.window_pattern)
        if not self.window_pattern:
            return [True] * self.layer_count
        return [(index + 1) % self.window_pattern != 0 for index in range(self.layer_count)]

    def rope_by_layer_type(self) -> dict[str, Any]:
        """The keys that scale RoPE are the full layers' alone."""
        sliding = {"rope_type": "default", "rope_theta": self.sliding_rope_base or self.rope_base}
        return {FULL_ATTENTION: self.rope_parameters(), SLIDING_ATTENTION: sliding}

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        layer_types = [SLIDING_ATTENTION if slides else FULL_ATTENTION for slides in self.sliding_layers()]
        return super().as_config(shapes) | {"layer_types": layer_types, "rope_parameters": self.rope_by_layer_type()}


def _query_scalar(metadata: Metadata, layers_of_27b: int) -> int:
    """No key holds it. llama.cpp knows the one size that differs, 27B, by its number of layers."""
    if metadata.layer_count == layers_of_27b:
        return metadata.embedding_length // metadata.head_count
    return metadata.head_dim


class Gemma2(Windowed):
    sliding_window: NonNegativeInt = Field(4096, alias="attention.sliding_window")
    window_pattern: NonNegativeInt | list[bool] = Field(2, alias="attention.sliding_window_pattern")
    attn_logit_softcapping: PositiveFloat = 50
    final_logit_softcapping: PositiveFloat = 30

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        if self.sliding_rope_base not in (None, self.rope_base):
            raise ValueError("its rope.freq_base_swa differs from its rope.freq_base, but Gemma 2 has one table")
        return super().as_config(shapes) | {
            "rope_parameters": self.rope_parameters(),
            "query_pre_attn_scalar": _query_scalar(self, layers_of_27b=46),
            "attn_logit_softcapping": self.attn_logit_softcapping,
            "final_logit_softcapping": self.final_logit_softcapping,
        }


class Gemma3(Windowed):
    window_pattern: NonNegativeInt | list[bool] = Field(6, alias="attention.sliding_window_pattern")
    sliding_rope_base: PositiveFloat = Field(10_000, alias="rope.freq_base_swa")
    final_logit_softcapping: NonNegativeFloat = 0

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return super().as_config(shapes) | {
            "query_pre_attn_scalar": _query_scalar(self, layers_of_27b=62),
            "final_logit_softcapping": self.final_logit_softcapping or None,
        }


class Gemma4(Windowed):
    """`key_length` and the RoPE keys are the full layers'. rope_freqs.weight stops their later frequencies."""

    unread_keys = Windowed.unread_keys | {"attention.value_length_swa"}

    # The converter writes a list where the layers differ.
    feed_forward_length: Size | list[Size]  # type: ignore[assignment]
    head_count_kv: HeadCount | list[HeadCount] | None = Field(None, alias="attention.head_count_kv")  # type: ignore[assignment]
    sliding_window: PositiveInt = Field(alias="attention.sliding_window")
    sliding_rope_base: PositiveFloat = Field(10_000, alias="rope.freq_base_swa")
    sliding_key_length: HeadDim = Field(alias="attention.key_length_swa")
    sliding_rope_dimensions: HeadDim | None = Field(None, alias="rope.dimension_count_swa")
    shared_kv_layers: NonNegativeInt = Field(0, alias="attention.shared_kv_layers")
    embedding_length_per_layer_input: NonNegativeInt = 0
    final_logit_softcapping: NonNegativeFloat | None = None

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        if self.sliding_rope_dimensions not in (None, self.sliding_key_length):
            raise ValueError("its rope.dimension_count_swa covers only part of a head, which is not supported")
        if self.sliding_layers()[-1]:
            raise ValueError(f"its {WINDOW_PATTERN} gives the last layer a window, which Gemma 4's never has")
        return {
            **super().as_config(shapes),
            **self._heads(),
            **self._mlps(),
            **self._per_layer_inputs(shapes),
            "attention_k_eq_v": self._values_are_keys(shapes),
            "num_kv_shared_layers": self.shared_kv_layers,
            "final_logit_softcapping": self.final_logit_softcapping or None,
        }

    def _by_layer(self, key: str, value: int | list[int]) -> list[int]:
        if isinstance(value, list):
            return self.one_for_each_layer(key, value)
        return [value] * self.layer_count

    def _heads(self) -> dict[str, Any]:
        kv_heads = self._by_layer("attention.head_count_kv", self.head_count_kv or self.head_count)
        by_layer = {}
        for index, slides in enumerate(self.sliding_layers()):
            head_dim = self.sliding_key_length if slides else self.head_dim
            by_layer[index] = {"head_dim": head_dim, "num_key_value_heads": kv_heads[index]}
        return {**by_layer[0], "per_layer_config": by_layer}

    def _mlps(self) -> dict[str, Any]:
        sizes = self._by_layer("feed_forward_length", self.feed_forward_length)
        first_sharing = self.layer_count - self.shared_kv_layers
        plain = [sizes[0]] * self.layer_count
        doubled = [size if index < first_sharing else 2 * size for index, size in enumerate(plain)]
        if sizes not in (plain, doubled):
            raise ValueError("its feed_forward_length may differ only by doubling in the layers that share KV")
        return {"intermediate_size": sizes[0], "use_double_wide_mlp": sizes != plain}

    def _per_layer_inputs(self, shapes: Shapes) -> dict[str, Any]:
        options = {"hidden_size_per_layer_input": self.embedding_length_per_layer_input}
        if self.embedding_length_per_layer_input:
            options["vocab_size_per_layer_input"] = rows_of("per_layer_token_embd.weight", shapes)
        return options

    def _values_are_keys(self, shapes: Shapes) -> bool:
        first_full = self.sliding_layers().index(False)
        return f"blk.{first_full}.attn_k.weight" in shapes and f"blk.{first_full}.attn_v.weight" not in shapes


class Qwen35(Metadata):
    """The DeltaNet's sizes are under the keys of Mamba's."""

    unread_keys = Metadata.unread_keys | {"rope.dimension_sections"}  # Text has one position on all their axes.
    rotates_part_of_a_head: ClassVar[bool] = True

    conv_width: Size = Field(alias="ssm.conv_kernel")
    key_dim: HeadDim = Field(alias="ssm.state_size")
    key_heads: HeadCount = Field(alias="ssm.group_count")
    value_heads: HeadCount = Field(alias="ssm.time_step_rank")
    all_values: Size = Field(alias="ssm.inner_size")
    full_attention_interval: PositiveInt = 4
    recurrent_layers: list[bool] | None = Field(None, alias="attention.recurrent_layers")

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        config = super().as_config(shapes) | {
            "linear_conv_kernel_dim": self.conv_width,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.all_values // self.value_heads,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "full_attention_interval": self.full_attention_interval,
        }
        if self.recurrent_layers is not None:
            recurrent_layers = self.one_for_each_layer("attention.recurrent_layers", self.recurrent_layers)
            config["layer_types"] = ["linear_attention" if recurs else FULL_ATTENTION for recurs in recurrent_layers]
        return config


class Phi3(Metadata):
    rotates_part_of_a_head: ClassVar[bool] = True

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        trained_length = self.original_context_length or self.context_length
        return super().as_config(shapes) | {"original_max_position_embeddings": trained_length}


class Granite(Metadata):
    """A scale of 0 is no scale."""

    unread_keys = Metadata.unread_keys | {"deepstack_mapping"}  # where an image's features enter

    has_rope: Literal[True] = Field(True, alias="rope.scaling.finetuned")  # Here alone, this key turns RoPE off.
    attention_scale: NonNegativeFloat = Field(0, alias="attention.scale")
    embedding_scale: NonNegativeFloat = 0
    residual_scale: NonNegativeFloat = 0

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        return super().as_config(shapes) | {
            "attention_multiplier": self.attention_scale or self.head_dim**-0.5,
            "embedding_multiplier": self.embedding_scale or 1,
            "residual_multiplier": self.residual_scale or 1,
            "logits_scaling": self.logit_scale or 1,  # It divides here, and multiplies in other architectures.
            "logit_scale": None,
        }


class SmolLM3(Metadata):
    rope_pattern: list[bool] | None = Field(None, alias="attention.rope_pattern")

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        config = super().as_config(shapes) | {"no_rope_layer_interval": 4}
        if self.rope_pattern is not None:
            config["no_rope_layers"] = self.one_for_each_layer("attention.rope_pattern", self.rope_pattern)
        return config


class Olmo2(Windowed):
    """A file that has a window holds OLMo 3."""

    window_pattern: NonNegativeInt | list[bool] = Field(4, alias="attention.sliding_window_pattern")

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        if self.sliding_window:
            return super().as_config(shapes) | {"model_type": "olmo3"}
        return Metadata.as_config(self, shapes)


class Mistral3(Metadata):
    """It holds Mistral Small 3 as well, whose queries are not scaled."""

    temperature_scale: float = Field(0, alias="attention.temperature_scale")

    def rope_parameters(self) -> dict[str, Any]:
        return super().rope_parameters() | {"llama_4_scaling_beta": self.temperature_scale}


class Lfm2(Metadata):
    """A layer without KV heads is a convolution."""

    head_count_kv: list[NonNegativeInt] = Field(alias="attention.head_count_kv")  # type: ignore[assignment]
    conv_width: Size = Field(alias="shortconv.l_cache")

    def as_config(self, shapes: Shapes) -> dict[str, Any]:
        kv_heads = self.one_for_each_layer("attention.head_count_kv", self.head_count_kv)
        if len(set(kv_heads) - {0}) > 1 or self.sliding_window:
            raise ValueError("its attention layers differ in their KV heads or have a window, which LFM2's never do")
        return super().as_config(shapes) | {
            "num_key_value_heads": max(kv_heads),
            "layer_types": [FULL_ATTENTION if count else "conv" for count in kv_heads],
            "conv_L_cache": self.conv_width,
            "norm_eps": self.rms_epsilon,
            "block_auto_adjust_ff_dim": False,
        }


DENSE: dict[str, type[Metadata]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "granite": Granite,
    "lfm2": Lfm2,
    "mistral3": Mistral3,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen35": Qwen35,
    "smollm3": SmolLM3,
}
