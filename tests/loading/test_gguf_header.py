"""A GGUF header is read as the gguf package reads it, and a damaged one is refused before it costs anything."""

import random
import struct

import gguf
import pytest

from lorakeet.common.errors import StartupError
from lorakeet.loading.gguf_file import read_header, read_list
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.gguf_metadata import ROPE_TENSORS, Metadata
from tests.support.vocabularies import write_gguf

TOKENIZER = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>"]}
KEYS = [field.alias or name for name, field in Metadata.model_fields.items()]
FIELD_NAMES = [
    *(f"llama.{key}" for key in KEYS if key not in ROPE_TENSORS),
    *("split.count", "general.alignment", "tokenizer.ggml.tokens", "tokenizer.ggml.eos_token_id"),
]
ODD_VALUES = [None, 0, -1, 1, 3, 2**31 - 1, 0.5, 1e38, float("inf"), float("nan"), True, "yarn", "x", [1], ["a"]]
ODD_NUMBERS = [0, 1, 8, 9, 13, 255, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
# How Python words its own errors, which tell a user nothing.
UNCLEAR = ("unsupported operand", "not supported between", "has no attribute", "by zero", "unhashable", "subscriptable")

UINT8 = 0
STRING = 8
ARRAY = 9


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, fields=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, fields)


def list_field(name, item_type, length):
    return text(name) + struct.pack("<IIQ", ARRAY, item_type, length)


def tensor(name, shape, stored_type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, stored_type, offset)


def test_it_agrees_with_the_gguf_package(tmp_path):
    long_lists = {"words": [f"é{number}" for number in range(2000)], "numbers": [0.5] * 2000}
    file = write_gguf(tmp_path / "model.gguf", TOKENIZER | long_lists | {"flag": True})
    header = read_header(file)
    oracle = gguf.GGUFReader(file)
    fields = {name: field.contents() for name, field in oracle.fields.items() if not name.startswith("GGUF.")}
    assert (
        header.fields | {"words": read_list(file, "words", str), "numbers": read_list(file, "numbers", float)} == fields
    )
    assert not long_lists.keys() & header.fields.keys()
    entries = [(name, entry.shape, entry.type, entry.offset, entry.size) for name, entry in header.entries.items()]
    assert entries == [
        (held.name, held.data.shape, held.tensor_type, held.data_offset, held.n_bytes) for held in oracle.tensors
    ]


HOSTILE_HEADERS = {
    "tensors, past the limit of 65536": start(tensors=2**60),
    "fields, past the limit of 4096": start(fields=2**60),
    "byte order": start(version=3 << 24),
    "version is 1": start(version=1),
    "bytes in a name, past the limit": start(fields=1) + struct.pack("<Q", 2**40),
    "ends inside its header": start(fields=1) + text(b"a") + struct.pack("<IQ", STRING, 2**40),
    "limit of 4194304 items": start(fields=1) + list_field(b"a", UINT8, 2**60),
    "list of lists": start(fields=1) + list_field(b"a", ARRAY, 1) + struct.pack("<IQ", ARRAY, 1) * 5000,
    "field 'a' twice": start(fields=2) + list_field(b"a", UINT8, 0) * 2,
    "axes in a tensor, past the limit": start(tensors=1) + tensor(b"a", [1] * 5),
    "unknown type 999": start(tensors=1) + tensor(b"a", [1], 999),
    "not whole blocks": start(tensors=1) + tensor(b"a", [5], gguf.GGMLQuantizationType.Q8_0),
    "is empty": start(tensors=1) + tensor(b"a", [0, 2**62]),
    "ends before its tensor": start(tensors=1) + tensor(b"a", [2**32, 2**32]),
    "overlaps another": start(tensors=2) + tensor(b"a", [8]) + tensor(b"b", [8]),
}


@pytest.mark.parametrize("complaint", HOSTILE_HEADERS)
def test_a_hostile_header_is_refused_with_its_cause(tmp_path, complaint):
    file = tmp_path / "model.gguf"
    file.write_bytes(HOSTILE_HEADERS[complaint] + bytes(100))
    with pytest.raises(ValueError, match=complaint):
        read_header(file)


def test_a_header_has_a_largest_size(tmp_path):
    file = tmp_path / "model.gguf"
    with file.open("wb") as output:
        output.write(start(fields=1) + text(b"a") + struct.pack("<IQ", STRING, 2**28))
        output.truncate(2**29)
    with pytest.raises(ValueError, match="limit of 134217728 bytes"):
        read_header(file)


def test_layers_are_counted_before_they_are_described(tmp_path):
    with pytest.raises(StartupError, match="block_count is 2000000000, but it has tensors for 1"):
        ModelSpec.from_pretrained(write_gguf(tmp_path / "model.gguf", {"llama.block_count": 2_000_000_000}))


@pytest.mark.parametrize("name", FIELD_NAMES)
def test_a_list_in_place_of_one_value_is_refused_clearly(tmp_path, name):
    refusal = refusal_of(write_gguf(tmp_path / "model.gguf", {name: [0.5]}))
    assert refusal
    assert not any(words in refusal for words in UNCLEAR)


def write_damaged(file, generator):
    """Writes odd values in a sound file, or damages its bytes, or both."""
    odd_names = generator.sample(FIELD_NAMES, generator.randint(0, 3))
    write_gguf(file, TOKENIZER | {name: generator.choice(ODD_VALUES) for name in odd_names}, rows=3)
    data = bytearray(file.read_bytes())
    for _ in range(generator.choice([0, 0, 1, 1, 3])):
        position = generator.randrange(len(data))
        size = generator.choice([1, 4, 8])
        data[position : position + size] = generator.choice(ODD_NUMBERS).to_bytes(8, "little")[:size]
    if generator.random() < 0.05:
        del data[generator.randrange(len(data)) :]
    file.write_bytes(data)


def refusal_of(file):
    try:
        ModelSpec.from_pretrained(file)
    except StartupError as error:
        return str(error)
    return ""


def test_any_damage_gives_a_model_or_a_clear_refusal(tmp_path):
    generator = random.Random(0)
    refusals = []
    for case in range(1000):
        file = tmp_path / f"{case}.gguf"
        write_damaged(file, generator)
        refusals.append(refusal_of(file))
    assert any(refusals)
    assert not all(refusals)
    assert [refusal for refusal in refusals if any(words in refusal for words in UNCLEAR)] == []
