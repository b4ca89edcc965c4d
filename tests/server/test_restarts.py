"""Phi-3's LongRoPE: a sequence that grows past the original context runs again, as a long prompt would."""

import pytest

from scripts.server import Server
from tests.server.test_layer_kinds import FLAGS, REPETITIVE, metric
from tests.support import families, tiny
from tests.support.calls import TOLERANCE, ask, ask_together

THRESHOLD = 32
OPTIONS = REPETITIVE | {"max_tokens": 40}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    return families.save("phi3", folder, original_max_position_embeddings=THRESHOLD, sliding_window=None)


@pytest.fixture(scope="module")
def phi3(base):
    """Its 8 pages admit two requests that have just restarted, and cannot hold both to their ends."""
    with Server(base, "--speculate", "ngram", "--max-context", 80, "--kv-memory", "128KiB", *FLAGS) as server:
        yield server
        assert "Traceback" not in server.log


def repeating(length):
    return ([40, 41, 42, 41, 40] * 8)[:length]


def assert_each_token_matches_a_whole_pass(answer, prompt, oracle):
    """In one pass, transformers rotates every position by the length of the whole sequence."""
    tokens = [*prompt, *answer.token_ids]
    short = tiny.logprobs(oracle, tokens[:THRESHOLD])
    long = tiny.logprobs(oracle, tokens)
    assert (short - long[:THRESHOLD]).abs().max() > 10 * TOLERANCE
    for length, entry in enumerate(answer.logprobs, start=len(prompt)):
        expected = long if length > THRESHOLD else short
        assert entry.logprob == pytest.approx(expected[length - 1, entry.token_id].item(), abs=TOLERANCE)


@pytest.mark.parametrize("length", [20, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1])
def test_output_crosses_the_threshold_with_drafts_and_from_the_prefix_cache(phi3, base, length):
    oracle = tiny.load_model(base)
    for _ in range(2):
        answer = ask(phi3, repeating(length), **OPTIONS)
        assert_each_token_matches_a_whole_pass(answer, repeating(length), oracle)
    assert answer.usage.cached_prompt_tokens >= 16
    assert metric(phi3, "accepted_draft_tokens_total") > 0


def test_output_crosses_the_threshold_under_preemption(phi3, base):
    oracle = tiny.load_model(base)
    prompts = [tiny.prompt(length, seed=length) for length in range(3, 20, 2)]
    answers = ask_together(phi3, [(prompt, OPTIONS | {"max_tokens": 60}) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_each_token_matches_a_whole_pass(answer, prompt, oracle)
    assert metric(phi3, "preemptions_total") > 0
