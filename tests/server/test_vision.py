"""LFM2 and LFM2-VL through a real server."""

import json
import shutil
import struct
import zlib

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from lorakeet.cli import main
from lorakeet.clients import Client
from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import ModelSpec
from scripts.server import Server
from tests.support import tiny, vision
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches, errors, eventually, join, refused
from tests.support.vision import Oracle, encoded, picture

# A sampled placeholder would be taken for an image's by the oracle.
OPTIONS = SCORED | {"max_tokens": 6, "logit_bias": {tiny.VOCAB: float("-inf")}}
UNSCORED = OPTIONS | {"prompt_logprobs": False}
ADAPTERS = {name: {"target_modules": targets} for name, targets in vision.PARTS.items()} | {
    "all": {"target_modules": [*vision.LANGUAGE_TARGETS, "fc1", "fc2", "linear_1", "linear_2"], "r": 9},
    "dora": {"target_modules": ["q_proj", "in_proj", "fc1", "linear_2"], "use_dora": True, "bias": "all"},
    "saved": {
        "target_modules": ["w2"],
        "modules_to_save": ["multi_modal_projector", "q_layernorm", "conv.conv", "layer_norm1", "embeddings"],
    },
}


def respelled(file):
    """With the tower's other spelling."""
    tensors = load_file(file)
    old, new = "vision_tower.vision_model.", "vision_tower."
    names = (old, new) if any(old in key for key in tensors) else (new, old)
    save_file({key.replace(*names): tensor for key, tensor in tensors.items()}, file, {"format": "pt"})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return vision.save_lfm2_vl(tmp_path_factory.mktemp("vl"), tower={"vision_use_head": True})


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("vl-adapters")
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        tiny.save_adapter(base, root / name, seed, **options)
    respelled(shutil.copytree(root / "all", root / "respelled") / "adapter_model.safetensors")
    return root


@pytest.fixture(scope="module")
def server(base, adapters):
    """Chunks end inside images, and memory is so short that requests are preempted and features evicted."""
    sizes = "--max-batch-tokens", 11, "--kv-memory", "200KiB", "--image-memory", "416KiB"
    with Server(base, "--adapter-dir", adapters, *sizes) as running:
        yield running
        assert "Traceback" not in running.log


def test_each_part_alone_and_together_in_one_batch(server, base, adapters):
    prompts = [("the<image>fox<image>", [picture(300, 170), picture(33, 90, 1)]), ("<image>dog", [picture(128, 96)])]
    cases = [(name, *prompt) for name in (None, *ADAPTERS, "respelled") for prompt in prompts]
    requests = [(text, OPTIONS | {"adapter": name, "images": [*map(encoded, images)]}) for name, text, images in cases]
    *answers, text_only = ask_together(server, [*requests, (tiny.prompt(40), OPTIONS | {"adapter": "all"})])
    for (name, text, images), answer in zip(cases, answers, strict=True):
        oracle = Oracle(base, name and adapters / name.replace("respelled", "all"), text, images)
        assert_matches(answer, oracle.prompt, oracle)
        assert not name or errors(answer, oracle.prompt, Oracle(base, None, text, images)).max() > 0.05
    assert_matches(text_only, tiny.prompt(40), tiny.load_peft(base, adapters / "all"))


def test_chat_parts_paths_and_the_command_line(server, base, tmp_path):
    (file := tmp_path / "a.png").write_bytes(encoded(image := picture(200, 260)))
    content = [{"type": "image", "image": file}, {"type": "text", "text": "the fox"}]
    text = AutoProcessor.from_pretrained(base).apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    oracle = Oracle(base, None, text, [image])
    assert_matches(ask(server, [{"role": "user", "content": content}], **OPTIONS), oracle.prompt, oracle)
    with Client(server.address) as client:
        assert client.tokenize([{"role": "user", "content": "the fox"}], images=[file]) == oracle.prompt
        expected = join(client.chat("the fox", images=[file.read_bytes()], temperature=0, max_tokens=9)).text
    flags = ["--server", server.address, "--image", file, "--temperature", 0, "--max-tokens", 9]
    done = CliRunner().invoke(main, ["generate", "the fox", *map(str, flags)])
    assert done.stdout_bytes == f"{expected}\n".encode()


def test_caches_know_the_image_and_the_adapter(server, base, adapters):
    def run(text, seed, name=None):
        images, tag = [picture(250, 250, seed)], f"{text} {seed} {name} {len(server.log)}"
        answer = ask(server, text, images=[*map(encoded, images)], adapter=name, request_id=tag, **UNSCORED)
        oracle = Oracle(base, name and adapters / name, text, images)
        assert_matches(answer, oracle.prompt, oracle)
        return answer.usage.cached_prompt_tokens, int(server.wait_for(rf"'{tag}'.* (\d) of 5 tiles encoded")[1])

    assert run("<image>", 10) == (0, 5)
    assert run("<image>fox", 10) == (80, 0)
    assert run("dog<image>", 10) == (0, 0)
    assert run("<image>", 10, "language") == (0, 0)
    assert run("<image>", 10, "projector") == (0, 5)
    assert run("<image>", 11) == (0, 5)


def header_only(width, height):
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return encoded(picture(9, 9))[:12] + fields + struct.pack(">I", zlib.crc32(fields)) + encoded(picture(9, 9))[33:]


def test_bad_images_disturb_nobody_and_leave_no_memory(server):
    good, jpeg = encoded(picture(64, 64)), encoded(picture(300, 300), "JPEG")
    cases = [
        ("<image>", [b"not an image"], "not an image"),
        ("<image>", [b"http://127.0.0.1:1/a.png"], "never fetched"),
        ("<image>", [b""], "not an image"),
        ("<image><image>", [good, jpeg[: len(jpeg) // 2]], "image 2 is truncated"),
        ("<image>", [header_only(10000, 9000)], "limit of 80000000 pixels"),
        ("<image>", [header_only(1, 70000)], "limit of 65535"),
        ("<image>" * 33, [good] * 33, "limit of 32"),
        ("<image>" * 32, [jpeg] * 32, "too long"),
        ("<image><image>", [good], "2 <image> placeholders for 1"),
        ("fox", [good], "0 <image> placeholders for 1"),
        ("<image>", [], "1 <image> placeholders for 0"),
        ([5, 6], [good], "goes with text"),
    ]
    alone = ask(server, "<image>", images=[good], max_tokens=60, **GREEDY)
    before = server.shared_bytes()
    with Client(server.address) as client:
        beside = client.generate("<image>", images=[good], max_tokens=60, **GREEDY)
        first = next(beside)
        for prompt, images, cause in cases:
            with refused("INVALID_ARGUMENT", cause):
                join(client.generate(prompt, images=images))
        assert join([first, *beside]).token_ids == alone.token_ids
        next(client.generate("<image>", images=[jpeg], **GREEDY))
    eventually(lambda: server.shared_bytes() <= before)


@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_an_older_checkpoint_on_the_other_kernels(tmp_path, kernels):
    """It has the other spelling, the old keys, and a last tower layer that is not used."""
    base = vision.save_lfm2_vl(tmp_path / "new", projector_use_layernorm=False, projector_bias=False)
    adapter = tiny.save_adapter(base, tmp_path / "adapter", **ADAPTERS["all"])
    older = shutil.copytree(base, tmp_path / "old")
    respelled(weights := older / "model.safetensors")
    tensors = load_file(weights)
    spare = {key.replace("layers.0", "layers.2"): 2 * tensors[key] for key in tensors if "encoder.layers.0" in key}
    save_file(tensors | spare, weights)
    config, processor = (json.loads((older / f"{name}config.json").read_text()) for name in ("", "processor_"))
    text = {key: value for key, value in config["text_config"].items() if key not in ("layer_types", "rope_parameters")}
    text |= {"block_ff_dim": 200, "intermediate_size": 1, "rope_theta": 1e6, "full_attn_idxs": [1]}
    tower = config["vision_config"] | {"num_hidden_layers": 3}
    changes = {"model_type": "lfm2-vl", "image_token_index": tiny.VOCAB, "vision_feature_layer": -2}
    tiny.edit_json(older / "config.json", ["image_token_id"], text_config=text, vision_config=tower, **changes)
    (older / "processor_config.json").unlink()
    tiny.edit_json(older / "preprocessor_config.json", **processor["image_processor"])

    oracle = Oracle(base, adapter, "a<image>", [image := picture(40, 100)])
    with Server(older, "--adapter", f"a={adapter}", "--kernels", kernels, "--max-batch-tokens", 8) as server:
        answer = ask(server, "a<image>", images=[encoded(image)], adapter="a", **OPTIONS | {"max_tokens": 2})
    assert_matches(answer, oracle.prompt, oracle)


def test_lfm2_alone_under_chunks_preemption_and_the_prefix_cache(tmp_path):
    base = vision.save_lfm2(tmp_path / "base", conv_bias=True, conv_L_cache=4, tie_word_embeddings=False)
    adapter = tiny.save_adapter(base, tmp_path / "a", target_modules=vision.LANGUAGE_TARGETS, bias="all")
    oracles = {None: tiny.load_peft(base), "a": tiny.load_peft(base, adapter)}
    cases = [(name, tiny.prompt(70)[:length]) for length in (1, 2, 16, 17, 33, 49, 70) for name in oracles]
    requests = [(prompt, GREEDY | {"adapter": name, "max_tokens": 40, "logprobs": 2}) for name, prompt in cases]
    with Server(base, "--adapter", f"a={adapter}", "--max-batch-tokens", 21, "--kv-memory", "160KiB") as server:
        answers = ask_together(server, requests)
        again = [ask(server, requests[-1][0], **requests[-1][1]) for _ in range(2)]
        with refused("INVALID_ARGUMENT", "only text"):
            ask(server, "<image>", images=[encoded(picture(8, 8))])
    assert again[1].usage.cached_prompt_tokens == 64
    for (name, prompt), answer in zip([*cases, cases[-1]], [*answers, again[1]], strict=True):
        assert_matches(answer, prompt, oracles[name])


def test_real_weights():
    try:
        base = ModelSpec.from_pretrained("LiquidAI/LFM2-VL-450M").folder
    except StartupError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip("LiquidAI/LFM2-VL-450M cannot be downloaded here")
    oracle = Oracle(base, None, "<image>This picture shows", [image := picture(320, 240)])
    with Server(base, "--dtype", "float32") as server:
        answer = ask(server, "<image>This picture shows", images=[encoded(image)], max_tokens=8, logprobs=3, **GREEDY)
    assert errors(answer, oracle.prompt, oracle).max() < 5e-3
