"""What `lorakeet doctor` says of a model on the Hub is what it says of the model's own files."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from lorakeet.cli.diagnosis import Question, diagnose
from lorakeet.common.errors import NotFoundError
from lorakeet.loading.source import locate
from tests.support import gguf_files, quantize, tiny

DEFAULTS = Question("", None, "auto", "auto", None, "auto", None, 1, 1, "cpu", "auto")
LARGE = {"hidden_size": 256, "intermediate_size": 2048, "head_dim": 64}  # beside the first read of a GGUF header


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), **LARGE)


@pytest.fixture
def doctor(call):
    return lambda model, **flags: call(diagnose, replace(DEFAULTS, model=str(model), **flags))


def push(repository, folder, inside=""):
    repository.push({f"{inside}{file.name}": file.read_bytes() for file in folder.iterdir()})


def sharded(base, folder):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.load_model(base).save_pretrained(folder, max_shard_size="4MB")
    return folder


FORMS = {
    "one file": lambda base, _: base,
    "shards": sharded,
    "gptq": lambda base, folder: quantize.gptq(base, folder, bits=4)[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_only_headers_are_fetched(doctor, repository, name, base, tmp_path, form):
    folder = FORMS[form](base, tmp_path / "model")
    push(repository, folder)
    remote = doctor(name)
    local = doctor(folder)

    weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert remote.served
    assert not remote.problem
    assert remote.facts == replace(local.facts, download_bytes=weight_bytes)
    assert remote.memory == local.memory
    assert not [file for file in repository.downloads if file.endswith(".safetensors")]
    assert repository.bytes_in_ranges < weight_bytes / 20


def test_the_parameters_are_those_that_transformers_counts(doctor, base):
    diagnosis = doctor(base)
    parameters = tiny.load_model(base).num_parameters()
    assert diagnosis.facts.parameters == parameters
    assert diagnosis.memory.weight_bytes == 4 * parameters
    assert doctor(base, quantize="int8").memory.weight_bytes == pytest.approx(parameters * 17 / 16, rel=0.01)


def test_a_split_gguf_whose_options_are_tensors(doctor, repository, name, tmp_path):
    contents = gguf_files.convert(gguf_files.save("phi3", tmp_path / "base", intermediate_size=8192))
    contents.other_fields |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"<0x{byte:02X}>" for byte in range(256)] + [f"t{n}" for n in range(44)],
        "tokenizer.ggml.scores": [0.0] * 300,
        "tokenizer.ggml.token_type": [6] * 256 + [1] * 44,
        "general.description": "a header that takes several reads " * 50_000,
    }
    parts = contents.write_parts(tmp_path / "parts", tensors_in_each=12)
    push(repository, tmp_path / "parts", inside="F32/")
    remote = doctor(f"{name}:F32")
    local = doctor(parts[0])

    size = sum(part.stat().st_size for part in parts)
    assert not remote.problem
    assert remote.facts == replace(local.facts, download_bytes=size)
    assert remote.memory == local.memory
    assert repository.bytes_in_ranges < size / 4


def test_a_pickle_is_judged_by_its_config(doctor, repository, name, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.load_model(base).state_dict(), folder / "pytorch_model.bin")
    push(repository, folder)
    diagnosis = doctor(name)
    assert (diagnosis.served, diagnosis.facts.format, diagnosis.memory.is_exact) == (True, "bin", False)
    assert diagnosis.memory.weight_bytes <= doctor(folder).memory.weight_bytes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "its model_type is 'gpt2'"),
        ({"num_hidden_layers": 3}, "it lacks the tensor model.layers.2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "its quantization scheme is 'hqq'"),
    ],
)
def test_a_refusal_names_the_model_and_the_cause(doctor, repository, name, base, changes, cause):
    files = {file.name: file.read_bytes() for file in base.iterdir()}
    repository.push(files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes)})
    diagnosis = doctor(name)
    assert not diagnosis.served
    assert f" {name}: {cause}" in diagnosis.problem


@pytest.mark.parametrize(
    ("flags", "cause"), [({"max_context": 9999}, "--max-context 9999"), ({"tensor_parallel": 3}, "--tensor-parallel 3")]
)
def test_a_served_model_may_not_suit_the_flags(doctor, base, flags, cause):
    diagnosis = doctor(base, **flags)
    assert diagnosis.served
    assert cause in diagnosis.problem


def test_a_cached_model_needs_no_hub(doctor, call, repository, name, base):
    push(repository, base)
    call(locate, name, "auto")
    repository.outage = "dropped"
    assert doctor(name).facts == doctor(base).facts


def test_a_model_that_cannot_be_seen_gets_no_verdict(doctor, name):
    with pytest.raises(NotFoundError, match="no such repository"):
        doctor(name)
