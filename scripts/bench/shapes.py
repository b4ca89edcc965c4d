"""Checkpoints with the shapes of published models and random weights, which change no engine's work."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lorakeet.cli.demo import MODEL
from lorakeet.loading.spec import ModelSpec
from scripts.bench.tenants import PROJECTIONS

END_TOKEN = "<|im_end|>"


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    targets: tuple[str, ...] = PROJECTIONS  # every linear module of a layer
    converter_flags: tuple[str, ...] = ()


SHAPES = {
    "Qwen3-0.6B": Shape(
        {
            "model_type": "qwen3",
            "vocab_size": 151_936,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 40_960,
            "rope_theta": 1e6,
        }
    ),
    "Qwen3.5-0.8B": Shape(
        {
            "model_type": "qwen3_5_text",
            "vocab_size": 248_320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "mtp_num_hidden_layers": 1,  # The converter of adapters needs it stated. No engine here runs that layer.
            "max_position_embeddings": 262_144,
            "rope_theta": 1e7,
        },
        targets=(*PROJECTIONS, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
        converter_flags=("--no-mtp",),
    ),
    "Gemma-3-1B": Shape(
        {
            "model_type": "gemma3_text",
            "vocab_size": 262_144,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_hidden_layers": 26,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "sliding_window": 512,
            "max_position_embeddings": 32_768,
        }
    ),
}

# Llama-3.2-1B's layers under SmolLM2's vocabulary.
LLAMA_1B = Shape(
    {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rope_theta": 5e5,
    }
)

# Qwen3-30B-A3B's layers under SmolLM2's vocabulary. A benchmark says how many.
QWEN3_MOE = Shape(
    {
        "model_type": "qwen3_moe",
        "vocab_size": 49_152,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rope_theta": 1e6,
    }
)

# A step takes about a millisecond, so what the scheduler adds to one shows.
TINY = Shape(
    {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2048,
    }
)


# For runs in which the model's own work should count for little.
TOY = Shape(
    {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.3,  # Its logits then differ enough for a wrong adapter to change the draws.
    }
)


def write_model(shape: Shape, folder: Path) -> Path:
    """Writes it in bfloat16, unless it is there."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if (folder / "tokenizer.json").exists():
        return folder
    tokenizer = _grown_tokenizer(shape.config["vocab_size"])
    end_id = tokenizer["model"]["vocab"][END_TOKEN]
    config = AutoConfig.for_model(**shape.config, tie_word_embeddings=True, bos_token_id=None, eos_token_id=end_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TOKEN}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def _grown_tokenizer(size: int) -> dict[str, Any]:
    """The demo model's, which llama.cpp's converter knows, with made-up words so that every id has a text."""
    tokenizer = json.loads((ModelSpec.from_pretrained(MODEL).folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    ids.update({f"Ġword{id_}": id_ for id_ in range(len(ids), size)})
    return tokenizer
