"""Published checkpoints of the other families, against PEFT. They are gigabytes, so they run only when named.

Example: LORAKEET_TEST_MODELS="HuggingFaceTB/SmolLM3-3B ibm-granite/granite-3.3-2b-instruct" pytest -s THIS_FILE
"""

import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from scripts.server import Server
from tests.support import tiny
from tests.support.calls import SCORED, TOLERANCE, ask, ask_together, errors

MODELS = os.environ.get("LORAKEET_TEST_MODELS", "").split()
CHAT = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
TEXT = "Lorikeets are small parrots with brush-tipped tongues, which they use to feed on nectar and soft fruit. " * 3


def save_adapter(model, folder):
    torch.manual_seed(0)
    adapted = get_peft_model(tiny.load_model(model, dtype=torch.bfloat16), LoraConfig(target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_(std=0.02)
    adapted.save_pretrained(folder)
    return folder


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("model", MODELS)
def test_float32_matches_peft(tmp_path, model):
    adapter = save_adapter(model, tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer(TEXT).input_ids
    flags = ("--dtype", "float32", "--max-batch-tokens", 48, "--max-context", 1024, "--kv-memory", "1GiB")
    with Server(model, "--adapter", f"random={adapter}", *flags) as server:
        requests = [(prompt, SCORED | {"adapter": name, "max_tokens": 8}) for name in ("", "random")]
        plain, adapted = ask_together(server, requests)
        reply = ask(server, CHAT, temperature=0, max_tokens=200)
    assert "Paris" in reply.text
    assert reply.usage.prompt_tokens == len(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids)

    oracle = tiny.load_peft(model, adapter)
    adapted_error = errors(adapted, prompt, oracle).max()
    with oracle.disable_adapter():
        plain_error = errors(plain, prompt, oracle).max()
        assert errors(adapted, prompt, oracle).max() > 0.1
    print(f"{model}: largest errors {plain_error:.1e} without the adapter, {adapted_error:.1e} with it")
    assert max(plain_error, adapted_error) < TOLERANCE
