"""The text files that the checkpoints of newer families come with."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.loading.spec import ModelSpec
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.support import exports, families, tiny
from tests.support.inputs import VOCAB_SIZE

OF_PROCESSOR = "{% for m in messages %}{{ m.role }}: {{ m.content[0].text }}{{ eoi_token }}{% endfor %}"
DATED = (
    "{{ strftime_now('%Y')[:2] }}{% for m in messages %}<|turn|>"
    "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}{% endfor %}"
)
CHAT = [{"role": "user", "content": "A fox?"}, {"role": "assistant", "content": "No."}]


@pytest.fixture(scope="module")
def saved_wrapper(tmp_path_factory):
    return families.save("gemma3", tmp_path_factory.mktemp("wrapper"))


@pytest.fixture
def wrapper(saved_wrapper, tmp_path):
    return shutil.copytree(saved_wrapper, tmp_path / "model")


def tokenizers_of(folder):
    return Tokenizers(ModelSpec.from_pretrained(folder))


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_wrappers_processor_has_the_template(wrapper, door, file):
    tiny.edit_json(wrapper / file, chat_template=OF_PROCESSOR)
    assert tokenizers_of(wrapper).base.chat_format.template == tiny.TEMPLATE  # The newer file wins.

    (wrapper / "chat_template.jinja").unlink()
    settings = {"chat_template": "the tokenizer's", "extra_special_tokens": {"eoi_token": "<|turn|>"}}
    tiny.edit_json(wrapper / "tokenizer_config.json", **settings)
    expected = tiny.make_tokenizer().encode("user: A fox?<|turn|>assistant: No.<|turn|>", add_special_tokens=False)
    assert door.ids(CHAT, tokenizers_of(wrapper).base) == expected


def test_a_text_model_falls_back_on_the_processors_template(tied, tmp_path):
    folder = shutil.copytree(tied, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    tiny.edit_json(folder / "chat_template.json", chat_template=OF_PROCESSOR)
    assert tokenizers_of(folder).base.chat_format.template == OF_PROCESSOR
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=DATED)
    assert tokenizers_of(folder).base.chat_format.template == DATED


def test_an_adapters_processor_has_a_template_with_a_date_and_a_generation_tag(saved_wrapper, door):
    texts = {"chat_template.json": json.dumps({"chat_template": DATED})}
    tokenizer, _ = tokenizers_of(saved_wrapper).for_adapter(texts, tiny.VOCAB)
    expected = tiny.make_tokenizer().apply_chat_template(CHAT, chat_template=DATED, return_dict=False)
    assert door.ids(CHAT, tokenizer) == expected


def test_an_adapters_named_special_tokens_are_special(saved_wrapper):
    texts = {
        "added_tokens.json": '{"<picture>": 300}',
        "tokenizer_config.json": '{"extra_special_tokens": {"image_token": "<picture>"}}',
    }
    tokenizer, _ = tokenizers_of(saved_wrapper).for_adapter(texts, tiny.VOCAB + 1)
    assert 300 in tokenizer.vocabulary.special_ids


@pytest.mark.parametrize("rewriter", ["qwen2", "qwen3_5", "mistral"])
def test_an_adapter_may_have_a_regex_that_transformers_put_in(tied, tmp_path, rewriter):
    folder = tiny.rewritten(tied, tmp_path / "model", model_type="mistral", transformers_version="4.50.0")
    if rewriter == "mistral":
        trained_with = AutoTokenizer.from_pretrained(folder)
        # By itself, transformers corrects only a tokenizer of Mistral's real size.
        trained_with._patch_mistral_regex(trained_with.backend_tokenizer, folder, is_local=True, fix_mistral_regex=True)
    else:
        trained_with = {"qwen2": Qwen2Tokenizer, "qwen3_5": Qwen3_5Tokenizer}[rewriter].from_pretrained(folder)
    saved = trained_with.backend_tokenizer.to_str()
    assert '"Regex"' in saved
    tokenizer, _ = tokenizers_of(tied).for_adapter({"tokenizer.json": saved}, tiny.VOCAB)
    text = "the lazyFox's 1234 cafe\u0301s/\n\n  jugs"
    assert tokenizer.vocabulary.encode(text, special=False) == trained_with.encode(text, add_special_tokens=False)


def test_end_tokens_come_from_every_file(wrapper):
    config = json.loads((wrapper / "config.json").read_text())
    tiny.edit_json(wrapper / "config.json", eos_token_id=[7], text_config=config["text_config"] | {"eos_token_id": 8})
    tiny.edit_json(wrapper / "generation_config.json", eos_token_id=[9, 10])
    assert tokenizers_of(wrapper).base.eos_ids == {tiny.EOS, 7, 8, 9, 10}


def test_a_token_that_the_model_has_no_row_for(wrapper, door):
    oracle = AutoTokenizer.from_pretrained(wrapper)
    oracle.add_tokens([f"<unused{index}>" for index in range(VOCAB_SIZE - len(oracle))])
    oracle.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    oracle.save_pretrained(wrapper)
    tokenizer = tokenizers_of(wrapper).base
    with pytest.raises(InvalidArgumentError, match=r"<image_soft_token>.*no row for it"):
        door.ids("a <image_soft_token>", tokenizer)
    ids = door.ids([{"role": "user", "content": "<image_soft_token>"}], tokenizer)
    assert "<image_soft_token>" in tokenizer.vocabulary.decode(ids)


def test_a_folder_with_both_of_mistrals_formats(tied, tmp_path):
    folder = exports.to_mistral(tied, tmp_path / "model")
    shutil.copy(tied / "config.json", folder)
    (folder / "tekken.json").write_text("It is not read beside a tokenizer.json.")
    shard = "model-00001-of-00001.safetensors"
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
    assert ModelSpec.from_pretrained(folder).source.format == "mistral"

    shutil.copy(tied / "model.safetensors", folder / shard)
    assert ModelSpec.from_pretrained(folder).source.format == "safetensors"
    assert tokenizers_of(folder).base.vocabulary.encode("fox", special=True) == tiny.make_tokenizer().encode("fox")
