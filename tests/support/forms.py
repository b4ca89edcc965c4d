"""One adapter of every form, each with its oracle."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

TABLES = ["embed_tokens", "lm_head"]
WITH_TABLES = {"target_modules": ["q_proj", *TABLES]}
INVOCATION = [7, 8, 9]
ADDED = 3
OPTIONS = {
    "rank1": {"r": 1},
    "rank512": {"r": 512, "lora_alpha": 64, "target_modules": ["k_proj", "down_proj"]},
    "regex_targets": {"target_modules": r".*\.1\.(mlp|self_attn)\.[uvo]p?_proj"},
    "rslora": {"use_rslora": True, "r": 9},
    "patterns": {
        "rank_pattern": {"layers.0.self_attn.q_proj": 7, "(q|v)_proj": 2, "own_proj": 11},
        "alpha_pattern": {"^model.layers.1.mlp.up_proj": 30, "v_proj": 3},
    },
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both_tables": WITH_TABLES,
    "tied_lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "lora_bias": {"lora_bias": True, "target_modules": [*tiny.PROJECTIONS, "lm_head"]},
    "bias_all": {"bias": "all", "target_modules": ["q_proj"]},
    "bias_lora_only": {"bias": "lora_only"},
    "dora": {"use_dora": True},
    "dora_bias": {"use_dora": True, "bias": "all", "use_rslora": True},
    "dora_tables": WITH_TABLES | {"use_dora": True},
    "saved_norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "saved_embedding": {"modules_to_save": ["embed_tokens"]},
    "saved_head": {"modules_to_save": ["lm_head"]},
    "saved_tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved_linear": {"target_modules": ["q_proj"], "modules_to_save": ["v_proj", "mlp"]},
    "token_rows": {"trainable_token_indices": [41, 5, 299]},
    "token_rows_each": {"trainable_token_indices": {"embed_tokens": [41, 5], "lm_head": [5, 6, 7]}},
    "added_saved": {"added_tokens": ADDED, "modules_to_save": TABLES},
    "added_bare": {"added_tokens": ADDED},
    "added_lora": WITH_TABLES | {"added_tokens": ADDED},
    "added_dora": WITH_TABLES | {"added_tokens": ADDED, "use_dora": True},
    "added_head_bias": {
        "added_tokens": ADDED,
        "target_modules": ["lm_head"],
        "lora_bias": True,
        "modules_to_save": ["embed_tokens"],
    },
    "added_rows": {"added_tokens": ADDED, "trainable_token_indices": [5, 300, 301, 302]},
    "alora": {"alora_invocation_tokens": INVOCATION, "target_modules": [*tiny.PROJECTIONS, "lm_head"]},
    "velora": {"velora_config": {"num_groups": 4, "init_type": "random"}},
    "monteclora": {"monteclora_config": {"num_samples": 2}, "target_modules": ["q_proj", "v_proj"]},
    "mica": {"init_lora_weights": "mica"},
}


@dataclass
class Form:
    oracle: torch.nn.Module
    prompt: list[int] = field(default_factory=lambda: [*tiny.prompt(9), 41, *INVOCATION, 5, 299, *INVOCATION, 6, 11])


def save_forms(base, root, projections=tiny.PROJECTIONS):
    """`projections` are the linear modules of the base's layers."""
    forms = {}
    for seed, (name, options) in enumerate(OPTIONS.items()):
        options = _with_projections(options, projections)
        added = options.get("added_tokens", 0)
        folder = tiny.save_adapter(base, root / name, seed, **options)
        if "rank_pattern" in options:  # The first to match counts, and PEFT before 0.22 sorts them as it saves.
            patterns = {field: options[field] for field in ("rank_pattern", "alpha_pattern")}
            tiny.edit_json(folder / "adapter_config.json", **patterns)
        forms[name] = Form(tiny.load_peft(base, folder, added))
        forms[name].prompt[2:2] = range(tiny.VOCAB, tiny.VOCAB + added)
    forms["new_embeddings"] = _new_embeddings(base, root / "new_embeddings", projections)
    forms["changed_base_table"] = _changed_base_table(base, root / "changed_base_table")
    if projections == tiny.PROJECTIONS:
        forms["fused"] = _fused(base, root / "fused")
    return forms


def _with_projections(options, projections):
    """Puts a family's own modules in place of Llama's."""
    targets = options.get("target_modules", tiny.PROJECTIONS)
    if isinstance(targets, str):
        return options
    if set(tiny.PROJECTIONS) <= set(targets):
        targets = [*projections, *(name for name in targets if name not in tiny.PROJECTIONS)]
    elif "qkv_proj" in projections:
        targets = ["qkv_proj" if name in ("q_proj", "k_proj", "v_proj") else name for name in targets]
    if "qkv_proj" in projections and "v_proj" in options.get("modules_to_save", ()):
        options = options | {"modules_to_save": ["o_proj", "mlp"]}  # "v_proj" would match the target too.
    return options | {"target_modules": targets}


def _new_embeddings(base, folder, projections=tiny.PROJECTIONS):
    tiny.save_adapter(base, folder, target_modules=projections)
    inputs, outputs = 0.2 * torch.randn(2, ADDED, 104)
    save_file(
        {"input_embeddings": inputs.clone(), "output_embeddings": outputs.clone()},
        folder / "new_embeddings.safetensors",
    )
    (folder / "added_tokens.json").write_text(
        json.dumps({f"<new{index}>": tiny.VOCAB + index for index in range(ADDED)})
    )
    form = Form(tiny.load_peft(base, folder, ADDED))
    for table, rows in ((form.oracle.get_input_embeddings(), inputs), (form.oracle.get_output_embeddings(), outputs)):
        table.weight = torch.nn.Parameter(torch.cat([table.weight[: tiny.VOCAB], rows]))
    form.prompt[2:2] = [302, 300]
    return form


def _changed_base_table(base, folder):
    file = tiny.save_adapter(base, folder, target_modules=["embed_tokens"]) / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors["base_model.model.model.embed_tokens.base_layer.weight"] += 0.05 * torch.randn(tiny.VOCAB, 104)
    save_file(tensors, file)
    return Form(tiny.load_peft(base, folder))


def _fused(base, folder):
    """PEFT loads the same adapter in its split spelling, with A repeated."""
    file = tiny.save_adapter(base, folder) / "adapter_model.safetensors"
    split, fused = load_file(file), {}
    for layer in range(tiny.load_model(base).config.num_hidden_layers):
        for block, name, parts in (("self_attn", "qkv", "qkv"), ("mlp", "gate_up", ("gate", "up"))):
            key = f"base_model.model.model.layers.{layer}.{block}.{{}}_proj.lora_{{}}.weight".format
            split |= {key(part, "A"): split[key(parts[0], "A")].clone() for part in parts}
            fused[key(name, "A")] = split[key(parts[0], "A")].clone()
            fused[key(name, "B")] = torch.cat([split[key(part, "B")] for part in parts])
    save_file(split, file)
    form = Form(tiny.load_peft(base, folder))
    save_file(fused | {key: tensor for key, tensor in split.items() if "o_proj" in key or "down_proj" in key}, file)
    return form
