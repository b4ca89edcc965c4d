"""Four-bit bases and their adapters, made as users make them: by bitsandbytes, through transformers and PEFT."""

import shutil
import warnings

import torch
import transformers
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit, Params4bit
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from tests.support import tiny

NF4 = {"bnb_4bit_quant_type": "nf4"}
NF4_DOUBLE = NF4 | {"bnb_4bit_use_double_quant": True}
FP4 = {"bnb_4bit_quant_type": "fp4"}
# For tiny.save_model. Triton's interpreter takes long over each group of columns, and this model has few.
FEW_GROUPS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}


def load(folder, settings=None, dtype=torch.float32):
    """A 4-bit checkpoint, or another that is rounded with these `settings` of BitsAndBytesConfig."""
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **settings)} if settings else {}
    sees = "vision_config" in transformers.AutoConfig.from_pretrained(folder).to_dict()
    loader = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=dtype, device_map="cpu", attn_implementation="eager", **options)
    for layer in rounded_layers(model).values():
        layer.support_avx512bf16_for_cpu = False  # That kernel would multiply in bfloat16.
    return model


def rounded_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear4bit)}


def widened(weight):
    return dequantize_4bit(weight.data, weight.quant_state)


def round_again(layer, **options):
    """With options of Params4bit that transformers does not offer, or not for one layer alone."""
    layer.weight = Params4bit(widened(layer.weight), module=layer, **options).to("cpu")


def save(model, base, folder):
    """With the tokenizer of `base`."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    return folder


def save_adapter(model, folder, seed=0, **options):
    """Moves every trainable parameter, as training would. Returns the model with the adapter on it."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": tiny.PROJECTIONS} | options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(prepare_model_for_kbit_training(model, use_gradient_checkpointing=False), config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.06 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()


def load_adapter(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, folder)
