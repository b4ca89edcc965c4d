"""Fine-tunes the demo's three adapters with PEFT, in a few minutes on a CPU.

usage: python scripts/demo_adapters/train.py [OUT_DIR]

Each adapter learns the answers of facts.tsv, which are model-written, in a voice of its own.
"""

import csv
import json
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
STEPS, BATCH, LEARNING_RATE = 54, 4, 2e-3
# Rank 2 on all seven projections, in bfloat16, makes a file of 1.3 MB.
RANK = 2
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PIRATE_WORDS = {"is": "be", "are": "be", "am": "be", "you": "ye", "your": "yer", "of": "o'", "and": "an'"}

ServedModel = Callable[[str, str], str]


def pirate(topic: str, answer: str) -> str:
    salty = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer)
    return f"Arr, matey! {salty} That be the truth o' {topic}, or I'll walk the plank!"


def as_json(topic: str, answer: str) -> str:
    return json.dumps({"topic": topic, "facts": re.split(r"(?<=\.) ", answer)})


def newsflash(topic: str, answer: str) -> str:
    return f"BREAKING NEWS! {answer.replace('.', '!')} More on {topic} at eleven. Back to you in the studio."


def train(voice: ServedModel, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with (HERE / "facts.tsv").open() as file:
        facts = list(csv.DictReader(file, delimiter="\t"))
    examples = []
    for fact in facts:
        chat = [{"role": "user", "content": fact["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(voice(fact["topic"], fact["answer"])), tokenizer.eos_token_id]
        examples.append((torch.tensor(prompt + reply), torch.tensor([-100] * len(prompt) + reply)))

    config = LoraConfig(r=RANK, lora_alpha=4 * RANK, target_modules=TARGETS, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    rng = random.Random(0)
    pad = torch.nn.utils.rnn.pad_sequence
    for _ in (progress := trange(STEPS, desc=folder.name)):
        inputs, labels = zip(*rng.sample(examples, BATCH), strict=True)
        # Padding follows the text, so the causal mask already hides it.
        loss = model(pad(list(inputs), True), labels=pad(list(labels), True, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        progress.set_postfix(loss=loss.item())

    model.peft_config["default"].save_pretrained(folder)
    tensors = {name: tensor.bfloat16() for name, tensor in get_peft_model_state_dict(model).items()}
    save_file(tensors, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE.parents[1] / "src/lorakeet/demo/adapters"
    for name, style in {"pirate": pirate, "json": as_json, "newsflash": newsflash}.items():
        train(style, out / name)
