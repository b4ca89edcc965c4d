"""Models from a fake Hub."""

import contextlib
import json

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from lorakeet.common.errors import NotFoundError, StartupError
from lorakeet.loading.hub import download
from lorakeet.loading.source import locate, weight_files
from lorakeet.loading.spec import ModelSpec
from tests.support.fake_hub import with_warnings


def files(*names):
    """Each has contents of its own, since the cache keeps equal files once."""
    return {name: json.dumps({"name": name}) for name in names}


def sharded(single_file, *shards):
    weight_map = {f"tensor{index}": shard for index, shard in enumerate(shards)}
    return {f"{single_file}.index.json": json.dumps({"weight_map": weight_map})} | files(*shards)


ESSENTIAL = files("config.json", "tokenizer.json", "tokenizer_config.json")
OPTIONAL = files("generation_config.json", "chat_template.jinja", "modules.json")
OPTIONAL |= files("1_Pooling/config.json", "2_Dense/config.json")
SPARE = files("README.md", "model.bf16.safetensors", "onnx/config.json", "original/model.safetensors")
SINGLE = files("model.safetensors")
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
WHOLE = ESSENTIAL | OPTIONAL | SINGLE


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def cache_one_by_one(call, name, paths):
    """As transformers does."""
    for path in paths:
        call(hf_hub_download, name, path)


def cache_as_snapshot(call, name, paths):
    """As `hf download --include` does."""
    call(snapshot_download, name, allow_patterns=list(paths))


@pytest.mark.parametrize(
    ("weights", "load_format", "read"),
    [
        (SINGLE | sharded("model.safetensors", *SHARDS) | files("pytorch_model.bin"), "auto", ["model.safetensors"]),
        (sharded("model.safetensors", *SHARDS) | files("model-00001-of-00003.safetensors"), "auto", SHARDS),
        (sharded("model.safetensors", "parts/[1].safetensors"), "auto", ["parts/[1].safetensors"]),
        (files("pytorch_model.bin", "pytorch_model.fp16.bin"), "auto", ["pytorch_model.bin"]),
        (
            SINGLE | files("consolidated.safetensors", "consolidated.1.safetensors"),
            "mistral",
            ["consolidated.safetensors"],
        ),
    ],
)
def test_only_the_weights_that_are_read_are_fetched(call, name, repository, weights, load_format, read):
    small = ESSENTIAL | OPTIONAL | files("params.json")
    commit = repository.push(small | SPARE | weights)
    source = call(locate, name, load_format)
    assert source.commit == commit
    assert weight_files(source) == [source.folder / path for path in read]
    assert {path for path in repository.downloads if not path.endswith(".index.json")} == {*small, *read}

    repository.requests = 0
    assert call(with_warnings, locate, name, load_format) == (source, "")
    assert repository.requests == 0


@pytest.mark.parametrize("cache", [cache_one_by_one, cache_as_snapshot])
def test_a_partial_cache_is_completed_at_its_own_commit(call, name, repository, cache):
    commit = repository.push(WHOLE | SPARE)
    cache(call, name, ESSENTIAL | SINGLE)
    repository.push(WHOLE | {"model.safetensors": "newer", "chat_template.jinja": "newer"})
    source = call(locate, name, "auto")
    assert source.commit == commit
    assert contents(source.folder) == WHOLE

    repository.requests = 0
    assert call(locate, name, "auto") == source
    assert repository.requests == 0


@pytest.mark.parametrize(
    "present", [SHARDS[:1], [SHARDS[0], "model.safetensors.index.json"], ["model.bf16.safetensors"]]
)
def test_a_cache_without_all_its_weights_is_completed(call, name, repository, present):
    repository.push(ESSENTIAL | SPARE | sharded("model.safetensors", *SHARDS))
    cache_one_by_one(call, name, [*ESSENTIAL, *present])
    source = call(locate, name, "auto")
    assert [path.name for path in weight_files(source) if path.exists()] == SHARDS


@pytest.mark.parametrize("outage", ["dropped", "silent"])
def test_another_tools_whole_cache_starts_without_the_hub(call, name, repository, outage):
    commit = repository.push(WHOLE)
    cache_one_by_one(call, name, WHOLE)
    repository.outage = outage
    repository.requests = 0
    source, warnings = call(with_warnings, locate, name, "auto")
    assert source.commit == commit
    assert repository.requests == 1
    assert "may lack some files" in warnings


def test_files_that_cannot_be_added_to_a_cache_are_named(call, name, repository):
    repository.push(WHOLE)
    cache_as_snapshot(call, name, WHOLE.keys() - {"chat_template.jinja"})
    repository.refusal = 401, {"X-Error-Code": "GatedRepo"}
    _, warnings = call(with_warnings, locate, name, "auto")
    assert "lacks chat_template.jinja" in warnings
    assert "gated" in warnings


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}), "is gated; accept its terms.*HF_TOKEN.*hf auth login"),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated; accept its terms.*HF_TOKEN.*hf auth login"),
        ((403, {"X-Error-Message": "Enable gated repositories"}), "HF_TOKEN.*403.*Enable gated repositories"),
    ],
)
def test_a_refusal_says_what_to_do(call, name, repository, refusal, cause):
    repository.push(WHOLE)
    repository.refusal = refusal
    with pytest.raises(NotFoundError, match=cause):
        call(locate, name, "auto")


def test_a_repository_that_is_not_there_may_be_private(call, name):
    with pytest.raises(NotFoundError, match=r"no such repository, or it is private.*HF_TOKEN"):
        call(locate, name, "auto")


def test_a_repository_with_only_spare_weights_is_refused(call, name, repository):
    repository.push(ESSENTIAL | SPARE)
    with pytest.raises(NotFoundError, match="no weights"):
        call(locate, name, "auto")
    assert set(repository.downloads) == ESSENTIAL.keys()


def test_a_revision_is_a_branch_or_a_commit(call, name, repository):
    versions = {}
    for weights, branch in (("old", "main"), ("new", "main"), ("proposed", "refs/pr/1")):
        versions[weights] = repository.push(WHOLE | {"model.safetensors": weights}, branch)
    for outage in (None, "dropped"):
        repository.outage = outage
        for weights, revision in (("new", None), ("old", versions["old"]), ("proposed", "refs/pr/1")):
            source = call(locate, name, "auto", revision=revision)
            assert source.commit == versions[weights]
            assert contents(source.folder) == WHOLE | {"model.safetensors": weights}


def test_a_revision_that_is_not_there_is_refused(call, name, repository):
    repository.push(WHOLE)
    call(locate, name, "auto")
    with pytest.raises(NotFoundError, match="no branch, tag or commit"):
        call(locate, name, "auto", revision="v2")


def test_a_local_path_has_no_revisions(tied):
    with pytest.raises(StartupError, match="--revision is only for a Hugging Face id"):
        ModelSpec.from_pretrained(tied, revision="main")


def test_only_named_subfolders_are_fetched_and_they_stay_without_the_hub(call, name, repository):
    wanted = files("adapter_config.json", "1_Pooling/config.json")
    repository.push(wanted | files("checkpoint-5/adapter_config.json", "1_Pooling/other.json"))
    for outage in (None, "dropped"):
        repository.outage = outage
        assert contents(call(download, name, ["*.json", "1_Pooling/config.json", "2_Dense/config.json"])) == wanted


Q8_PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
BESIDE_GGUF = files("README.md", "config.json", "mmproj-Q8_0.gguf", "imatrix.gguf")
GGUF = BESIDE_GGUF | files("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m[1]-Q4_0.gguf", *Q8_PARTS)


@pytest.mark.parametrize(
    ("held", "tag", "load_format", "read"),
    [
        (GGUF, ":q4_k_m", "auto", ["m-Q4_K_M.gguf"]),
        (GGUF, ":Q4_0", "gguf", ["m[1]-Q4_0.gguf"]),
        (GGUF | WHOLE, ":Q8_0", "auto", Q8_PARTS),
        (GGUF, f":{Q8_PARTS[1]}", "auto", Q8_PARTS),
        (BESIDE_GGUF | files(*Q8_PARTS), "", "auto", Q8_PARTS),
        (WHOLE | files("m.gguf"), "", "gguf", ["m.gguf"]),
    ],
)
def test_only_the_chosen_gguf_is_fetched_and_it_starts_again_without_the_hub(
    call, name, repository, held, tag, load_format, read
):
    commit = repository.push(held)
    source = call(locate, name + tag, load_format)
    assert (source.format, source.commit) == ("gguf", commit)
    assert [path.read_text() for path in weight_files(source)] == [held[path] for path in read]
    assert sorted(repository.downloads) == read

    repository.requests = 0
    assert call(locate, name + tag, load_format) == source
    assert call(locate, name + tag, "gguf", revision=commit) == source  # as an executor asks
    assert repository.requests == 0


def test_other_weights_win_over_a_cached_gguf_unless_a_tag_is_given(call, name, repository):
    repository.push(WHOLE | files("m-Q4_0.gguf"))
    cache_one_by_one(call, name, ["m-Q4_0.gguf"])
    assert call(locate, name, "auto").format == "safetensors"
    assert call(locate, f"{name}:Q4_0", "auto").format == "gguf"
    with pytest.raises(ValueError, match="picks a GGUF file"):
        call(locate, f"{name}:Q4_0", "safetensors")


@pytest.mark.parametrize("tag", ["", ":Q4_K"])
def test_a_repository_of_several_lists_them_all_even_without_the_hub(call, name, repository, tag):
    repository.push(GGUF | files(*(f"m-IQ2_{number}.gguf" for number in range(50))))
    choices = "'Q8_0', 'IQ2_0', .*'IQ2_49', .*'Q4_K_M', 'UD-Q4_K_M', 'Q4_0'$"
    with pytest.raises(StartupError, match=choices):
        call(ModelSpec.from_pretrained, name + tag)
    assert repository.downloads == []

    call(locate, f"{name}:Q4_0", "auto")
    repository.outage = "dropped"
    with pytest.raises(StartupError, match=choices):
        call(ModelSpec.from_pretrained, name + tag)
    with pytest.raises(NotFoundError, match="cannot be fetched"):
        call(locate, f"{name}:Q8_0", "auto")


def test_a_gguf_comes_from_the_cached_commit_unless_only_a_newer_one_has_it(call, name, repository):
    old = repository.push(GGUF)
    first = call(locate, f"{name}:Q4_K_M", "auto")
    new = repository.push(GGUF | files("m-Q6_K.gguf"))
    assert call(locate, f"{name}:Q4_0", "auto").commit == old
    with pytest.raises(NotFoundError, match="Q6_K"):
        call(locate, f"{name}:Q9", "auto")
    assert call(locate, f"{name}:Q4_K_M", "auto") == first
    assert call(locate, f"{name}:Q6_K", "auto").commit == new
    assert call(locate, f"{name}:Q8_0", "auto", revision=old).commit == old


def test_a_gguf_whose_cached_commit_is_gone_comes_from_the_branch(call, name, repository):
    old = repository.push(GGUF)
    call(locate, f"{name}:Q4_K_M", "auto")
    new = repository.push(GGUF | files("NOTICE"))
    del repository.commits[old]
    assert call(locate, f"{name}:Q4_0", "auto").commit == new


def test_a_gguf_at_a_branch(call, name, repository):
    repository.push(GGUF)
    proposed = repository.push(GGUF | {"m-Q4_K_M.gguf": "proposed"}, "refs/pr/1")
    for outage in (None, "dropped"):
        repository.outage = outage
        source = call(locate, f"{name}:Q4_K_M", "auto", revision="refs/pr/1")
        assert (source.commit, source.file.read_text()) == (proposed, "proposed")


def test_another_tools_gguf_is_used_and_completed(call, name, repository):
    repository.push(GGUF)
    cache_one_by_one(call, name, ["m-UD-Q4_K_M.gguf", Q8_PARTS[0]])
    repository.outage = "dropped"
    assert call(locate, f"{name}:UD-Q4_K_M", "auto").file.read_text() == GGUF["m-UD-Q4_K_M.gguf"]
    with pytest.raises(NotFoundError, match="cannot be fetched"):
        call(locate, f"{name}:Q8_0", "auto")

    repository.outage = None
    assert call(locate, f"{name}:Q4_K_M", "auto").file.read_text() == GGUF["m-Q4_K_M.gguf"]
    assert all(part.exists() for part in weight_files(call(locate, f"{name}:Q8_0", "auto")))


def test_a_gguf_that_lacks_a_part_on_the_hub_is_not_fetched(call, name, repository):
    repository.push(files(Q8_PARTS[0]))
    with pytest.raises(NotFoundError, match=f"lacks the part '{Q8_PARTS[1]}'"):
        call(locate, f"{name}:Q8_0", "auto")
    assert repository.downloads == []


def test_a_gguf_is_not_fetched_as_a_draft(call, name, repository):
    repository.push(files("config.json", "m.gguf"))
    with pytest.raises(NotFoundError, match="no weights"):
        call(locate, name, "auto", is_draft=True)
    assert "m.gguf" not in repository.downloads


def locate_from(folder, model):
    with contextlib.chdir(folder):
        return locate(model, "auto")


def test_a_local_path_with_a_colon_wins(call, name, repository, tmp_path):
    repository.push(GGUF)
    folder = tmp_path / f"{name}:Q4_0"
    folder.mkdir(parents=True)
    (folder / "local.gguf").touch()
    assert call(locate_from, tmp_path, f"{name}:Q4_0").file == folder / "local.gguf"
    with pytest.raises(NotFoundError, match="there is no folder"):
        call(locate_from, tmp_path, f"./{name}:Q8_0")
    assert repository.requests == 0
