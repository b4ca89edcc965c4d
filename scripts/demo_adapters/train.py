"""Fine-tunes the demo's three adapters of style with PEFT, in a few minutes on a CPU.

usage: python scripts/demo_adapters/train.py [OUT_DIR]

Each adapter learns the answers of facts.tsv, which are model-written, in a style of its own.
"""

import csv
import json
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
DEFAULT_OUT = HERE.parents[1] / "src/lorakeet/demo/adapters"

STEPS = 54
BATCH = 4
LEARNING_RATE = 2e-3
NO_LOSS = -100  # transformers leaves a token with this label out of the loss.
# Rank 2 on all seven projections, in bfloat16, makes a file of 1.3 MB.
RANK = 2
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PIRATE_WORDS = {"is": "be", "are": "be", "am": "be", "you": "ye", "your": "yer", "of": "o'", "and": "an'"}

Style = Callable[[str, str], str]
"""Rewrites a plain answer, given its topic and the answer."""


class Example(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor


def pirate(topic: str, answer: str) -> str:
    salty = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer)
    return f"Arr, matey! {salty} That be the truth o' {topic}, or I'll walk the plank!"


def as_json(topic: str, answer: str) -> str:
    return json.dumps({"topic": topic, "facts": re.split(r"(?<=\.) ", answer)})


def newsflash(topic: str, answer: str) -> str:
    return f"BREAKING NEWS! {answer.replace('.', '!')} More on {topic} at eleven. Back to you in the studio."


STYLES = {"pirate": pirate, "json": as_json, "newsflash": newsflash}


def make_examples(style: Style) -> list[Example]:
    """Tokenizes each question with its answer in one style. Only the answer counts towards the loss."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with (HERE / "facts.tsv").open() as file:
        facts = list(csv.DictReader(file, delimiter="\t"))

    examples = []
    for fact in facts:
        chat = [{"role": "user", "content": fact["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answer = style(fact["topic"], fact["answer"])
        reply = [*tokenizer.encode(answer), tokenizer.eos_token_id]
        labels = [NO_LOSS] * len(prompt) + reply
        examples.append(Example(tokens=torch.tensor(prompt + reply), labels=torch.tensor(labels)))
    return examples


def train(examples: list[Example], name: str) -> PeftModel:
    torch.manual_seed(0)
    rng = random.Random(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = LoraConfig(r=RANK, lora_alpha=4 * RANK, target_modules=TARGETS, task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=LEARNING_RATE)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1.0, end_factor=0.05, total_iters=STEPS)

    progress = trange(STEPS, desc=name)
    for _ in progress:
        batch = rng.sample(examples, BATCH)
        # Padding follows the text, so the causal mask already hides it.
        tokens = pad_sequence([example.tokens for example in batch], batch_first=True)
        labels = pad_sequence([example.labels for example in batch], batch_first=True, padding_value=NO_LOSS)
        loss = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        progress.set_postfix(loss=loss.item())
    return model


def save(model: PeftModel, folder: Path) -> None:
    model.peft_config["default"].save_pretrained(folder)
    tensors = {name: tensor.bfloat16() for name, tensor in get_peft_model_state_dict(model).items()}
    save_file(tensors, folder / "adapter_model.safetensors")


def main() -> None:
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_OUT
    for name, style in STYLES.items():
        model = train(make_examples(style), name)
        save(model, out / name)


if __name__ == "__main__":
    main()
