"""Adapters as other trainers save them, against PEFT or against the digest of the same adapter in PEFT's form."""

import json
import math
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.lora.test_reading import CONFIG, WEIGHTS, as_mlx, config, renamed
from tests.support import exports, local, tiny, trainers

NORM = "base_model.model.model.norm.weight"


def reader_for(base):
    spec = ModelSpec.from_pretrained(base)
    return AdapterReader(spec, plan_shards(spec.architecture), "float32", Tokenizers(spec))


@pytest.fixture(scope="module")
def reader(tied):
    return reader_for(tied)


@pytest.fixture
def read(reader):
    return lambda folder: reader.pack(reader.parse(find_files(folder)))[0].summary


@pytest.fixture
def folder(plain_adapters, tmp_path):
    return shutil.copytree(plain_adapters / "r4", tmp_path / "adapter")


def mlx(folder, parameters, **fields):
    as_mlx(folder)
    (folder / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 4, **parameters}, **fields}))
    return folder


@pytest.mark.parametrize(
    ("parameters", "fields", "warns"),
    [
        ({"scale": 0.5, "alpha": 16}, {"lora_layers": 2}, False),
        ({"scale": 2, "alpha": 16}, {"num_layers": 2}, False),
        ({"scale": 2, "alpha": 16}, {"lora_layers": 2, "fine_tune_type": "lora"}, False),
        ({"scale": 2, "alpha": 16}, {"lora_layers": 2, "use_dora": False}, True),
        ({"scale": 2}, {"lora_layers": 2}, False),
    ],
)
def test_mlx_alpha_counts_only_in_early_files(read, folder, parameters, fields, warns):
    expected = read(folder).digest  # Its scaling is 2.
    summary = read(mlx(folder, parameters, **fields))
    assert summary.digest == expected
    assert ["alpha" in warning for warning in summary.warnings] == [True] * warns


def test_a_stored_early_mlx_adapter_keeps_its_digest_and_says_so(reader, read, folder):
    stored_digest = read(folder).digest  # The first release applied the scale alone.
    files = find_files(mlx(folder, {"scale": 2, "alpha": 16}, lora_layers=2))
    as_stored = reader.parse(files, stored_digest)
    assert as_stored.digest == stored_digest
    assert "upload it again" in as_stored.model.warnings[-1]
    corrected = reader.parse(files)
    assert reader.parse(files, corrected.digest).model.get_lora("layers.0.mlp.up_proj").scaling == 8


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (config(lora_alpha=0), "lora_alpha"),
        (config(alpha_pattern={"q_proj": 0}), "alpha_pattern gives 2 of its 14"),
        (lambda folder: mlx(folder, {"scale": 0}), "lora_parameters.scale"),
    ],
)
def test_a_scale_of_zero_is_warned_of(read, folder, change, field):
    change(folder)
    (warning,) = read(folder).warnings
    assert field in warning


def test_fully_trained_tensors_replace_the_bases(tied, read, folder):
    plain = read(folder)
    torch.save({}, folder / "non_lora_trainables.bin")
    assert read(folder) == plain

    oracle = tiny.load_peft(tied, folder)
    trained = {NORM: torch.linspace(0.5, 2, 104)}
    oracle.load_state_dict(trained, strict=False)
    torch.save(trained, folder / "non_lora_trainables.bin")
    assert (local.score(tied, folder) - local.expected(oracle)).abs().max() < 2e-3
    assert read(folder).digest != plain.digest

    save_file(load_file(folder / WEIGHTS) | {NORM: torch.ones(104)}, folder / WEIGHTS)
    with pytest.raises(AdapterError, match="different values"):
        read(folder)
    torch.save({"base_model.model.model.mm_projector.0.weight": torch.ones(3, 3)}, folder / "non_lora_trainables.bin")
    with pytest.raises(AdapterError, match="mm_projector"):
        read(folder)


def test_tinkers_name_for_the_head(tied, read, tmp_path):
    saving = {"save_embedding_layers": False}
    folder = tiny.save_adapter(tied, tmp_path, target_modules=["q_proj", "lm_head"], save_options=saving)
    expected = read(folder)
    renamed("lm_head", "model.unembed_tokens")(folder)
    assert read(folder) == expected


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_llama_cpps_adapter_is_pefts(tmp_path, family):
    base = tiny.save_model(tmp_path / "base", family)
    targets = [*tiny.PROJECTIONS, "embed_tokens", "lm_head"]
    peft = tiny.save_adapter(base, tmp_path / "peft", target_modules=targets, save_options=trainers.ONLY_UPDATES)
    converted = trainers.to_llama_cpp(peft, tmp_path / "gguf", family.lower())
    reader = reader_for(base)
    assert reader.parse(find_files(converted)).digest == reader.parse(find_files(peft)).digest


def test_mistral_finetunes_adapter_is_pefts_on_a_base_of_either_format(tied, read, folder, tmp_path):
    converted = trainers.to_mistral_finetune(folder, tmp_path / "converted")
    assert read(converted).digest == read(folder).digest
    base = exports.to_mistral(tied, tmp_path / "base")
    assert (local.score(base, converted) - local.expected(tiny.load_peft(tied, folder))).abs().max() < 2e-3

    for params, cause in (({"lora": {"scaling": math.inf}}, "finite"), ({"dim": 104}, r"no lora\.scaling")):
        (converted / "params.json").write_text(json.dumps(params))
        with pytest.raises(AdapterError, match=cause):
            read(converted)
    (converted / "params.json").unlink()
    with pytest.raises(AdapterError, match=r"no params\.json"):
        read(converted)


def test_gguf_files_that_are_not_served(tied, read, folder, tmp_path):
    expected = read(folder)
    exports.to_gguf(tied, model := folder / "merged.gguf", lambda _: "F32")
    assert read(folder) == expected  # A merged model beside PEFT's files is not read.
    (folder / WEIGHTS).rename(tmp_path / WEIGHTS)
    with pytest.raises(AdapterError, match="not an adapter"):
        read(folder)
    shutil.copy(model, folder / "second.gguf")
    with pytest.raises(AdapterError, match="several GGUF files"):
        read(folder)

    (tmp_path / WEIGHTS).rename(folder / WEIGHTS)
    with pytest.raises(AdapterError, match="gpt2"):
        read(trainers.to_llama_cpp(folder, tmp_path / "other", "gpt2", names_of=gguf.MODEL_ARCH.LLAMA))
    (file,) = trainers.to_llama_cpp(folder, tmp_path / "cut", "llama").iterdir()
    file.write_bytes(file.read_bytes()[:-900])
    with pytest.raises(AdapterError, match="truncated"):
        read(file.parent)
