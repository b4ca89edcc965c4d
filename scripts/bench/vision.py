"""Requests with one image each and an adapter each, at LFM2-VL-450M's shape with random weights, beside PEFT.

Example: python -m scripts.bench.vision
"""

import io
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import torch
from peft import PeftModel
from PIL import Image
from transformers import Lfm2VlConfig, Lfm2VlForConditionalGeneration

from lorakeet.clients import Client
from lorakeet.loading.spec import ModelSpec
from scripts.bench.tenants import WORK, write_adapters
from scripts.server import Server

TEXT_CONFIG = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_hidden_layers": 16,
    "intermediate_size": 6656,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "in_proj", "w1", "w2", "w3", "fc1", "fc2", "linear_1", "linear_2")
PROMPT = "<image>Describe this picture in a few words."
SIDE = 512  # pixels
PATCH = 16  # pixels on a side
GRID = SIDE // PATCH  # patches on a side


def write_model(folder: Path) -> ModelSpec:
    from tests.support.tiny import VOCAB, make_tokenizer

    if not (folder / "tokenizer.json").exists():
        config = Lfm2VlConfig(text_config=TEXT_CONFIG, vision_config={"vision_use_head": False}, image_token_id=VOCAB)
        Lfm2VlForConditionalGeneration(config).bfloat16().save_pretrained(folder)
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(["<image>", "<|image_start|>", "<|image_end|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
    return ModelSpec.from_pretrained(folder)


def load_peft(spec: ModelSpec, adapters: Path, count: int) -> PeftModel:
    base = Lfm2VlForConditionalGeneration.from_pretrained(spec.folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapters / "a0", "a0")
    for index in range(1, count):
        model.load_adapter(adapters / f"a{index}", f"a{index}")
    return model.eval()


def random_images(count: int) -> np.ndarray:
    return np.random.default_rng().integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)


def as_png(image: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def as_patches(image: torch.Tensor) -> torch.Tensor:
    """Returns an image as the tower takes it: [1, patches, values in a patch], with values from -1 to 1."""
    scaled = image / 127.5 - 1
    by_patch = scaled.view(GRID, PATCH, GRID, PATCH, 3).transpose(1, 2)
    return by_patch.reshape(1, GRID * GRID, -1)


def lorakeet_seconds(client: Client, prompt: str, files: list[bytes], tokens: int) -> float:
    """Times one request for each file, all at once, each with an adapter of its own."""

    def ask(index: int) -> int:
        responses = client.generate(
            prompt, images=[files[index]], adapter=f"a{index}", max_tokens=tokens, temperature=0, ignore_eos=True
        )
        return sum(len(response.token_ids) for response in responses)

    started = time.perf_counter()
    with ThreadPoolExecutor(len(files)) as threads:
        generated = sum(threads.map(ask, range(len(files))))
    assert generated == tokens * len(files)
    return time.perf_counter() - started


@torch.no_grad()
def peft_seconds(model: PeftModel, prompt_ids: list[int], images: np.ndarray, tokens: int) -> float:
    """Times the same work. PEFT cannot mix adapters in the projector, so it encodes each image alone."""
    started = time.perf_counter()
    names = [f"a{index}" for index in range(len(images))]
    prompts = torch.tensor([prompt_ids] * len(images))
    inputs = model.get_input_embeddings()(prompts)
    is_image_token = prompts[0] == model.config.image_token_id
    grid_shape = torch.tensor([[GRID, GRID]])
    patch_mask = torch.ones(1, GRID * GRID)

    for name, image, embeddings in zip(names, torch.from_numpy(images), inputs, strict=True):
        model.set_adapter(name, inference_mode=True)
        encoded = model.get_image_features(as_patches(image), grid_shape, patch_mask)
        embeddings[is_image_token] = encoded.pooler_output[0]

    model.generate(
        inputs_embeds=inputs,
        attention_mask=torch.ones_like(prompts),
        adapter_names=names,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
    )
    return time.perf_counter() - started


def print_first_token_times(client: Client) -> None:
    """Shows what the caches save: first that of image features, and then that of prefixes too."""
    files = [as_png(image) for image in random_images(1)]
    new_image = lorakeet_seconds(client, PROMPT, files, tokens=1)
    new_text = lorakeet_seconds(client, f"Look: {PROMPT}", files, tokens=1)
    repeated = lorakeet_seconds(client, PROMPT, files, tokens=1)
    print(f"First token: new image {new_image:.2f} s, after other text {new_text:.2f} s, same prompt {repeated:.2f} s")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--requests", default=8)
@click.option("--output-tokens", default=64)
@click.option("--rounds", default=2)
def main(requests: int, output_tokens: int, rounds: int) -> None:
    spec = write_model(WORK / "lfm2-vl/model")
    adapters = write_adapters(spec, WORK / "lfm2-vl/adapters", requests, targets=TARGETS)
    model = load_peft(spec, adapters, requests)

    with Server(spec.folder, "--adapter-dir", adapters) as server, Client(server.address) as client:
        for index in range(requests):
            client.tokenize("a", adapter=f"a{index}")  # Both systems have read every adapter before timing starts.

        our_seconds = math.inf
        their_seconds = math.inf
        for _ in range(rounds):
            images = random_images(requests)
            files = [as_png(image) for image in images]
            our_seconds = min(our_seconds, lorakeet_seconds(client, PROMPT, files, output_tokens))
            prompt_ids = client.tokenize(PROMPT, images=files[:1])
            their_seconds = min(their_seconds, peft_seconds(model, prompt_ids, images, output_tokens))

        ours = requests * output_tokens / our_seconds
        theirs = requests * output_tokens / their_seconds
        print(f"Output tokens a second: Lorakeet {ours:.1f}, PEFT {theirs:.1f}. Ratio: {ours / theirs:.2f}")
        print_first_token_times(client)


if __name__ == "__main__":
    main()
