"""A description alone decides what runs: no other source file knows a family or a module."""

import re
from pathlib import Path

import torch

import lorakeet
from lorakeet.loading.identity import differences, identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.modules import Kind, Module, Scope, Section, Split
from lorakeet.models.sharding import plan_shards
from tests.support import tiny


def own_outputs(shards, module):
    return [torch.arange(module.outputs)[shard.cut(module).outputs].tolist() for shard in shards]


def test_a_module_is_cut_by_its_split_and_not_by_its_name(tied):
    shards = plan_shards(ModelSpec.from_pretrained(tied).architecture, tensor=2)
    scope = Scope("model.layers.0.self_attn", width=8)

    whole = scope.module("k_proj", Kind.LINEAR, outputs=4)
    assert own_outputs(shards, whole) == [[0, 1, 2, 3]] * 2

    unequal = scope.column_parallel("anything", Section(2, width=3), Section(1, width=2), Section(4), bias=False)
    assert own_outputs(shards, unequal) == [[0, 1, 2, 6, 7, 8, 9], [3, 4, 5, 6, 7, 10, 11]]

    vector = Module("model.layers.0.decay", Kind.NORM, 4, 4, split=Split.outputs(Section(4)))
    assert own_outputs(shards, vector) == [[0, 1], [2, 3]]


def test_an_executor_with_other_options_is_told_which(tied, tmp_path):
    facts = identify(ModelSpec.from_pretrained(tied), "float32")
    same = tiny.rewritten(tied, tmp_path / "same", model_type="mistral", sliding_window=None)
    assert differences(identify(ModelSpec.from_pretrained(same), "float32"), facts) == []
    other = tiny.rewritten(tied, tmp_path / "other", sliding_window=7)
    found = differences(identify(ModelSpec.from_pretrained(other), "float32"), facts)
    assert found == ["self_attn.window is 7, and the scheduler's is None"]


# A format of replies is named after its first model, but a chat template chooses it, on a base of any family.
REPLY_FORMAT_NAMES = r'"(qwen3\.5|gemma4|granite|lfm2)"|GEMMA|Gemma(?=Arguments)|gemma(?=_value|_as_json)|(?<=_)gemma'
REPLY_FORMAT_FILES = ("scheduler/chat/", "scheduler/decoding/argument_grammars", "scheduler/decoding/call_grammars")


def code_of(path, package):
    """Leaves out comments, which may give examples, and the names of formats where those are defined."""
    code = re.sub(r'""".*?"""|#[^\n]*', "", path.read_text(), flags=re.DOTALL)
    if path.relative_to(package).as_posix().startswith(REPLY_FORMAT_FILES):
        return re.sub(REPLY_FORMAT_NAMES, "", code)
    return code


def test_only_the_descriptions_name_a_family_or_a_module_of_a_layer():
    names = re.compile(
        r"qwen|lfm2|siglip|ministral|gemma|granite|olmo|"
        r"\b(q|k|v|o|gate|up|down|in|out)_proj\b|self_attn|layernorm"
    )
    package = Path(lorakeet.__file__).parent
    folders = [package / name for name in ("cli", "executor", "kernels", "loading", "lora", "scheduler")]
    found = [
        f"{path.name}: {line.strip()}"
        for folder in folders
        for path in folder.rglob("*.py")
        if path.name != "gguf_splitting.py"  # GGUF names a tokenizer's splitting rules after their first model.
        for line in code_of(path, package).splitlines()
        if names.search(line.lower())
    ]
    assert found == []
