"""GGUF files of mixtures of experts and of LFM2, with the keys and tensors that llama.cpp's converters write."""

import gguf
import torch
import transformers

from tests.support import exports, gguf_files, mixtures, tiny
from tests.support.families import FULL

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_moe_text": "qwen35moe",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "gpt_oss": "gpt-oss",
}
# These replace the options that no key can say.
CHANGES = {
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "num_hidden_layers": 2},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "gpt_oss": {"swiglu_limit": 7.0},
}


def save(family, folder):
    width = "intermediate_size" if family in ("mixtral", "gpt_oss") else "moe_intermediate_size"
    return mixtures.save(family, folder, **{"hidden_size": 96, width: 64} | CHANGES.get(family, {}))


def write(base, root, kind):
    """Returns a file whose experts have that type, and a checkpoint with the values that the gguf package reads."""
    config = transformers.AutoConfig.from_pretrained(base).to_dict()
    architecture = ARCHITECTURES[config["model_type"]]
    kinds = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(kinds[architecture], config["num_hidden_layers"])
    contents = gguf_files.Contents(architecture, _fields(config), {})

    oracle = tiny.load_model(base)
    for name, tensor in oracle.state_dict().items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        for own_name, own in _as_converted(name, tensor, config):
            gguf_name = table.get_name(own_name, [".weight", ".bias"])
            contents.tensors[gguf_name] = own
            if own.dim() == 3:
                data = gguf.quantize(own.contiguous().numpy(), kind)
                own.copy_(torch.from_numpy(gguf.dequantize(data, kind)))  # It is a view of the oracle's.
                contents.tensors[gguf_name] = gguf_files.Blocks(kind.name, data)
    folder = exports.with_tensors(base, root / "oracle", {})
    oracle.save_pretrained(folder)
    return contents.write(root / "model.gguf"), folder


def _as_converted(name, tensor, config):
    family = config["model_type"]
    if ".experts." in name:
        return _experts(name, tensor, is_gpt_oss=family == "gpt_oss")
    if family == "mixtral":
        tensor = exports.interleaved(name, tensor, config["head_dim"])
    if family == "qwen3_5_moe_text":
        tensor = gguf_files.converted(name, tensor, config | {"model_type": "qwen3_5_text"})
    if name.endswith(("conv.conv.weight", "shared_expert_gate.weight")):
        tensor = tensor.squeeze()
    endings = {"dt_bias": "dt_proj.bias", "expert_bias": "expert_bias.bias", "sinks": "sinks.weight"}
    path, _, last = name.rpartition(".")
    return [(f"{path}.{endings.get(last, last)}", tensor)]


def _experts(name, tensor, is_gpt_oss):
    name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
    if is_gpt_oss and tensor.dim() == 3:
        tensor = tensor.mT
    if "gate_up_proj" not in name:
        return [(name, tensor)]
    gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, dim=1)
    return [(name.replace("gate_up", "gate"), gate), (name.replace("gate_up", "up"), up)]


def _fields(config):
    family = config["model_type"]
    is_lfm2 = family.startswith("lfm2")
    absent = {"intermediate_size": None, "head_dim": None, "rms_norm_eps": config.get("norm_eps")}
    fields = gguf_files.common_fields(absent | config)
    fields |= {
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "leading_dense_block_count": config.get("num_dense_layers"),
    }
    if is_lfm2:
        kv_heads = [config["num_key_value_heads"] * (kind == FULL) for kind in config["layer_types"]]
        fields |= {"attention.head_count_kv": kv_heads, "shortconv.l_cache": config["conv_L_cache"]}
    if family == "lfm2":
        fields["feed_forward_length"] = transformers.models.lfm2.modeling_lfm2.Lfm2MLP(
            transformers.Lfm2Config(**config)
        ).w1.out_features
    if family == "lfm2_moe":
        fields["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID.value
    if family == "gpt_oss":
        fields["attention.sliding_window"] = config["sliding_window"]
        fields["expert_feed_forward_length"] = config["intermediate_size"]
        del fields["rope.scaling.yarn_truncate"]  # Early files lack it.
    if family == "qwen3_5_moe_text":
        fields |= gguf_files.delta_net_fields(config)
    return fields
