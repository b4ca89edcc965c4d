"""A GGUF model in several files, as the gguf package splits it."""

import shutil

import pytest

from lorakeet.common.errors import StartupError
from lorakeet.loading.identity import identify
from lorakeet.loading.source import weight_files
from lorakeet.loading.spec import ModelSpec
from tests.support import gguf_files
from tests.support.local import score


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its config is read from tensors too, the tables of LongRoPE, which come last."""
    return gguf_files.save("phi3", tmp_path_factory.mktemp("base"))


@pytest.fixture
def contents(base):
    return gguf_files.convert(base)


@pytest.fixture
def parts(contents, tmp_path):
    files = contents.write_parts(tmp_path / "parts", tensors_in_each=-(-len(contents.tensors) // 3))
    assert len(files) == 3
    return files


def assert_refused(parts, cause):
    for given in (*(part for part in parts if part.exists()), parts[0].parent):
        with pytest.raises(StartupError, match=cause):
            ModelSpec.from_pretrained(given)


def set_field(file, name, value, size=2):
    data = bytearray(file.read_bytes())
    start = data.index(name.encode()) + len(name) + 4  # Its type comes between.
    data[start : start + size] = value.to_bytes(size, "little")
    file.write_bytes(data)


@pytest.mark.parametrize("first_has_no_tensors", [False, True])
def test_parts_are_the_same_model_as_one_file(contents, tmp_path, first_has_no_tensors):
    whole = contents.write(tmp_path / "whole.gguf", "Q4_0")
    parts = contents.write_parts(tmp_path / "parts", "Q4_0", 5, small_first_shard=first_has_no_tensors)
    gguf_files.Contents("clip", {}, {}).write(tmp_path / "parts/mmproj.gguf")
    assert len(parts) > 2
    for given in (*parts, tmp_path / "parts"):
        assert weight_files(ModelSpec.from_pretrained(given).source) == parts
    assert score(parts[-1]).equal(score(whole))
    identities = [identify(ModelSpec.from_pretrained(file), "float32") for file in (whole, parts[0])]
    assert identities[0] == identities[1]


def test_the_identity_follows_a_later_part(contents, parts):
    before = identify(ModelSpec.from_pretrained(parts[0]), "float32")
    first = parts[0].read_bytes()
    last_layer = contents.fields["block_count"] - 1
    contents.tensors[f"blk.{last_layer}.attn_output.weight"] *= 2
    assert contents.write_parts(parts[0].parent, tensors_in_each=-(-len(contents.tensors) // 3)) == parts
    assert parts[0].read_bytes() == first
    assert identify(ModelSpec.from_pretrained(parts[0]), "float32")["weights"] != before["weights"]


@pytest.mark.parametrize("number", range(3))
def test_a_missing_part_is_named(parts, number):
    parts[number].unlink()
    assert_refused(parts, f"there is no {parts[number].name}")


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("kept", [20, -100])
def test_a_truncated_part_is_named(parts, number, kept):
    parts[number].write_bytes(parts[number].read_bytes()[:kept])
    assert_refused(parts, f"{parts[number].name} is truncated")


def test_a_part_of_another_split_is_refused(contents, parts, tmp_path):
    shutil.copy(contents.write_parts(tmp_path / "other", tensors_in_each=2)[1], parts[1])
    assert_refused(parts, f"{parts[1].name} belongs to another model: its 'split.count'")


def test_a_part_of_a_model_with_other_tensors_is_refused(parts):
    set_field(parts[2], "split.tensors.count", 999, size=4)
    assert_refused(parts, f"{parts[2].name} belongs to another model: its 'split.tensors.count' is 999")
    for part in parts:
        set_field(part, "split.tensors.count", 999, size=4)
    assert_refused(parts, r"its parts have \d+ tensors, but its split.tensors.count is 999")


def test_a_whole_model_in_the_place_of_a_part_is_refused(contents, parts):
    contents.write(parts[1])
    with pytest.raises(StartupError, match=f"{parts[1].name} belongs to another model"):
        ModelSpec.from_pretrained(parts[0])
    assert ModelSpec.from_pretrained(parts[1]).source.file == parts[1]


@pytest.mark.parametrize("number", [0, 1])
def test_a_part_under_the_name_of_another_is_refused(parts, number):
    shutil.copy(parts[2], parts[number])
    assert_refused(parts, f"{parts[number].name} is another part: its split.no is 2, and not {number}")


def test_a_tensor_in_two_parts_is_refused(parts):
    shutil.copy(parts[1], parts[2])
    set_field(parts[2], "split.no", 2)
    assert_refused(parts, f"{parts[2].name} has the tensor .*, which an earlier part has too")


@pytest.mark.parametrize("number", [0, 1])
def test_a_renamed_part_says_what_names_are_needed(parts, tmp_path, number):
    with pytest.raises(StartupError, match="NAME-00001-of-00003"):
        ModelSpec.from_pretrained(parts[number].rename(tmp_path / "renamed.gguf"))


def test_parts_whose_alignment_is_not_stated_are_refused(contents, tmp_path):
    contents.other_fields["general.alignment"] = 4
    assert_refused(contents.write_parts(tmp_path), "does not repeat the first part's general.alignment")


def test_a_folder_with_two_models_lists_one_file_of_each(contents, parts):
    contents.write(parts[0].with_name("whole.gguf"))
    with pytest.raises(StartupError, match=rf"has 2 GGUF models.*\['{parts[0].name}', 'whole.gguf'\]"):
        ModelSpec.from_pretrained(parts[0].parent)
