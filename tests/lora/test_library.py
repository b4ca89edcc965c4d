import pytest
import torch
from safetensors.torch import load_file

from lorakeet.lora import AdapterError, LoRALayerWeights, LoRAModel, ModelSpec, PackedLoRALayerWeights
from tests.support import tiny

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def model(tied, plain_adapters):
    return LoRAModel.from_local_checkpoint(plain_adapters / "r17", ModelSpec.from_pretrained(tied))


def test_a_checkpoint_keeps_pefts_orientation_and_scale(model, plain_adapters):
    lora, saved = model.get_lora(Q), load_file(plain_adapters / "r17/adapter_model.safetensors")
    assert (model.rank, lora.rank, lora.lora_alpha, lora.scaling) == (17, 17, 10, 10 / 17)
    assert (lora.input_dim, lora.output_dim, lora.extra_vocab_size, lora.is_packed) == (104, 96, 0, False)
    assert lora.lora_a.equal(saved[f"base_model.model.{Q}.lora_A.weight"])
    assert model.get_lora(f"base_model.model.{Q}") is lora
    assert model.check_lora_name(Q)
    assert not model.check_lora_name("lm_head")
    assert model.warnings == []


def test_optimize_folds_once_and_leaves_a_clone_alone(model):
    clone, original = model.clone(77), model.get_lora(Q).lora_b.clone()
    assert clone.id == 77
    assert clone.get_lora(Q).lora_b is model.get_lora(Q).lora_b
    folded = model.get_lora(Q).optimize().optimize()
    assert folded.scaling == 1
    assert folded.lora_b.equal(original * (10 / 17))
    assert clone.get_lora(Q).lora_b.equal(original)
    assert clone.get_lora(Q).scaling == 10 / 17


def test_ids_are_positive_and_distinct(model, tied, plain_adapters):
    assert LoRAModel.from_local_checkpoint(plain_adapters / "qv", ModelSpec.from_pretrained(tied)).id > model.id > 0
    with pytest.raises(ValueError, match="positive"):
        model.clone(0)


def test_packing_allows_gaps_and_mixed_ranks():
    q, v = (LoRALayerWeights.create_dummy_lora_weights(name, 8, 6, rank) for name, rank in (("q", 2), ("v", 5)))
    packed = PackedLoRALayerWeights.pack([q, None, v])
    assert (packed.is_packed, packed.rank, packed.input_dim, packed.parts[1]) == (True, 5, 8, None)
    assert not (v.lora_b @ v.lora_a).any()
    with pytest.raises(ValueError, match="input size"):
        PackedLoRALayerWeights.pack([q, LoRALayerWeights.create_dummy_lora_weights("k", 9, 6, 2)])


def test_from_config_follows_patterns():
    config = {
        "r": 8,
        "lora_alpha": 4,
        "use_rslora": True,
        "rank_pattern": {"q_proj": 4},
        "alpha_pattern": {"q_proj": 6},
    }
    assert LoRALayerWeights.from_config(Q, config, torch.ones(4, 3), torch.ones(5, 4)).scaling == 3


def test_casting_is_checked(tied):
    tensors = {f"{Q}.lora_A.weight": torch.full((1, 104), 1e6), f"{Q}.lora_B.weight": torch.ones(96, 1)}
    arguments = tensors, {"r": 1, "lora_alpha": 1}, ModelSpec.from_pretrained(tied), "cpu"
    assert LoRAModel.from_lora_tensors(*arguments, torch.bfloat16).get_lora(Q).lora_a.dtype == torch.bfloat16
    with pytest.raises(AdapterError, match="infinity"):
        LoRAModel.from_lora_tensors(*arguments, torch.float16)


def test_added_embeddings_are_counted(tied, tmp_path):
    tiny.save_adapter(tied, tmp_path, added_tokens=3, target_modules=["embed_tokens"])
    assert (
        LoRAModel.from_local_checkpoint(tmp_path, ModelSpec.from_pretrained(tied))
        .get_lora("embed_tokens")
        .extra_vocab_size
        == 3
    )
