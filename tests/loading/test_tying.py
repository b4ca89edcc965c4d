"""A config that ties the head to the embedding, over a checkpoint that holds both."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import ModelSpec
from tests.support import exports, quantize, tiny, vision
from tests.support.local import assert_serves, score

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def with_head(base, folder, make_head):
    tensors = load_file(base / "model.safetensors")
    embedding = next(tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight"))
    return exports.with_tensors(base, folder, tensors | {HEAD: make_head(embedding)})


def is_tied(folder):
    return ModelSpec.from_pretrained(folder).architecture.tied


@pytest.fixture(scope="module")
def own_head(tied, tmp_path_factory):
    return with_head(tied, tmp_path_factory.mktemp("own_head") / "model", lambda table: table.flip(0))


def test_a_head_that_differs_is_served_and_adapted(own_head, tmp_path):
    assert_serves(own_head, own_head, tmp_path, targets=["q_proj", "embed_tokens", "lm_head"])


def test_an_equal_head_stays_one_matrix(tied, tmp_path):
    folder = with_head(tied, tmp_path / "model", torch.clone)
    assert is_tied(folder)
    assert score(folder).equal(score(tied))


def test_one_value_is_enough_to_untie(tied, tmp_path):
    def change_last_value(table):
        head = table.clone()
        head[-1, -1] += 1e-3
        return head

    assert not is_tied(with_head(tied, tmp_path / "model", change_last_value))


def test_equal_values_of_another_type_stay_tied(tied, tmp_path):
    tensors = load_file(tied / "model.safetensors")
    narrow = tensors[EMBEDDING].bfloat16()
    assert is_tied(exports.with_tensors(tied, tmp_path / "model", tensors | {EMBEDDING: narrow, HEAD: narrow.float()}))


def test_a_head_of_another_shape_is_refused(tied, tmp_path):
    with pytest.raises(StartupError, match=r"lm_head\.weight has the shape"):
        score(with_head(tied, tmp_path / "model", lambda table: table[1:].clone()))


def test_other_formats_keep_their_head(own_head, tmp_path):
    assert score(exports.to_mistral(own_head, tmp_path / "mistral")).equal(score(own_head))
    shutil.copy(own_head / "config.json", tmp_path)
    torch.save(load_file(own_head / "model.safetensors"), tmp_path / "pytorch_model.bin")
    assert score(tmp_path).equal(score(own_head))


def test_a_config_that_names_the_bare_decoder_still_generates(own_head, tmp_path):
    assert score(tiny.rewritten(own_head, tmp_path / "model", architectures=["LlamaModel"])).equal(score(own_head))


def test_a_vision_model_keeps_its_head(tmp_path):
    base = vision.save_lfm2_vl(tmp_path / "base")
    tiny.edit_json(base / "config.json", tie_word_embeddings=True)
    assert is_tied(with_head(base, tmp_path / "equal", torch.clone))
    assert not is_tied(with_head(base, tmp_path / "other", lambda table: table.flip(0)))


@pytest.mark.parametrize("scheme", ["gptq", "compressed"])
def test_a_quantized_head_is_served(untied, tmp_path, scheme):
    if scheme == "gptq":
        folder, oracle = quantize.gptq(untied, tmp_path, skip=[], shuffled=True)
    else:
        folder, oracle = quantize.compressed(untied, tmp_path, {"num_bits": 4, "strategy": "channel"}, ignore=[])
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_serves(folder, oracle, tmp_path)
