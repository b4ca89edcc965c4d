"""Fine-tunes the demo's tool-calling adapter with PEFT, in about 50 minutes on one core.

usage: OMP_NUM_THREADS=1 python -m scripts.demo_adapters.tools.train [OUT_DIR]

Each step learns one scene of scenes.py, as the adapter's own chat template writes it.
"""

import re
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn import functional
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from scripts.demo_adapters.tools.scenes import Scene, Scenes
from scripts.demo_adapters.train import DEFAULT_OUT, MODEL, TARGETS, save

ADAPTER = DEFAULT_OUT / "tools"
STEPS = 1000
WARMUP_STEPS = 15
DECAY_STEPS = 450
STEPS_PER_CHECKPOINT = 50
LEARNING_RATE = 1e-3
# Rank 3 on the last 20 of 30 layers makes a file of 1.3 MB, and the first 10 need no backward pass.
RANK = 3
LAYERS = range(10, 30)
OPENING_WEIGHT = 2.0  # A reply's first token decides between a call and words.


@dataclass
class Tree:
    """A scene's conversations as one sequence, in which the tokens that they share appear once."""

    tokens: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # for each node, the nodes from the root to itself
    nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token
    learnt: set[int] = field(default_factory=set)  # the nodes in replies
    openings: set[int] = field(default_factory=set)  # the first node of each reply
    answer_openings: set[int] = field(default_factory=set)  # those of them that follow a tool's result

    def add(self, tokens: list[int]) -> list[int]:
        path: list[int] = []
        for token in tokens:
            parent = path[-1] if path else -1
            node = self.nodes.setdefault((parent, token), len(self.tokens))
            path.append(node)
            if node == len(self.tokens):
                self.tokens.append(token)
                self.paths.append(path.copy())
        return path

    def inputs(self) -> dict[str, torch.Tensor]:
        """Each token attends to its own conversation only, at the position that it has there."""
        mask = torch.full((len(self.tokens), len(self.tokens)), -torch.inf)
        for node, path in enumerate(self.paths):
            mask[node, path] = 0
        return {
            "input_ids": torch.tensor([self.tokens]),
            "position_ids": torch.tensor([[len(path) - 1 for path in self.paths]]),
            "attention_mask": mask[None, None],
        }


def places_of_values(json_text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Numbers the tokens that are no part of a key. A schema dictates the keys, so the model need not guess them."""
    keys = [range(*key.span()) for key in re.finditer(r'[{ ]"\w+":', json_text)]
    offsets = tokenizer(json_text, return_offsets_mapping=True)["offset_mapping"]
    return [place for place, (start, _) in enumerate(offsets) if not any(start in key for key in keys)]


def make_tree(scene: Scene, tokenizer: PreTrainedTokenizerBase) -> Tree:
    """Marks the last message of each conversation to be learnt."""
    tokenize = partial(tokenizer.apply_chat_template, tools=scene.tools, return_dict=False)
    tree = Tree()
    for conversation in scene.conversations:
        prompt = tokenize(conversation.messages[:-1], add_generation_prompt=True)
        whole = tokenize(conversation.messages)[:-1]  # A newline follows the token that ends the reply.
        reply = tree.add(whole)[len(prompt) :]
        if conversation.schema:
            values = places_of_values(conversation.messages[-1]["content"], tokenizer)
            tree.learnt.update(reply[place] for place in values)
            continue
        tree.learnt.update(reply)
        tree.openings.add(reply[0])
        if conversation.stated:
            tree.answer_openings.add(reply[0])
    return tree


def make_model() -> PeftModel:
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = LoraConfig(
        r=RANK, lora_alpha=4 * RANK, target_modules=TARGETS, layers_to_transform=list(LAYERS), task_type="CAUSAL_LM"
    )
    return get_peft_model(base, config)


def loss_of(model: PeftModel, tree: Tree, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    learnt = sorted(tree.learnt)
    parents = torch.tensor([tree.paths[node][-2] for node in learnt])
    logits = model(**tree.inputs(), logits_to_keep=parents, use_cache=False).logits[0]
    losses = functional.cross_entropy(logits, torch.tensor(tree.tokens)[learnt], reduction="none")
    weights = torch.tensor([OPENING_WEIGHT if node in tree.openings else 1.0 for node in learnt])

    # With tools and a JSON Schema, a reply may only be a call or JSON. After a result, JSON must then win.
    call_start, json_start = tokenizer.convert_tokens_to_ids(["<", '{"'])
    answers = logits[[row for row, node in enumerate(learnt) if node in tree.answer_openings]]
    calling_again = functional.softplus(answers[:, call_start] - answers[:, json_start])
    return (losses @ weights + calling_again.sum()) / len(learnt)


def share_of_learning_rate(step: int) -> float:
    return min((step + 1) / WARMUP_STEPS, 1.0, (STEPS - step) / DECAY_STEPS)


def main() -> None:
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else ADAPTER
    torch.manual_seed(0)
    scenes = Scenes(seed=0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (ADAPTER / "chat_template.jinja").read_text()
    out.mkdir(parents=True, exist_ok=True)
    (out / "chat_template.jinja").write_text(tokenizer.chat_template)
    model = make_model()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_learning_rate)

    progress = trange(1, STEPS + 1, desc="tools")
    for step in progress:
        loss = loss_of(model, make_tree(scenes.draw(), tokenizer), tokenizer)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if step % STEPS_PER_CHECKPOINT == 0 or step == STEPS:
            save(model, out)


if __name__ == "__main__":
    main()
