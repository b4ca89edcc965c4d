"""GGUF's block types under their adapters, through a real server. The oracle is transformers on the widened weights."""

import os
import shutil
from types import SimpleNamespace

import pytest

from scripts.server import Server
from tests.server.test_four_bits import PROMPT, assert_serves_together
from tests.support import gguf_files, tiny
from tests.support.calls import SCORED, ask_together, errors
from tests.support.fake_hub import FakeHub, Repository

# Each of two ranks has half a super-block of o_proj's inputs, and one and a half of down_proj's.
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}
# As in Q4_K_M, v differs from the q and k with which it is fused.
USUAL = {
    "embed_tokens": "Q4_K",
    "q_proj": "Q4_K",
    "k_proj": "Q4_K",
    "v_proj": "Q6_K",
    "o_proj": "Q5_K",
    "gate_proj": "Q4_K",
    "up_proj": "Q4_K",
    "down_proj": "Q6_K",
    "lm_head": "Q6_K",
}
OTHERS = {
    "embed_tokens": "Q6_K",
    "q_proj": "Q2_K",
    "k_proj": "Q5_0",
    "v_proj": "Q5_1",
    "o_proj": "Q3_K",
    "gate_proj": "IQ4_NL",
    "up_proj": "IQ4_XS",
    "down_proj": "Q4_K",
    "lm_head": "Q4_1",
}
ADAPTERS = {
    "plain": {"target_modules": [*tiny.PROJECTIONS, "embed_tokens", "lm_head"]},
    "dora": {"use_dora": True},
}


def save(root, kinds):
    base = gguf_files.save("smollm3", root / "base", tie_word_embeddings=False, **SIZES)
    contents, widened = gguf_files.with_random_blocks(base, root / "widened", kinds)
    oracles = {"": tiny.load_model(widened)}
    for name, options in ADAPTERS.items():
        oracles[name] = tiny.load_peft(widened, tiny.save_adapter(widened, root / "adapters" / name, **options))
    flags = ["--dtype", "float32", "--adapter-dir", root / "adapters"]
    return SimpleNamespace(base=base, contents=contents, oracles=oracles, flags=flags)


@pytest.mark.parametrize("kinds", [USUAL, OTHERS], ids=["usual", "others"])
def test_block_types_on_two_ranks(tmp_path, kinds):
    model = save(tmp_path, kinds)
    shutil.copy(model.base / "tokenizer.json", tmp_path)
    with Server(model.contents.write(tmp_path / "model.gguf"), *model.flags, "--tensor-parallel", 2) as server:
        assert_serves_together(server, model.oracles)
        assert "widened at load" not in server.log


@pytest.mark.parametrize(
    ("kinds", "ranks"), [(USUAL, 1), (USUAL, 2), (OTHERS, 1)], ids=["usual", "two ranks", "others"]
)
def test_the_integer_products_stay_near_the_widened_weights(tmp_path, kinds, ranks):
    model = save(tmp_path, kinds)
    shutil.copy(model.base / "tokenizer.json", tmp_path)
    flags = ["--adapter-dir", tmp_path / "adapters", "--tensor-parallel", ranks, "--device", "cpu"]
    calls = [(PROMPT, SCORED | {"adapter": name, "max_tokens": 6}) for name in model.oracles]
    with Server(model.contents.write(tmp_path / "model.gguf"), *flags) as server:
        answers = ask_together(server, calls)
    for answer, name in zip(answers, model.oracles, strict=True):
        mean_errors = {other: errors(answer, PROMPT, oracle).mean() for other, oracle in model.oracles.items()}
        own_error = mean_errors.pop(name)
        assert own_error < min(mean_errors.values()) / 25  # Rounding does far less than an adapter does.


def test_a_split_model_from_the_hub_and_then_from_the_cache(tmp_path):
    model = save(tmp_path, USUAL)
    model.contents.other_fields = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
    }
    parts = model.contents.write_parts(tmp_path / "parts", small_first_shard=True)
    wanted = {f"Q4_K_M/{part.name}": part.read_bytes() for part in parts}
    repository = Repository()
    repository.push(wanted | {"model-Q8_0.gguf": "another"})

    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    with FakeHub() as hub:
        hub.repositories["owner/model"] = repository
        env |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        for offline in ("0", "1"):
            with Server("owner/model:q4_k_m", *model.flags, env=env | {"HF_HUB_OFFLINE": offline}) as server:
                assert_serves_together(server, model.oracles)
    assert sorted(repository.downloads) == list(wanted)
