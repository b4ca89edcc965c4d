"""A PEFT adapter for a tiny model, written again as other trainers save theirs."""

import json

import gguf
from safetensors.torch import load_file, save_file

from tests.support import exports, tiny

HEAD_DIM = 24
ONLY_UPDATES = {"save_embedding_layers": False}


def _updates(peft):
    """Each factor as (module, "A" or "B", tensor), and the adapter's config."""
    factors = []
    for key, tensor in load_file(peft / "adapter_model.safetensors").items():
        module, _, role = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        factors.append((module, role[-1], tensor))
    return factors, json.loads((peft / "adapter_config.json").read_text())


def to_llama_cpp(peft, folder, architecture, names_of=None):
    factors, config = _updates(peft)
    folder.mkdir(parents=True)
    writer = gguf.GGUFWriter(folder / "My Fine-Tune F32.gguf", architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", config["lora_alpha"])
    names = gguf.get_tensor_name_map(names_of or gguf.MODEL_ARCH[architecture.upper()], 2)
    for module, half, tensor in factors:
        if half == "B" and architecture == "llama":
            tensor = exports.interleaved(module, tensor, HEAD_DIM)
        if half == "A" and "embed_tokens" in module:
            tensor = tensor.T.contiguous()
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{half.lower()}", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder


def to_mistral_finetune(peft, folder):
    factors, config = _updates(peft)
    folder.mkdir(parents=True)
    tensors = {}
    for module, half, tensor in factors:
        if half == "B":
            tensor = exports.interleaved(module, tensor, HEAD_DIM)
        for old, new in exports.MISTRAL_NAMES.items():
            module = module.replace(old, new)
        tensors[f"{module}.lora_{half}.weight"] = tensor
    save_file(tensors, folder / "lora.safetensors")
    lora = {"enable": True, "rank": config["r"], "dropout": 0.0, "scaling": config["lora_alpha"] / config["r"]}
    tiny.edit_json(folder / "params.json", dim=104, lora=lora)
    return folder


def add_pooling(folder, *more_modules, **pooling):
    """sentence-transformers' files."""
    kinds = ["Transformer", "Pooling", *more_modules]
    modules = [
        {"idx": index, "path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    tiny.edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=104, **pooling)
    return folder
