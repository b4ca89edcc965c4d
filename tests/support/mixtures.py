"""A seeded checkpoint of each mixture of experts, and adapters in every layout that trainers save."""

import json
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import save_file

from tests.support import families, tiny
from tests.support.families import FULL, LINEAR, QWEN3_5, QWEN_TOWER, SLIDING, WINDOW, YARN, Seeded

EXPERTS = 6
INNER = 40
ATTENTION = ["q_proj", "k_proj", "v_proj"]
QWEN3_5_MOE = QWEN3_5 | {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": INNER,
    "shared_expert_intermediate_size": 56,
}
MIXTURES = {
    "mixtral": Seeded("Mixtral", {"num_local_experts": EXPERTS, "intermediate_size": INNER, "sliding_window": WINDOW}),
    "qwen3_moe": Seeded(
        "Qwen3Moe",
        {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "num_experts": EXPERTS,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": INNER,
        },
    ),
    "qwen3_5_moe_text": Seeded("Qwen3_5MoeText", QWEN3_5_MOE),
    "qwen3_5_moe": Seeded("Qwen3_5Moe", QWEN3_5_MOE, wrapper={"vision_config": QWEN_TOWER}),
    "lfm2_moe": Seeded(
        "Lfm2Moe",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", FULL, "conv"],
            "num_dense_layers": 1,
            "num_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": INNER,
            "routed_scaling_factor": 1.5,
        },
    ),
    # As in the published models, its down_proj is square.
    "gpt_oss": Seeded(
        "GptOss",
        {
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "intermediate_size": 104,
            "layer_types": [SLIDING, FULL],
            "sliding_window": WINDOW,
            "swiglu_limit": 1.5,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
}
TEXT_MIXTURES = [name for name, seeded in MIXTURES.items() if seeded.wrapper is None]
BOTH_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]
RANK = 3
ALPHA = 6


def save(name, folder, **changes):
    return families.save_seeded(MIXTURES[name], folder, **changes)


def save_with_peft(base, folder, **options):
    """On attention, the router and both matrices of the experts, as PEFT saves them today."""
    is_gpt_oss = "gpt_oss" in (base / "config.json").read_text()
    router = "router.weight" if is_gpt_oss else "gate.weight"
    defaults = {"target_modules": ATTENTION, "target_parameters": [*BOTH_PARAMETERS, router]}
    return tiny.save_adapter(base, folder, **defaults | options)


@dataclass
class Factors:
    a: torch.Tensor  # [experts or 1, rank, in]
    b: torch.Tensor  # [experts or 1, out, rank]

    def for_each_expert(self):
        return Factors(self.a.expand(EXPERTS, -1, -1), self.b.expand(EXPERTS, -1, -1))

    def transposed(self):
        return Factors(self.b.mT, self.a.mT)


class Updates:
    """Random updates of every layer's experts, and the oracle: the base, with each added to its expert's weights."""

    def __init__(self, base, projections=("gate_up_proj", "down_proj"), shared=False, seed=0):
        self.oracle = tiny.load_model(base)
        self.by_path = {}
        generator = torch.Generator().manual_seed(seed)
        for path, module in self.oracle.named_modules():
            if not path.endswith(".experts"):
                continue
            for projection in projections:
                weight = _weight_of(module, projection)
                _, outputs, inputs = weight.shape
                shares_a = shared and projection != "down_proj"
                shares_b = shared and projection == "down_proj"
                a = 0.15 * torch.randn(1 if shares_a else EXPERTS, RANK, inputs, generator=generator)
                b = 0.15 * torch.randn(1 if shares_b else EXPERTS, outputs, RANK, generator=generator)
                weight += ALPHA / RANK * b @ a
                self.by_path.setdefault(path, {})[projection] = Factors(a, b)

    def tensors(self, layout):
        return {
            f"base_model.model.{path}.{key}": tensor.contiguous().clone()
            for path, factors in self.by_path.items()
            for key, tensor in layout(factors).items()
        }

    def save(self, folder, layout, **config):
        return save_tensors(folder, self.tensors(layout), **config)


def _weight_of(module, projection):
    """A view, as [experts, out, in]."""
    is_gpt_oss = hasattr(module, "gate_up_proj_bias")
    weight = getattr(module, "down_proj" if projection == "down_proj" else "gate_up_proj").detach()
    if is_gpt_oss:
        weight = weight.mT
    if projection not in ("gate_proj", "up_proj"):
        return weight
    half = int(projection == "up_proj")
    return weight[:, half::2] if is_gpt_oss else weight.chunk(2, dim=1)[half]


def config_of(**fields):
    return {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | fields


def save_tensors(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config_of(**config)))
    return folder


APART = ("gate_proj", "up_proj", "down_proj")
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def per_expert(factors, key="{expert}.{name}", names=None):
    tensors = {}
    for projection, pair in factors.items():
        for expert in range(EXPERTS):
            module = key.format(expert=expert, name=(names or {}).get(projection, projection))
            tensors[f"{module}.lora_A.weight"] = pair.for_each_expert().a[expert]
            tensors[f"{module}.lora_B.weight"] = pair.for_each_expert().b[expert]
    return tensors


def stacked(factors, names=None):
    tensors = {}
    for projection, pair in factors.items():
        name = (names or {}).get(projection, projection)
        tensors |= {f"{name}.lora_A.weight": pair.a, f"{name}.lora_B.weight": pair.b}
    return tensors


def shared_beside_per_expert(factors):
    shared = {key: tensor for key, tensor in stacked(factors).items() if len(tensor) == 1}
    own = {key: tensor for key, tensor in per_expert(factors).items() if key.partition(".")[2] not in shared}
    return shared | own


def flat(factors, transposed=False, grouped=False, nested=False):
    tensors = {}
    for projection, pair in factors.items():
        pair = pair.for_each_expert()
        if transposed:
            pair = pair.transposed()
        b = pair.b.permute(1, 0, 2) if grouped else pair.b.permute(1, 2, 0)
        wrapper = "base_layer." if projection == "gate_up_proj" and len(factors) == 2 else ""
        tensors[f"{wrapper}lora_A.weight"] = pair.a if nested else pair.a.flatten(0, 1)
        tensors[f"{wrapper}lora_B.weight"] = b if nested else b.flatten(1)
    return tensors


listed = partial(per_expert, key="{name}s.{expert}")
flat_transposed = partial(flat, transposed=True)
flat_grouped = partial(flat, grouped=True)
TARGETS = {"target_parameters": BOTH_PARAMETERS}
GROUPED = {"lora_B_layout": "grouped_by_expert"}
EACH_GROUPED = {"parameters": {"gate_up_proj": GROUPED, "experts.down_proj": GROUPED}}

# Each layout's writer, and what its config says. These have one update for gate and up together.
FUSED_LAYOUTS = {
    "per expert": (per_expert, {}),
    "listed": (listed, {}),
    "flat": (flat, TARGETS),
    "transposed": (flat_transposed, TARGETS | {"peft_version": "0.18.0"}),
    "grouped": (flat_grouped, TARGETS | GROUPED),
    "grouped by parameter": (flat_grouped, {"lora_B_layout": "mixed", "unsloth_fused_expert_lora": EACH_GROUPED}),
    "grouped, by early Unsloth": (
        partial(flat_transposed, grouped=True),
        TARGETS | {"auto_mapping": {"unsloth_fixed": True}},
    ),
    "by later Unsloth": (flat, TARGETS | {"auto_mapping": {"unsloth_fixed": True, "lora_B_layout": "rank_major"}}),
    "stacked": (stacked, {}),
    "nested": (partial(flat, nested=True), {}),
}
# These have gate and up apart, and their updates share the outer factors.
SHARED_LAYOUTS = {
    "Tinker": (partial(stacked, names=NUMBERED), {}),
    "Tinker's converter": (partial(per_expert, names=NUMBERED), {}),
    "Megatron-Bridge": (shared_beside_per_expert, {}),
}


def save_adapters(base, root):
    """Returns each adapter's oracle, by its name. They have one of each kind that the kernels can tell apart."""
    oracles = {"": tiny.load_model(base)}
    oracles["peft"] = tiny.load_peft(base, save_with_peft(base, root / "peft", r=17))
    everything = {"target_modules": "all-linear", "target_parameters": None, "seed": 1}
    oracles["all-linear"] = tiny.load_peft(base, save_with_peft(base, root / "all-linear", **everything))
    for seed, (name, (layout, config)) in enumerate((FUSED_LAYOUTS | SHARED_LAYOUTS).items()):
        updates = Updates(base, APART, shared=True, seed=seed) if name in SHARED_LAYOUTS else Updates(base, seed=seed)
        updates.save(root / f"layout{seed}", layout, **config)
        oracles[f"layout{seed}"] = updates.oracle
    return oracles
