"""Requests with one image each and an adapter each, at LFM2-VL-450M's shape with random weights, beside PEFT.

Example: python -m scripts.bench.vision
"""

import io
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

TEXT = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 16, "intermediate_size": 6656}
TEXT |= {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}
TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "in_proj", "w1", "w2", "w3", "fc1", "fc2", "linear_1", "linear_2")
PROMPT, SIDE, PATCH = "<image>Describe this picture in a few words.", 512, 16


def write_model(folder: Path) -> ModelSpec:
    from tests.support.tiny import VOCAB, make_tokenizer

    if not (folder / "tokenizer.json").exists():
        config = Lfm2VlConfig(text_config=TEXT, vision_config={"vision_use_head": False}, image_token_id=VOCAB)
        Lfm2VlForConditionalGeneration(config).bfloat16().save_pretrained(folder)
        (tokenizer := make_tokenizer()).add_tokens(["<image>", "<|image_start|>", "<|image_end|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
    return ModelSpec.from_pretrained(folder)


def as_file(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def lorakeet_seconds(client: Client, prompt: str, files: list[bytes], tokens: int) -> float:
    def ask(index: int) -> int:
        options = {"adapter": f"a{index}", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return sum(len(response.token_ids) for response in client.generate(prompt, images=[files[index]], **options))

    started = time.perf_counter()
    with ThreadPoolExecutor(len(files)) as threads:
        assert sum(threads.map(ask, range(len(files)))) == tokens * len(files)
    return time.perf_counter() - started


@torch.no_grad()
def peft_seconds(model: PeftModel, ids: list[int], images: np.ndarray, tokens: int) -> float:
    """PEFT cannot mix adapters in the projector. So each image is encoded alone, and the text runs as one batch."""
    started, names, grid = time.perf_counter(), [f"a{index}" for index in range(len(images))], SIDE // PATCH
    inputs = model.get_input_embeddings()(prompts := torch.tensor([ids] * len(images)))
    for name, image, embeddings in zip(names, torch.from_numpy(images), inputs, strict=True):
        patches = (image / 127.5 - 1).view(grid, PATCH, grid, PATCH, 3).transpose(1, 2).reshape(1, grid * grid, -1)
        model.set_adapter(name, inference_mode=True)
        encoded = model.get_image_features(patches, torch.tensor([[grid, grid]]), torch.ones(1, grid * grid))
        embeddings[prompts[0] == model.config.image_token_id] = encoded.pooler_output[0]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    model.generate(inputs_embeds=inputs, attention_mask=torch.ones_like(prompts), adapter_names=names, **options)
    return time.perf_counter() - started


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--requests", default=8)
@click.option("--output-tokens", default=64)
@click.option("--rounds", default=2)
def main(requests: int, output_tokens: int, rounds: int) -> None:
    spec = write_model(WORK / "lfm2-vl/model")
    adapters = write_adapters(spec, WORK / "lfm2-vl/adapters", requests, targets=TARGETS)
    base = Lfm2VlForConditionalGeneration.from_pretrained(spec.folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapters / "a0", "a0")
    for index in range(1, requests):
        model.load_adapter(adapters / f"a{index}", f"a{index}")
    ours = theirs = float("inf")
    with Server(spec.folder, "--adapter-dir", adapters) as server, Client(server.address) as client:
        for index in range(requests):
            client.tokenize("a", adapter=f"a{index}")  # Both have read every adapter before timing starts.
        for _ in range(rounds):
            images = np.random.default_rng().integers(256, size=(requests, SIDE, SIDE, 3), dtype=np.uint8)
            files = [as_file(image) for image in images]
            ours = min(ours, lorakeet_seconds(client, PROMPT, files, output_tokens))
            ids = client.tokenize(PROMPT, images=files[:1])
            theirs = min(theirs, peft_seconds(model.eval(), ids, images, output_tokens))
        fresh = [as_file(255 - images[0])]
        firsts = [lorakeet_seconds(client, prompt, fresh, 1) for prompt in (PROMPT, f"Look: {PROMPT}", PROMPT)]
    rates = [requests * output_tokens / seconds for seconds in (ours, theirs)]
    print(f"Output tokens a second: Lorakeet {rates[0]:.1f}, PEFT {rates[1]:.1f}. Ratio: {theirs / ours:.2f}")
    print("First token: new image {:.2f} s, after other text {:.2f} s, same prompt {:.2f} s".format(*firsts))


if __name__ == "__main__":
    main()
