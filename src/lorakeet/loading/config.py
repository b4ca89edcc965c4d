"""A model's config, as a spec. transformers is not asked: it drops some options silently, and is slow to import."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lorakeet.common.config import DTYPES
from lorakeet.common.errors import NotFoundError, StartupError, first_line
from lorakeet.loading.source import locate
from lorakeet.loading.spec import ModelSpec, Source, Vision, token_ids
from lorakeet.models.rope import read_rope
from lorakeet.models.tiling import Tiling

Config = Mapping[str, Any]

MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
LFM2 = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "tie_word_embeddings": True, "vocab_size": 65536}
# By model_type: transformers' defaults, where they are not Llama's.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "qwen2": {"max_position_embeddings": 32768, "qkv_bias": True, "use_sliding_window": False, "sliding_window": 4096},
    "lfm2": LFM2,
}
VISION_TYPES = ("lfm2_vl", "lfm2-vl")
ARCHITECTURES = ("llama", "mistral", "ministral", "qwen2for", "qwen2model", "lfm2")
GELUS = ("gelu", "gelu_pytorch_tanh", "gelu_new")
# Options of related models that change the output, with the one value of each that is served besides null.
NEUTRAL_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("rope_interleaved", "use_qk_norm", "qk_norm", "alibi", "use_parallel_residual"), False),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "scale_emb"), 1),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_multiplier"), None),
    **dict.fromkeys(("attention_chunk_size", "dual_chunk_attention_config", "no_rope_layers", "scale_depth"), None),
    **dict.fromkeys(("num_local_experts", "num_experts", "per_layer_config", "llama_4_scaling"), None),
    "block_use_swiglu": True,
    "use_pos_enc": True,
}
MAX_TAPS = 8


def read_spec(model: str, load_format: str) -> ModelSpec:
    try:
        source = locate(model, load_format)
        return parse_config(model, source, _read_config(source))
    except KeyError as error:
        raise StartupError(f"cannot load the model {model}: its config lacks {error}") from error
    except (NotFoundError, OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"cannot load the model {model}: {first_line(error)}") from error


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from error


def _read_config(source: Source) -> Config:
    """In the words of a config.json, whatever the format."""
    if source.format == "gguf":
        from lorakeet.loading import gguf_file

        return gguf_file.as_config(source.path)
    if source.format == "mistral":
        from lorakeet.loading import mistral

        ends = {"eos_token_id": read_json(source.folder / "config.json").get("eos_token_id")}
        return mistral.as_config(read_json(source.folder / "params.json", required=True), source) | ends
    config = read_json(source.folder / "config.json", required=True)
    if older := read_json(source.folder / "quantize_config.json"):
        config["quantization_config"] = {"quant_method": "gptq"} | older | (config.get("quantization_config") or {})
    return config


def parse_config(name: str, source: Source, whole: Config) -> ModelSpec:
    sees = whole.get("model_type") in VISION_TYPES
    text = {"model_type": "lfm2"} | whole["text_config"] if sees else dict(whole)
    if (kind := str(text.get("model_type"))) not in (("lfm2",) if sees else DEFAULTS):
        named = f" ({', '.join(whole['architectures'])})" if whole.get("architectures") else ""
        raise ValueError(f"its model_type is {kind!r}{named}; supported: {', '.join([*DEFAULTS, VISION_TYPES[0]])}")
    architectures = whole.get("architectures") or ()
    if unknown := [name for name in architectures if not name.lower().startswith(ARCHITECTURES)]:
        raise ValueError(f"its architecture, {unknown[0]}, is not supported")
    config = DEFAULTS[kind] | text
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"its hidden_act is {activation!r}, and only the activation 'silu' is supported")
    for option, neutral in NEUTRAL_OPTIONS.items():
        if config.get(option) not in (None, neutral):
            raise ValueError(f"its config has {option}={config[option]!r}, which is not supported")

    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, head_dim = config.get("num_key_value_heads") or heads, config.get("head_dim") or hidden // heads
    if heads % kv_heads:
        raise ValueError(f"its {heads} heads cannot be shared among {kv_heads} KV heads")
    positions, theta = config.get("max_position_embeddings", 2048), 1e6 if kind == "lfm2" else 1e4
    rope, positions = read_rope(config, head_dim, positions, theta)
    tie_options = (scope.get(key) for scope in (whole, config) for key in ("tie_embedding", "tie_word_embeddings"))
    tied = bool(next((option for option in tie_options if option is not None), False))
    causal = config.get("is_causal") is not False
    if not causal and kind == "lfm2":
        raise ValueError("its config has is_causal=False, which LFM2's convolutions cannot honour")
    headless = not tied and any(architecture.endswith("Model") for architecture in architectures)
    dtype = whole.get("dtype") or whole.get("torch_dtype") or config.get("dtype") or config.get("torch_dtype")
    generation = read_json(source.folder / "generation_config.json")
    return ModelSpec(
        **(_lfm2_options if kind == "lfm2" else _llama_options)(config),
        vocab_size=config["vocab_size"],
        hidden_size=hidden,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        max_positions=positions,
        tied=tied,
        causal=causal,
        generates=causal and not headless,
        logit_scale=1.0 if config.get("logit_scale") is None else float(config["logit_scale"]),
        vision=_vision(whole, source.folder) if sees else None,
        name=name,
        source=source,
        dtype=dtype if dtype in DTYPES else "float32",
        quantization=_quantization(whole) or _quantization(config),
        eos_token_ids=frozenset().union(*(token_ids(part.get("eos_token_id")) for part in (whole, config, generation))),
        generation_config=generation,
    )


def _quantization(config: Config) -> Config:
    return config.get("quantization_config") or config.get("compression_config") or {}


def _layer_types(config: Config, allowed: set[str]) -> list[str]:
    types = config.get("layer_types") or []
    if unknown := set(types) - allowed:
        raise ValueError(f"its layer_types include {sorted(unknown)}, which are not supported")
    if types and len(types) != config["num_hidden_layers"]:
        raise ValueError(f"it has {len(types)} layer_types for {config['num_hidden_layers']} layers")
    return types


def _llama_options(config: Config) -> dict[str, Any]:
    bias = bool(config.get("attention_bias") or config.get("bias"))
    return {
        "family": "llama",
        "intermediate_size": config["intermediate_size"],
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "windows": _windows(config),
        "qkv_bias": bias if config.get("qkv_bias") is None else bool(config["qkv_bias"]),
        "out_bias": bias and config["model_type"] != "qwen2",
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def _windows(config: Config) -> tuple[int, ...]:
    size = config.get("interleaved_sliding_window") or config.get("sliding_window")
    cycle = [None] if config.get("use_sliding_window") is False else size if isinstance(size, list) else [size]
    if not all(window is None or (isinstance(window, int) and window >= 0) for window in cycle):
        raise ValueError(f"its sliding_window, {size!r}, is not a number of tokens")
    windows = [cycle[index % len(cycle)] or 0 for index in range(config["num_hidden_layers"])]
    if types := _layer_types(config, {"full_attention", "sliding_attention"}):
        if any(kind == "sliding_attention" and not window for kind, window in zip(types, windows, strict=True)):
            raise ValueError("its layer_types include sliding_attention, but it has no sliding_window")
        return tuple(window * (kind == "sliding_attention") for kind, window in zip(types, windows, strict=True))
    first = config.get("max_window_layers", 28) if config["model_type"] == "qwen2" else 0
    return tuple(window * (index >= first) for index, window in enumerate(windows))


def _lfm2_options(config: Config) -> dict[str, Any]:
    layers, inner = (
        range(config["num_hidden_layers"]),
        config.get("block_ff_dim", config.get("intermediate_size", 12288)),
    )
    if config.get("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if (multiplier := config.get("block_ffn_dim_multiplier", 1)) is not None:
            unit = config.get("block_multiple_of", 256)
            inner = -(-int(multiplier * inner) // unit) * unit
    attending = layers if config.get("full_attn_idxs") is None else config["full_attn_idxs"]
    types = _layer_types(config, {"full_attention", "conv"})
    if not 1 <= (taps := config.get("conv_L_cache", 3)) <= MAX_TAPS:
        raise ValueError(f"its conv_L_cache is {taps}, and must be from 1 to {MAX_TAPS}")
    return {
        "family": "lfm2",
        "intermediate_size": inner,
        "norm_eps": config.get("norm_eps", 1e-5),
        "windows": (0,) * len(layers),
        "conv_layers": tuple(at for at in layers if (types[at] == "conv" if types else at not in attending)),
        "conv_taps": taps,
        "conv_bias": bool(config.get("conv_bias")),
    }


def _vision(config: Config, folder: Path) -> Vision:
    tower = config["vision_config"]
    if (kind := tower.get("model_type", "siglip2_vision_model")) != "siglip2_vision_model":
        raise ValueError(f"its vision tower is a {kind!r}, and only 'siglip2_vision_model' is supported")
    activations = tower.get("hidden_act", "gelu_pytorch_tanh"), config.get("projector_hidden_act", "gelu")
    if unknown := set(activations) - set(GELUS):
        raise ValueError(f"its tower or projector has the activation {min(unknown)!r}; supported: {', '.join(GELUS)}")
    layers, last = tower.get("num_hidden_layers", 12), config.get("vision_feature_layer", -1)
    if not isinstance(last, int) or not -layers <= last < layers:
        raise ValueError(f"its vision_feature_layer, {last!r}, is not one of the tower's {layers} layers")
    positions = tower.get("num_patches", 256)
    if math.isqrt(positions) ** 2 != positions or tower.get("num_channels", 3) != 3:
        raise ValueError("its tower needs a square num_patches and a num_channels of 3")
    return Vision(
        hidden_size=tower.get("hidden_size", 768),
        intermediate_size=tower.get("intermediate_size", 3072),
        layers=last % layers + 1,
        unused_layers=layers - last % layers - 1,
        heads=tower.get("num_attention_heads", 12),
        norm_eps=tower.get("layer_norm_eps", 1e-6),
        activation=activations[0],
        positions=positions,
        projector_size=config.get("projector_hidden_size", 2560),
        projector_activation=activations[1],
        projector_bias=config.get("projector_bias", True),
        projector_norm=config.get("projector_use_layernorm", True),
        tiling=_tiling(config, folder),
    )


def _tiling(config: Config, folder: Path) -> Tiling:
    processor = read_json(folder / "processor_config.json")
    given = processor | read_json(folder / "preprocessor_config.json") | (processor.get("image_processor") or {})
    model = {"downsample_factor": config.get("downsample_factor", 2)}
    model["encoder_patch_size"] = config["vision_config"].get("patch_size", 16)
    given = model | {name: value for name, value in (given or config).items() if value is not None}
    for name, value in model.items():
        if given[name] != value:
            raise ValueError(f"its processor has {name}={given[name]}, but its model needs {value}")
    rescale = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
    for name, neutral in (("image_mean", 0), ("image_std", 1)):
        values = given.get(name, 0.5) if given.get("do_normalize", True) else neutral
        given[name] = tuple(value / rescale for value in (values if isinstance(values, list) else [values] * 3))
    tiling = Tiling(**{field.name: given[field.name] for field in fields(Tiling) if field.name in given})
    if tiling.do_image_splitting and tiling.tile_size % tiling.token_side:
        raise ValueError(
            f"its tile_size, {tiling.tile_size}, gives a grid of patches that its downsample_factor, "
            f"{tiling.downsample_factor}, does not divide"
        )
    if tiling.resample not in range(6) or (tiling.do_image_splitting and not 0 < tiling.min_tiles <= tiling.max_tiles):
        raise ValueError("its processor's resample, min_tiles or max_tiles is out of range")
    return tiling
