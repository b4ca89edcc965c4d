"""The graphs that the warm-up captured give the answers of transformers, PEFT and speculators."""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import pytest

from lorakeet.executor.process.options import RunnerOptions
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import families, tiny, vision
from tests.support.calls import TOLERANCE
from tests.support.eagle import draft_logits, save_eagle
from tests.support.pretend_gpu.install import pretend_gpu

OPTIONS = RunnerOptions(max_context=64, max_batch_tokens=32, kv_memory=8 << 20, adapter_memory=1 << 20, draft_tokens=2)
TEXTS = [tiny.prompt(40, seed=row) for row in range(3)]
WRONG_GUESS = 1  # No text has it.


class Turn(NamedTuple):
    """What one row runs in a step: the next tokens of its text, and then guesses."""

    row: int
    tokens: int = 1
    right: int = 0
    wrong: int = 0


# Row 0 has no adapter, row 1 a plain one, and row 2 one with a dense difference. Steps of one shape recur with other
# rows and other counts, and two rows outgrow a page and a window.
STEPS = [
    [Turn(0, tokens=3), Turn(1, tokens=14)],
    [Turn(0, tokens=12), Turn(1), Turn(2, tokens=5)],
    [Turn(0), Turn(1), Turn(2)],
    [Turn(0, right=2), Turn(1, right=1, wrong=1)],
    [Turn(0, wrong=2), Turn(1, wrong=1)],
    [Turn(1)],
    [Turn(0)],
]


@contextmanager
def warm_executor(base, options):
    spec = ModelSpec.from_pretrained(base)
    with pretend_gpu(counting=True) as gpu:
        executor = LocalExecutor(spec, "auto", "cuda:0", "float32", options)
        gpu.counting = False
        gpu.forget()
        yield gpu, executor
    assert gpu.captures == []


def plan_steps(slots):
    """Yields each plan, with the tokens that come before each of its draws."""
    lengths = [0] * len(TEXTS)
    for turns in STEPS:
        plan = Plan(0, 0)
        contexts = []
        for turn in turns:
            start = lengths[turn.row]
            lengths[turn.row] += turn.tokens + turn.right
            tokens = TEXTS[turn.row][: lengths[turn.row]] + [WRONG_GUESS] * turn.wrong
            samples = 1 + turn.right + turn.wrong
            plan.chunks.append(Chunk(slots[turn.row], turn.row, start, len(tokens) - start, 0, samples))
            plan.token_writes += [(turn.row, position, tokens[position]) for position in range(start, len(tokens))]
            contexts.append(tokens)
        yield plan, contexts


def assert_replays_match(base, root, projections, dense, side_streams_lag=True):
    plain = tiny.save_adapter(base, root / "plain", seed=1, r=17, target_modules=projections)
    targets = [name for name in projections if name != dense]
    with_dense = tiny.save_adapter(base, root / "dense", seed=2, target_modules=targets, modules_to_save=[dense])
    with warm_executor(base, OPTIONS) as (gpu, executor):
        gpu.side_streams_lag = side_streams_lag
        steps = list(plan_steps(slots=[0, executor.install(plain), executor.install(with_dense)]))
        executor.admit([Admission(row, [0], 1, Sampling(logprobs=2)) for row in range(len(TEXTS))], len(TEXTS[0]))
        # No result is read before the last step has run, so a step that overwrites an earlier one's would show.
        outcomes = [executor.runner.execute(plan) for plan, _ in steps]
        results = [outcome.result() for outcome in outcomes]
    assert gpu.replays >= len(STEPS)

    oracles = [tiny.load_peft(base, adapter) for adapter in (None, plain, with_dense)]
    for (plan, contexts), result in zip(steps, results, strict=True):
        for index, chunk in enumerate(plan.chunks):
            expected = tiny.logprobs(oracles[chunk.row], contexts[index])[-chunk.samples :]
            assert result.tokens[index] == expected.argmax(1).tolist()
            for score, logprobs in zip(result.scores[index], expected, strict=True):
                assert list(score.top_logprobs) == pytest.approx(logprobs.topk(2).values.tolist(), abs=TOLERANCE)


def test_a_plain_family(tmp_path):
    base = tiny.save_model(tmp_path / "base", num_hidden_layers=1)
    assert_replays_match(base, tmp_path, [*tiny.PROJECTIONS, "lm_head"], dense="v_proj")


def test_sliding_layers(tmp_path):
    layer_types = [families.SLIDING, families.FULL]
    base = families.save("gemma3_text", tmp_path / "base", num_hidden_layers=2, layer_types=layer_types)
    assert_replays_match(base, tmp_path, ["q_proj", "down_proj"], dense="down_proj")


def test_recurrent_layers(tmp_path):
    layer_types = [families.LINEAR, families.FULL]
    base = families.save("qwen3_5_text", tmp_path / "base", num_hidden_layers=2, layer_types=layer_types)
    assert_replays_match(base, tmp_path, families.DELTA_PROJECTIONS, dense="out_proj")


def test_convolutions(tmp_path):
    base = vision.save_lfm2(tmp_path / "base", num_hidden_layers=2)
    assert_replays_match(base, tmp_path, ["in_proj", "w2"], dense="w2")


def test_a_draft_models_guesses(tied, tmp_path):
    """Two rows want different numbers of guesses. In their second step, one has a right guess and one has none."""
    kept = list(range(7, 290, 3))
    taps = [0, 1]
    draft = save_eagle(tied, tmp_path / "draft", kept, eagle_aux_hidden_state_layer_ids=taps)
    target = tiny.load_model(tied)
    texts = [TEXTS[0][:14], TEXTS[1][:3]]
    for text in texts:
        for _ in range(3):
            text.append(int(tiny.logprobs(target, text)[-1].argmax()))
    wanted = {0: 3, 1: 2}
    prompts = Plan(0, 0, chunks=[Chunk(0, 0, 0, 14, 0, 1), Chunk(0, 1, 0, 3, 0, 1)], proposals=wanted)
    drafts = Plan(0, 0, chunks=[Chunk(0, 0, 14, 3, 0, 3), Chunk(0, 1, 3, 3, 0, 3)], proposals=wanted)
    drafts.token_writes = [(0, 15, texts[0][15]), (0, 16, WRONG_GUESS), (1, 4, WRONG_GUESS), (1, 5, WRONG_GUESS)]

    options = replace(OPTIONS, draft_model=str(tmp_path / "draft"), draft_tokens=3)
    with warm_executor(tied, options) as (gpu, executor):
        executor.admit([Admission(0, texts[0][:14], 14, Sampling()), Admission(1, texts[1][:3], 3, Sampling())], 32)
        outcomes = [executor.runner.execute(plan) for plan in (prompts, drafts)]
        results = [outcome.result() for outcome in outcomes]
    assert gpu.replays > len(results), "the draft model's own passes are replayed too"

    for result, lengths in zip(results, [(15, 4), (17, 5)], strict=True):
        for row, length in enumerate(lengths):
            guesses = result.proposals[row]
            assert len(guesses) == wanted[row]
            expected = draft_logits(draft, target, texts[row][:length], taps, guesses)
            assert guesses == [kept[index] for index in expected.argmax(1)]
