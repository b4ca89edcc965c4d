"""Which of a repository's GGUF files a tag means."""

import pytest

from lorakeet.common.errors import NotFoundError
from lorakeet.loading.gguf_names import choose

PARTS = ["Q8_0/Tiny-1B-Q8_0-00001-of-00002.gguf", "Q8_0/Tiny-1B-Q8_0-00002-of-00002.gguf"]
NOT_MODELS = [
    "README.md",
    "Tiny-1B-Q2_K.gguf.md5",
    "mmproj-F16.gguf",
    "Tiny-1B.mmproj-Q8_0.gguf",
    "imatrix_Q4_K_M.gguf",
    "Tiny-1B-F32.imatrix.gguf",
]
FILES = [
    *(f"Tiny-1B-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_0_4_4", "BF16", "IQ4_XS")),
    *("Tiny-1B.i1-IQ4_XS.gguf", "Tiny-1B-Q3_K_S-imatrix.gguf", "tiny_q5_1.GGUF", "Q6_K/model.gguf"),
    *PARTS,
    *NOT_MODELS,
]


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("Q4_K_M", ["Tiny-1B-Q4_K_M.gguf"]),
        ("q4_k_m", ["Tiny-1B-Q4_K_M.gguf"]),
        ("ud-Q4_K_M", ["Tiny-1B-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["Tiny-1B-UD-Q4_K_XL.gguf"]),
        ("i1-IQ4_XS", ["Tiny-1B.i1-IQ4_XS.gguf"]),
        ("Q3_K_S", ["Tiny-1B-Q3_K_S-imatrix.gguf"]),
        ("Q5_1", ["tiny_q5_1.GGUF"]),
        ("Q6_K", ["Q6_K/model.gguf"]),
        ("Q8_0", PARTS),
        ("tiny-1b-bf16.gguf", ["Tiny-1B-BF16.gguf"]),
        (PARTS[1], PARTS),
        ("Tiny-1B-Q8_0-00001-of-00002.gguf", PARTS),
    ],
)
def test_a_tag_picks_one_model(tag, parts):
    assert list(choose(FILES, tag).parts) == parts


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_0", "F16", "Q4_XS", "F32", "Q2_K", "Q4.*", *NOT_MODELS])
def test_a_tag_matches_only_whole_and_only_models(tag):
    with pytest.raises(NotFoundError, match=r"none of its GGUF models matches.*'Q8_0'.*'BF16'.*'UD-Q4_K_M'"):
        choose(FILES, tag)


def test_every_choice_that_is_offered_picks_a_model_of_its_own():
    with pytest.raises(NotFoundError, match="it has 11 GGUF models") as caught:
        choose(FILES, None)
    offered = str(caught.value).split("'")[1::2]
    assert len({choose(FILES, tag) for tag in offered}) == 11


@pytest.mark.parametrize(
    "files",
    [
        ["Tiny-1B-Q4_0.gguf", "Tiny-3B-Q4_0.gguf"],
        ["new/Tiny-Q4_0.gguf", "old/Tiny-Q4_0.gguf"],
        ["Tiny-Q4_0-00001-of-00002.gguf", "Tiny-Q4_0.gguf"],
    ],
)
def test_an_ambiguous_tag_lists_its_matches(files):
    with pytest.raises(NotFoundError, match=f"2 of its GGUF models match 'Q4_0'.* of '{files[0]}', '{files[1]}'$"):
        choose([*files, "Tiny-Q8_0.gguf"], "Q4_0")
    assert [choose(files, file).parts[0] for file in files] == files


def test_one_model_needs_no_tag():
    assert list(choose(PARTS + NOT_MODELS, None).parts) == PARTS
    with pytest.raises(NotFoundError, match="no GGUF model"):
        choose(NOT_MODELS, None)
