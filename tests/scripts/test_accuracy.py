"""The accuracy gate's statistics, and the logits that it takes from Lorakeet and from its reference."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from lorakeet.loading.spec import ModelSpec
from scripts.bench import accuracy, logits
from tests.support import exports, gguf_files, tiny


def test_divergence_runs_from_the_reference():
    reference, other = torch.randn(2, 5, 40, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = kl_divergence(Categorical(logits=reference), Categorical(logits=other))
    torch.testing.assert_close(accuracy.divergences(reference, other + 7), expected)


def test_a_standard_error_counts_like_neighbours_once():
    by_position = torch.tensor([1.0, 3.0]).repeat_interleave(accuracy.BATCH_POSITIONS)
    assert accuracy.standard_error(by_position) == pytest.approx(1)


def test_in_float32_lorakeet_equals_the_widened_file_and_not_its_checkpoint(tmp_path):
    base = tiny.save_model(tmp_path / "base", **gguf_files.BLOCKS)
    spec = ModelSpec.from_pretrained(base)
    file = base / "Q4_0.gguf"
    exports.to_gguf(base, file, lambda _name: "Q4_0")
    widened = logits.of_transformers(spec, torch.float32, file)
    checkpoint = logits.of_transformers(spec, torch.float32)
    ours = logits.of_lorakeet(file, "float32")

    for tokens in (tiny.prompt(200), tiny.prompt(20, seed=1)):  # The head runs twice for the first.
        assert accuracy.divergences(widened(tokens), ours(tokens)).max() < 1e-7
        assert accuracy.divergences(checkpoint(tokens), ours(tokens)).mean() > 1e-3
