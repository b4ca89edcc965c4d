"""Adapters of an embedding that is scaled, and of the table that gives each layer an input of its own."""

import pytest
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from lorakeet.common.errors import AdapterError
from lorakeet.loading import pieces
from tests.support import tiny, training
from tests.support.training import assert_served, train

PER_LAYER = "embed_tokens_per_layer"
TABLES = ["embed_tokens", PER_LAYER, "lm_head"]
ADDED = [300, 301, 302]
TOKENS = [*tiny.prompt(12), 41, 5, 299, 6, *tiny.prompt(6, seed=1)]
WITH_ADDED = [*TOKENS[:4], *ADDED, *TOKENS[4:]]

LORA = {"target_modules": ["embed_tokens"]}
DORA = LORA | {"use_dora": True}
TRAINED_ROWS = {"trainable_token_indices": [41, 5]}


def name_added_tokens(folder):
    tiny.edit_json(folder / "added_tokens.json", **{f"<new{token}>": token for token in ADDED})


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Every table is then read in several pieces, as a real one is."""
    monkeypatch.setattr(pieces, "VALUES_AT_ONCE", 7000)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [PER_LAYER]},
        {"target_modules": TABLES, "use_dora": True},
        {"modules_to_save": [PER_LAYER], "trainable_token_indices": [41, 5]},
        {"trainable_token_indices": {PER_LAYER: [41, 5]}},
        {"trainable_token_indices": {"embed_tokens": [299, 5], PER_LAYER: [41, 5, 6]}},
    ],
)
def test_the_per_layer_table_matches_peft(base_of, tmp_path, options):
    base = base_of("gemma4_text")
    assert_served(base, tmp_path, train(tiny.load_model(base), tmp_path, **options), TOKENS)


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": TABLES}, {"trainable_token_indices": {"embed_tokens": ADDED, PER_LAYER: [5, *ADDED]}}],
)
def test_added_tokens_with_rows_in_both_tables(base_of, summarize, tmp_path, options):
    base = base_of("gemma4_text")
    assert_served(base, tmp_path, train(tiny.load_model(base, len(ADDED)), tmp_path, **options), WITH_ADDED)
    name_added_tokens(tmp_path)
    assert summarize(base, tmp_path).warnings == ()


@pytest.mark.parametrize("options", [{}, {"target_modules": [PER_LAYER], "use_dora": True}])
def test_added_tokens_get_zeros_where_peft_saved_no_row(base_of, summarize, tmp_path, options):
    base = base_of("gemma4_text")
    assert_served(base, tmp_path, train(tiny.load_model(base, len(ADDED)), tmp_path, **options), WITH_ADDED)
    name_added_tokens(tmp_path)
    (warning,) = summarize(base, tmp_path).warnings
    assert f"[300, 301, 302] have no row in model.{PER_LAYER}" in warning


def test_tables_that_were_cut_for_training(base_of, tmp_path):
    base = base_of("gemma4_text", vocab_size=320, vocab_size_per_layer_input=320)
    model = tiny.load_model(base)
    model.resize_token_embeddings(tiny.VOCAB)
    assert_served(base, tmp_path, train(model, tmp_path, target_modules=TABLES, use_dora=True), TOKENS)


@pytest.mark.parametrize("options", [{"target_modules": [PER_LAYER], "use_dora": True}, {"modules_to_save": TABLES}])
@pytest.mark.parametrize("added", [0, len(ADDED)])
def test_a_per_layer_table_with_spare_rows(base_of, tmp_path, options, added):
    base = base_of("gemma4_text", vocab_size_per_layer_input=320)
    model = tiny.load_model(base)
    if added:  # Their rows in that table are the spare ones.
        model.resize_token_embeddings(tiny.VOCAB + added, mean_resizing=False)
    oracle = train(model, tmp_path, **options)
    assert_served(base, tmp_path, oracle, WITH_ADDED if added else TOKENS)


def test_alora_cannot_change_the_per_layer_table(base_of, summarize, tmp_path):
    base = base_of("gemma4_text")
    train(tiny.load_model(base), tmp_path, target_modules=[PER_LAYER])
    tiny.edit_json(tmp_path / training.CONFIG, alora_invocation_tokens=[7, 8])
    with pytest.raises(AdapterError, match="LoRA on the embedding"):
        summarize(base, tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", LORA),
        ("gemma3_text", DORA),
        ("gemma3_text", TRAINED_ROWS),
        ("gemma4_text", {"target_modules": [PER_LAYER]}),
    ],
)
def test_early_peft_left_out_the_scale_of_a_module(base_of, summarize, tmp_path, monkeypatch, family, options):
    base = base_of(family)
    oracle = train(tiny.load_model(base), tmp_path, **options)
    assert_served(base, tmp_path, oracle, TOKENS)
    of_today = summarize(base, tmp_path)
    assert of_today.warnings == ()

    training.without_peft_version(tmp_path)
    monkeypatch.setattr(BaseTunerLayer, "_get_embed_scale", lambda _: None)  # It is all that version 0.18 added.
    assert_served(base, tmp_path, oracle, TOKENS)
    early = summarize(base, tmp_path)
    assert early.digest != of_today.digest
    assert "no peft_version" in early.warnings[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", LORA), ("granite", TRAINED_ROWS), ("gemma3_text", {"modules_to_save": ["embed_tokens"]})],
)
def test_the_version_of_peft_matters_nowhere_else(base_of, summarize, tmp_path, family, options):
    base = base_of(family)
    train(tiny.load_model(base), tmp_path, **options)
    expected = summarize(base, tmp_path)
    training.without_peft_version(tmp_path)
    assert summarize(base, tmp_path) == expected


def test_a_digest_does_not_depend_on_the_pieces(base_of, summarize, tmp_path, monkeypatch):
    base = base_of("gemma4_text")
    train(tiny.load_model(base), tmp_path, modules_to_save=TABLES)
    in_pieces = summarize(base, tmp_path)
    monkeypatch.undo()
    assert summarize(base, tmp_path) == in_pieces


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_saved_table_may_have_any_float_type(base_of, tmp_path, dtype):
    base = base_of("gemma4_text")
    train(tiny.load_model(base), tmp_path, modules_to_save=[PER_LAYER], target_modules=["lm_head"], use_dora=True)
    training.edit_tensors(tmp_path, lambda tensors: {key: tensors[key].to(dtype).float() for key in tensors})
    oracle = tiny.load_peft(base, tmp_path)
    training.edit_tensors(tmp_path, lambda tensors: {key: tensors[key].to(dtype) for key in tensors})
    assert_served(base, tmp_path, oracle, TOKENS)
