"""Seeded LFM2 and LFM2-VL checkpoints, and their oracle: transformers' processor and model, with PEFT."""

import io
import warnings

import torch
from peft import PeftModel
from PIL import Image
from transformers import (
    AutoProcessor,
    Lfm2Config,
    Lfm2ForCausalLM,
    Lfm2VlConfig,
    Lfm2VlForConditionalGeneration,
    Lfm2VlImageProcessor,
    Lfm2VlProcessor,
)

from tests.support import tiny

TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}", "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
)
MARKS = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
MARKS += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
TEXT = {"hidden_size": 104, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
TEXT |= {"intermediate_size": 200, "block_multiple_of": 8, "full_attn_idxs": [1], "max_position_embeddings": 2048}
TOWER = {"hidden_size": 72, "intermediate_size": 88, "num_attention_heads": 3, "num_hidden_layers": 2}
TILING = {"tile_size": 128, "min_image_tokens": 4, "max_image_tokens": 16, "max_tiles": 6}
LANGUAGE_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj", "in_proj", "w1", "w2", "w3"]
PARTS = {
    "language": rf".*language_model.*\.({'|'.join(LANGUAGE_TARGETS)})",
    "tower": r".*vision_tower.*\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2|patch_embedding)",
    "projector": r".*\.linear_[12]",
}


def save_lfm2(folder, **options):
    torch.manual_seed(0)
    _save(Lfm2ForCausalLM(Lfm2Config(**TEXT | options, vocab_size=tiny.VOCAB)), folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def make_processor(**tiling):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    return Lfm2VlProcessor(Lfm2VlImageProcessor(**tiling), tokenizer, TEMPLATE)


def save_lfm2_vl(folder, tower=None, **options):
    torch.manual_seed(0)
    make_processor(**TILING).save_pretrained(folder)
    text, tower = TEXT | {"vocab_size": tiny.VOCAB + len(MARKS)}, TOWER | {"num_patches": 49} | (tower or {})
    sizes = {"image_token_id": tiny.VOCAB, "projector_hidden_size": 56}
    config = Lfm2VlConfig(text_config=text, vision_config={"vision_use_head": False} | tower, **sizes | options)
    return _save(Lfm2VlForConditionalGeneration(config), folder)


def _save(model, folder):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn_like(parameter)
            vector = noise / 5 + ("norm" in name and "weight" in name)
            parameter.copy_(vector if noise.dim() == 1 else noise * 1.3 / noise[0].numel() ** 0.5)
    model.save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    """Blotches with grain, so that a wrong order or a wrong filter shows."""
    generator = torch.Generator().manual_seed(seed)
    coarse = Image.fromarray(torch.randint(200, (7, 9, 3), generator=generator, dtype=torch.uint8).numpy())
    grain = torch.randint(56, (height, width, 3), generator=generator, dtype=torch.uint8).numpy()
    return Image.fromarray(grain + coarse.resize((width, height)))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Oracle:
    """Stands in for a model in `calls.errors`, for one prompt."""

    def __init__(self, base, adapter, text, images):
        self._model = tiny.load_model(base)
        if adapter:
            with warnings.catch_warnings(action="ignore"):
                self._model = PeftModel.from_pretrained(self._model, adapter)
        self._inputs = dict(AutoProcessor.from_pretrained(base)(text=text, images=images or None, return_tensors="pt"))
        self.prompt = self._inputs.pop("input_ids")[0].tolist()
        del self._inputs["attention_mask"]

    def __call__(self, input_ids):
        return self._model(input_ids=input_ids, **self._inputs)
