"""Loads a base model with transformers and an adapter with PEFT, as the adapter was trained."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lorakeet.common.adapter_files import CONFIG, FULLY_TRAINED, NEW_EMBEDDINGS, WEIGHTS
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.experts import AROUND_EXPERTS
from lorakeet.lora.files import Files, parse_json, read_tensors, read_text
from lorakeet.lora.keys import Key, Role, decoder_path, parse_key, path_under, regular_key
from lorakeet.lora.tensors import idle_tensors
from lorakeet.models.architecture import Architecture
from lorakeet.models.names import module_name

PEFT_PREFIX = "base_model.model."


@torch.no_grad()
def load_base(spec: ModelSpec, files: Files, vocab_size: int) -> Any:
    """transformers' model, resized to the adapter's vocabulary, with the adapter's files that PEFT does not read."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils.logging import disable_progress_bar

    architecture = spec.architecture
    is_multimodal = architecture.vision or architecture.unserved_inputs
    loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    disable_progress_bar()
    # The other kinds of attention have no softcap.
    model: Any = loader.from_pretrained(spec.folder, dtype=torch.float32, attn_implementation="eager")
    if vocab_size != architecture.vocab_size:
        _resize(model, architecture, vocab_size)

    decoder = _decoder_path_in(model)
    fully_trained = {}
    for name, tensor in read_tensors(files, FULLY_TRAINED).items():
        fully_trained[_respelled(name.replace(".base_layer", ""), decoder, architecture)] = tensor
    model.load_state_dict(fully_trained, strict=False)
    _set_new_embeddings(model, read_tensors(files, NEW_EMBEDDINGS), first_id=architecture.vocab_size)
    return model


def load_adapter(base_model: Any, files: Files, architecture: Architecture) -> Any:
    """PEFT would pass over the tensors of an adapter that was trained on another class of the model."""
    from peft import PeftModel

    if CONFIG not in files:
        raise ValueError(f"it has no {CONFIG}")
    config = parse_json(CONFIG, read_text(files, CONFIG))
    tensors = read_tensors(files, WEIGHTS)
    idle = idle_tensors(tensors, architecture)
    running = {name: tensor for name, tensor in tensors.items() if name not in idle}
    keys = [_key_of(name, architecture) for name in running]
    decoder = _decoder_path_in(base_model)

    if decoder_path(keys) == decoder and not idle:
        model = PeftModel.from_pretrained(base_model, str(files[CONFIG].parent))
    elif config.get("target_parameters"):
        raise ValueError("it has target_parameters, and was trained on another class of the model")
    else:
        with tempfile.TemporaryDirectory() as copy:
            respelled = {
                PEFT_PREFIX + _respelled(name, decoder, architecture): tensor.clone().contiguous()
                for name, tensor in running.items()
            }
            save_file(respelled, Path(copy, WEIGHTS[0]))
            Path(copy, CONFIG).write_text(json.dumps(_respelled_config(config, keys, base_model, architecture)))
            model = PeftModel.from_pretrained(base_model, copy)

    _check_all_adapted(model, keys)
    if config.get("peft_version") is None and architecture.embedding_scales_itself:
        _hide_embedding_scales(model)
    return model


def _key_of(name: str, architecture: Architecture) -> Key:
    """To PEFT, all of a layer's routed experts are one module."""
    around = AROUND_EXPERTS.fullmatch(name)
    if around and module_name(around["path"]) in architecture.mixtures:
        return parse_key(f"{around['path']}.{Role.A.value}")
    return parse_key(regular_key(name, architecture))


def _resize(model: Any, architecture: Architecture, vocab_size: int) -> None:
    """Rows that the adapter does not give are zeros on the server, and not random."""
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for table in architecture.embeddings:
        weight = model.get_submodule(path_under(_decoder_path_in(model), table.name)).weight
        weight[table.inputs :] = 0


def _set_new_embeddings(model: Any, added: Mapping[str, Tensor], first_id: int) -> None:
    tables = {"input_embeddings": model.get_input_embeddings(), "output_embeddings": model.get_output_embeddings()}
    if "output_embeddings" in added:  # It unties the head.
        head = tables["output_embeddings"]
        head.weight = torch.nn.Parameter(head.weight.clone())
    for name, rows in added.items():
        tables[name].weight[first_id : first_id + len(rows)] = rows


def _decoder_path_in(model: Any) -> str:
    embedding = model.get_input_embeddings()
    path: str = next(path for path, module in model.named_modules() if module is embedding)
    return path.rpartition(".")[0]


def _respelled(path: str, decoder: str, architecture: Architecture) -> str:
    """The path of a module or a tensor in a model whose decoder is at `decoder`."""
    name = module_name(path)
    if any(f"{name}.".startswith(f"{visual}.") for visual in architecture.visual_modules):
        return name
    return path_under(decoder, name)


def _respelled_config(
    config: Mapping[str, Any], keys: list[Key], model: Any, architecture: Architecture
) -> dict[str, Any]:
    """Resolves each pattern against the paths that the trainer saw, and lists the modules under their new paths."""
    from peft.utils.other import get_pattern_key

    decoder = _decoder_path_in(model)
    adapted = {key.path: _respelled(key.module, decoder, architecture) for key in keys if key.role is Role.A}
    respelled = {
        **config,
        "target_modules": sorted(adapted.values()),
        "exclude_modules": None,
        "layers_to_transform": None,
        "layers_pattern": None,
    }
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = config.get(field) or {}
        matches = {new_path: get_pattern_key(list(patterns), path) for path, new_path in adapted.items()}
        respelled[field] = {f"^{path}": patterns[match] for path, match in matches.items() if match in patterns}

    new_paths = _running_modules(model, decoder_path(keys), architecture)
    respelled["modules_to_save"] = _named(config.get("modules_to_save") or [], new_paths) or None
    token_indices = config.get("trainable_token_indices")
    if isinstance(token_indices, dict):
        by_path = {path: ids for name, ids in token_indices.items() for path in _named([name], new_paths)}
        respelled["trainable_token_indices"] = by_path or None
    return respelled


def _running_modules(model: Any, trained_decoder: str, architecture: Architecture) -> dict[str, str]:
    """Each module's path in `model`, by the path that the trainer saw."""
    new_paths = {}
    for path, _ in model.named_modules():
        if path and not architecture.never_runs(f"{module_name(path)}."):
            new_paths[_respelled(path, trained_decoder, architecture)] = path
    return new_paths


def _named(endings: Iterable[str], new_paths: Mapping[str, str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [new_path for path, new_path in new_paths.items() if f".{path}".endswith(dotted)]


def _check_all_adapted(model: Any, keys: Iterable[Key]) -> None:
    """PEFT only warns of an update for which it finds no module, such as one of a module's row ranges."""
    adapted = {module_name(path) for path, module in model.named_modules() if hasattr(module, "lora_A")}
    for key in keys:
        if key.role is Role.A and key.module not in adapted:
            raise ValueError(f"it would leave out the update of {key.path}")


def _hide_embedding_scales(model: Any) -> None:
    """Makes PEFT run embeddings as it did before version 0.18."""
    for module in model.modules():
        if hasattr(type(module), "_get_embed_scale"):
            module._get_embed_scale = lambda: None
