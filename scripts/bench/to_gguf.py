"""Writes a Llama checkpoint with SmolLM2's tokenizer, and its adapters, as GGUF in 16 bits, for llama.cpp."""

import json
from functools import cache
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from torch import Tensor

from lorakeet.lora import LoRAModel, ModelSpec


def write_base(spec: ModelSpec, path: Path) -> None:
    config = spec.architecture.config
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.heads.query)
    writer.add_head_count_kv(config.heads.kv)
    writer.add_rope_freq_base(config.rope().theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokenizer = json.loads((spec.folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    control = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(min(spec.eos_token_ids))
    writer.add_add_bos_token(False)
    settings = json.loads((spec.folder / "tokenizer_config.json").read_bytes())
    if "chat_template" in settings:
        writer.add_chat_template(settings["chat_template"])

    for name, weight in load_file(spec.folder / "model.safetensors").items():
        stored = weight.half() if weight.dim() == 2 else weight.float()
        writer.add_tensor(_gguf_name(spec, name.removesuffix(".weight")), _interleave(spec, name, stored).numpy())
    _close(writer, path)


def write_adapter(spec: ModelSpec, folder: Path, path: Path) -> None:
    loras = LoRAModel.from_local_checkpoint(folder, spec).loras
    (alpha,) = {lora.lora_alpha for lora in loras.values()}
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, lora in loras.items():
        for half, tensor in (("a", lora.lora_a), ("b", _interleave(spec, name, lora.lora_b))):
            writer.add_tensor(f"{_gguf_name(spec, name)}.lora_{half}", tensor.half().numpy())
    _close(writer, path)


@torch.no_grad()
def read_into(model: torch.nn.Module, spec: ModelSpec, path: Path) -> None:
    """Gives a transformers model the weights of a file that was made from it, as the gguf package widens them."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight in model.named_parameters():
        tensor = tensors.pop(_gguf_name(spec, name.removesuffix(".weight")))
        stored_order = _interleave(spec, name, torch.arange(len(weight)))
        weight[stored_order] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=weight.dtype)
    if tensors:
        raise ValueError(f"{path} has tensors that the model lacks: {sorted(tensors)}")


def _gguf_name(spec: ModelSpec, module: str) -> str:
    return f"{_names(len(spec.architecture.layers)).get_name(module)}.weight"


@cache
def _names(layers: int) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)


def _interleave(spec: ModelSpec, name: str, outputs: Tensor) -> Tensor:
    """llama.cpp's RoPE pairs neighbouring values, where this model's pairs the two halves of a head."""
    if "q_proj" not in name and "k_proj" not in name:
        return outputs
    return outputs.unflatten(0, (-1, 2, spec.architecture.config.heads.dim // 2)).transpose(1, 2).flatten(0, 2)


def _close(writer: gguf.GGUFWriter, path: Path) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".part").rename(path)
