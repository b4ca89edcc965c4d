"""On the native kernels, a request's logits are the same bits whatever else happens around it."""

import random
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Masks, Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import families, tiny, vision
from tests.support.local import SMALL

ROW_PAGES = 6
PROMPT = tiny.prompt(45)
OUTPUT_TOKENS = 8
OPTIONS = replace(
    SMALL, max_context=ROW_PAGES * PAGE_TOKENS, max_batch_tokens=160, kv_memory=32 << 20, adapter_memory=4 << 20
)
TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "low_rank": {"r": 3, "target_modules": "all-linear"},
    "high_rank": {"r": 20, "target_modules": "all-linear", "use_dora": True},
    "tables": {"target_modules": ["q_proj", *TABLES]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["v_proj"], "trainable_token_indices": PROMPT[:3]},
    "added": {"target_modules": ["q_proj", *TABLES], "added_tokens": 3},
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 3.0}
TWO_OF_THREE_SLIDE = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
BASES = {
    "llama": lambda folder: tiny.save_model(folder, attention_bias=True),
    "window": lambda folder: tiny.save_model(folder, "Mistral", sliding_window=19),
    "page_groups": lambda folder: tiny.save_model(folder, "Qwen2", **TWO_OF_THREE_SLIDE),
    "qwen3": lambda folder: tiny.save_model(folder, "Qwen3"),
    "dynamic_rope": lambda folder: tiny.save_model(folder, rope_parameters=DYNAMIC_ROPE, max_position_embeddings=32),
    "lfm2": vision.save_lfm2,
    "gemma3": partial(families.save, "gemma3_text"),
    "gemma4": partial(families.save, "gemma4_text"),
    "qwen3_5": partial(families.save, "qwen3_5_text"),
}
CASES = [
    ("llama", "float32", False),
    ("llama", "bfloat16", False),
    ("llama", "bfloat16", True),
    ("window", "float16", False),
    ("page_groups", "bfloat16", False),
    ("qwen3", "bfloat16", False),
    ("dynamic_rope", "float32", False),
    ("lfm2", "float32", False),
    ("gemma3", "bfloat16", False),
    ("gemma4", "float32", False),
    ("qwen3_5", "float32", False),
]


@dataclass
class Sequence:
    row: int
    slot: int
    tokens: list[int]
    computed: int = 0


class Driver:
    """Plans steps by hand, and keeps the logits from which each token was sampled."""

    def __init__(self, base, adapters, dtype, quantize):
        spec = ModelSpec.from_pretrained(base)
        executor = LocalExecutor(spec, "native", "cpu", dtype, replace(OPTIONS, quantize=quantize))
        self.slots = [0, *map(executor.install, adapters)]
        self.executor = executor
        self.runner = executor.runner
        self._sample = self.runner.kernels.sample
        self.runner.kernels.sample = self._keep_logits

    def _keep_logits(self, logits, draws):
        self._logits = logits.clone()
        return self._sample(logits, draws)

    def admit(self, row, slot, tokens, prompt_length=None):
        admission = Admission(row, list(tokens), prompt_length or len(tokens), Sampling())
        self.executor.admit([admission], OPTIONS.max_context)
        return Sequence(row, slot, list(tokens))

    def step(self, work):
        """Runs up to `count` tokens of each (sequence, count). Returns the logits of those that sampled, by row."""
        work = sorted(work, key=lambda pair: pair[0].slot)
        chunks = []
        for sequence, count in work:
            count = min(count, len(sequence.tokens) - sequence.computed)
            samples = int(sequence.computed + count == len(sequence.tokens))
            chunks.append(Chunk(sequence.slot, sequence.row, sequence.computed, count, 0, samples))
            sequence.computed += count
        result = self.runner.execute(Plan(0, 0, chunks=chunks)).result()
        for (sequence, _), tokens in zip(work, result.tokens, strict=True):
            sequence.tokens += tokens
        rows = [chunk.row for chunk in chunks if chunk.samples]
        return {row: self._logits[index] for index, row in enumerate(rows)}

    def generate(self, slot, chunk_size, neighbours=0, preempt_after=None):
        """The bits of each output token's logits. A batch is as wide as its largest vocabulary, so -inf is cut."""
        chance = random.Random(chunk_size + neighbours)
        sequence = self.admit(0, slot, PROMPT)
        others = [self._stranger(row, chance) for row in range(2, 2 + neighbours)]
        logits = []
        while len(logits) < OUTPUT_TOKENS:
            if len(logits) == preempt_after and sequence.row == 0:
                sequence = self.admit(1, slot, sequence.tokens, len(PROMPT))
            company = [(other, chance.randint(1, 9)) for other in others if chance.random() < 0.7]
            sampled = self.step([(sequence, chunk_size), *company])
            if sequence.row in sampled:
                row = sampled[sequence.row]
                logits.append(row[row.isfinite()])
        return torch.stack(logits).view(torch.int32)

    def generate_late(self, slot):
        """Likewise, but each step lacks its mask, so that a step of no tokens must draw."""
        sequence = self.admit(0, slot, PROMPT)
        logits = []
        while len(logits) < OUTPUT_TOKENS:
            length = len(sequence.tokens)
            chunk = Chunk(slot, 0, sequence.computed, length - sequence.computed, 0, 1)
            self.runner.execute(Plan(0, 0, chunks=[chunk], masked_rows=[0]), receive_masks=lambda: Masks({}))
            sequence.computed = length
            late_draw = Chunk(slot, 0, length, 0, 0, 1)
            sequence.tokens += self.runner.execute(Plan(0, 0, late_draws=[late_draw])).result().tokens[0]
            logits.append(self._logits[self._logits.isfinite()])
        return torch.stack(logits).view(torch.int32)

    def _stranger(self, row, chance):
        return self.admit(row, chance.choice(self.slots), tiny.prompt(chance.randint(1, 30), seed=row))


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def driver(request, tmp_path_factory):
    family, dtype, quantize = request.param
    folder = tmp_path_factory.mktemp(family)
    base = BASES[family](folder / "base")
    adapters = [tiny.save_adapter(base, folder / name, **options) for name, options in ADAPTERS.items()]
    return Driver(base, adapters, dtype, quantize)


@pytest.mark.parametrize("adapter", ["base", *ADAPTERS])
def test_logits_do_not_depend_on_neighbours_chunks_or_preemption(driver, adapter):
    slot = driver.slots[["base", *ADAPTERS].index(adapter)]
    whole = len(PROMPT) + OUTPUT_TOKENS
    alone = driver.generate(slot, whole)
    others = {
        "mixed": driver.generate(slot, whole, neighbours=11),
        "chunks of 1": driver.generate(slot, 1),
        "chunks of 7": driver.generate(slot, 7),
        "chunks of 17": driver.generate(slot, 17),
        "preempted": driver.generate(slot, whole, preempt_after=5),
        "all three": driver.generate(slot, 13, neighbours=6, preempt_after=3),
    }
    assert [name for name, bits in others.items() if not bits.equal(alone)] == []


def test_logits_do_not_depend_on_a_late_mask(driver):
    slot = driver.slots[-1]
    assert driver.generate_late(slot).equal(driver.generate(slot, len(PROMPT)))
