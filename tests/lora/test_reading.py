"""Variants that must read alike, which equal digests show, and what must be refused."""

import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.support import tiny

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def read(tied):
    spec = ModelSpec.from_pretrained(tied)
    reader = AdapterReader(spec, plan_shards(spec.architecture), "float16", Tokenizers(spec))
    return lambda folder: reader.pack(reader.parse(find_files(folder)))[0].summary


@pytest.fixture
def folder(plain_adapters, tmp_path):
    return shutil.copytree(plain_adapters / "r4", tmp_path / "adapter")


def tensors(change):
    def apply(folder):
        save_file({key: value.clone() for key, value in change(load_file(folder / WEIGHTS)).items()}, folder / WEIGHTS)

    return apply


def renamed(old, new):
    return tensors(lambda all_: {key.replace(old, new): value for key, value in all_.items()})


def added(**more):
    return tensors(lambda all_: all_ | more)


def config(**fields):
    return lambda folder: tiny.edit_json(folder / CONFIG, **fields)


def encoded(encoding):
    return lambda folder: (folder / CONFIG).write_bytes(
        (folder / CONFIG).read_text().replace("\n", "\r\n").encode(encoding)
    )


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def pickled(name, wrap=dict):
    def apply(folder):
        torch.save(wrap(load_file(folder / WEIGHTS)), folder / name)
        (folder / WEIGHTS).unlink()

    return apply


def tensorized(folder):
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(folder / "adapter_model.tensors")
    serializer.write_state_dict(load_file(folder / WEIGHTS))
    serializer.close()
    (folder / WEIGHTS).unlink()


def as_mlx(folder):
    def spell(key):
        return key.removeprefix("base_model.model.").removesuffix(".weight").lower()

    save_file(
        {spell(k): v.T.contiguous() for k, v in load_file(folder / WEIGHTS).items()}, folder / "adapters.safetensors"
    )
    (folder / WEIGHTS).unlink()
    fields = {"fine_tune_type": "lora", "num_layers": 2, "iters": 9, "lora_parameters": {"rank": 4, "scale": 2.0}}
    (folder / CONFIG).write_text(json.dumps(fields))


def only_checkpoints(folder):
    for name in ("checkpoint-10", "checkpoint-20"):
        (folder / name).mkdir()
    (folder / WEIGHTS).unlink()


ALIKE = {
    "bin": pickled("adapter_model.bin"),
    "pt": pickled("adapter_model.pt"),
    "parameters": pickled("adapter_model.bin", lambda all_: {k: torch.nn.Parameter(v) for k, v in all_.items()}),
    "tensorizer": tensorized,
    "mlx": as_mlx,
    "float64": tensors(lambda all_: {key: value.double() for key, value in all_.items()}),
    "no prefix": renamed("base_model.model.", ""),
    "no model": renamed("model.model.", "model."),
    "compiled": renamed("base_model.", "_orig_mod.module.base_model."),
    "sharded": renamed(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    "named": renamed(".weight", ".default.weight"),
    "language_model": renamed("model.layers", "model.language_model.layers"),
    "wrong targets": config(target_modules=["nothing_like_it"]),
    "old peft": config(enable_lora=None, merge_weights=False, remove=("use_rslora", "rank_pattern", "peft_version")),
    "new peft": config(future=None, later=False, more=[]),
    "floats": config(r=4.0, lora_alpha=8.0),
    **{encoding: encoded(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")},
}


@pytest.mark.parametrize("variant", ALIKE)
def test_variants_read_alike(read, folder, variant):
    expected = read(folder)
    ALIKE[variant](folder)
    assert read(folder) == expected


@pytest.mark.parametrize(
    "change", [config(lora_alpha=9), written("chat_template.jinja", "x"), added(**{B: torch.ones(96, 4)})]
)
def test_what_affects_the_output_changes_the_digest(read, folder, change):
    before = read(folder).digest
    change(folder)
    assert read(folder).digest != before


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (config(use_magic=True), "use_magic"),
        (config(base_model_name_or_path="someone/other-model"), "other-model"),
        (config(base_model_name_or_path="someone/model-bnb-4bit"), "4-bit"),
        (config(remove=["lora_alpha"]), "no lora_alpha"),
        (written("generation_config.json", '{"temperature": 0.3}'), "temperature"),
    ],
)
def test_warnings(read, folder, change, warning):
    change(folder)
    assert warning in " ".join(read(folder).warnings)


def test_a_saved_table_that_equals_the_base_takes_no_room(read, tied, tmp_path):
    for saves in (True, False):
        options = {"save_embedding_layers": saves}
        tiny.save_adapter(tied, tmp_path / str(saves), target_modules=["embed_tokens"], save_options=options)
    assert read(tmp_path / "True").size == read(tmp_path / "False").size


class RunsCode:
    def __reduce__(self):
        return os.getpid, ()


REFUSED = [
    (written(CONFIG, POINTER), "adapter_config.json is a Git LFS pointer"),
    (written(WEIGHTS, POINTER), "safetensors is a Git LFS pointer"),
    (lambda folder: os.truncate(folder / WEIGHTS, 9000), "truncated"),
    (lambda folder: (folder / WEIGHTS).unlink(), "no weights file"),
    (lambda folder: (folder / CONFIG).unlink(), "no adapter_config.json"),
    (lambda folder: os.mkfifo(folder / "tokenizer.json"), "not a regular file"),
    (only_checkpoints, "checkpoint-10', 'checkpoint-20"),
    (pickled("adapter_model.bin", lambda all_: all_ | {"x": RunsCode()}), "holds code"),
    (written(CONFIG, '{"r": 4,}'), "not valid JSON"),
    (written(CONFIG, '{"r": 4, "r": 8}'), "twice"),
    (written("tokenizer_config.json", '{"chat_template": 3}'), "malformed"),
    (tensors(lambda _: {}), "no tensors"),
    (added(**{A: torch.empty(0)}), "ZeRO-3"),
    (added(**{A: torch.full((4, 104), math.nan)}), "NaN"),
    (added(**{A: torch.full((4, 104), 1e6)}), "infinity as torch.float16"),
    (added(**{A: torch.ones(4, 104, dtype=torch.int8)}), "floats"),
    (tensors(lambda all_: {key: all_[key] for key in all_ if key != B}), "no lora_B"),
    (added(**{A: torch.ones(4, 100)}), r"\[4, 100\].*\[4, 104\]"),
    (added(**{"lm_head.weight": torch.ones(200, 104)}), r"\[200, 104\].*\[300, 104\]"),
    (
        added(
            **{"embed_tokens.lora_embedding_A": torch.ones(4, 301), "embed_tokens.lora_embedding_B": torch.ones(104, 4)}
        ),
        "301",
    ),
    (
        added(**{"lm_head.weight": torch.ones(301, 104), "embed_tokens.modules_to_save.weight": torch.ones(300, 104)}),
        "no embedding",
    ),
    (renamed("layers.1", "layers.2"), "layers.2"),
    (renamed("o_proj", "out_proj"), "out_proj"),
    (added(**{A.replace("base_model.model.", ""): torch.ones(4, 104)}), "both stand for"),
    (added(**{f"{Q}.lora_E": torch.ones(4)}), "lora_E"),
    (added(**{f"{Q}.base_layer.bias": torch.ones(96)}), "no bias"),
    (added(**{f"{Q}.lora_magnitude_vector": torch.ones(96)}), "use_dora is false"),
    (added(**{f"{Q}.lora_B.bias": torch.ones(96)}), "lora_bias"),
    (added(**{"base_model.model.score.weight": torch.ones(2, 104)}), "classification head"),
    (renamed("mlp.", "mlp.experts.0."), "expert"),
    (config(use_dora=True), "no lora_magnitude_vector"),
    (config(modules_to_save=["lm_head"]), "lacks lm_head.weight"),
    (config(trainable_token_indices=[4]), "trainable_tokens_delta"),
    (config(r=8), "rank 4.*r=8"),
    (config(lora_alpha="8"), "lora_alpha.*number"),
    (config(use_rslora="false"), "use_rslora.*true or false"),
    (config(alpha=8, remove=["lora_alpha"]), "alpha but no lora_alpha"),
    (config(rank_pattern={"(": 4}), "regex in rank_pattern"),
    (config(alpha_pattern={"(.*)*(.*)*(.*)*X": 4}), "time limit"),
    (config(peft_type="IA3"), "IA3"),
    (config(task_type="SEQ_CLS"), "classification head"),
    (config(kasa_config={}), "kasa_config.*path_initial_model"),
    *(
        (config(init_lora_weights=name), f"{name}.*path_initial_model")
        for name in ("pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga")
    ),
    *((config(**{name: [1]}), name) for name in ("layer_replication", "use_qalora", "use_bdlora", "arrow_config")),
    (config(target_parameters=["experts.down_proj"]), "target_parameters.*this model is dense"),
]


@pytest.mark.parametrize(("change", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusals_name_the_cause(read, folder, change, cause):
    change(folder)
    with pytest.raises(AdapterError, match=cause):
        read(folder)


def test_alora_that_changes_the_model_before_its_invocation_is_refused(read, tied, tmp_path):
    with pytest.raises(AdapterError, match="alora_invocation_tokens"):
        read(tiny.save_adapter(tied, tmp_path, alora_invocation_tokens=[5], modules_to_save=["norm"]))
