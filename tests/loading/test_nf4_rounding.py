"""--quantize nf4, against what bitsandbytes makes of the same weights."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, dequantize_blockwise, get_4bit_type, quantize_4bit

from lorakeet.common.errors import StartupError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.nf4 import round_to_nf4
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.models.names import module_name
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.catalog.record import StoredVersion
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.versions import Version
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.executor.test_room import SIZES
from tests.support import exports, local, qlora, quantize, tiny, vision
from tests.support.local import score

SETTINGS = {"nf4": qlora.NF4, "nf4-double": qlora.NF4_DOUBLE}


def as_bitsandbytes_rounds(matrix, double_quantization):
    packed, state = quantize_4bit(matrix, quant_type="nf4", compress_statistics=double_quantization)
    places = torch.cat([packed >> 4, packed & 15], dim=1).flatten()[: matrix.numel()]
    scales = state.absmax
    if double_quantization:
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset
    return (state.code[places.long()] * scales.repeat_interleave(64)[: len(places)]).view(matrix.shape)


@pytest.mark.parametrize("double_quantization", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (1, 64), (37, 51), (136, 104), (1100, 1024)])
def test_a_matrix_gets_the_very_same_values(shape, dtype, double_quantization):
    torch.manual_seed(0)
    matrix = (torch.randn(shape) * torch.randn(shape[0], 1).exp() * 0.02).to(dtype)
    matrix[1:4] = 0
    assert round_to_nf4(matrix, double_quantization).widen().equal(as_bitsandbytes_rounds(matrix, double_quantization))


@pytest.mark.parametrize("inputs", [64, 46])
def test_values_on_and_beside_each_threshold(inputs):
    """Each row is one block, which is short if it has 46 values."""
    table = get_4bit_type("nf4", "cpu")
    on = (table[1:] + table[:-1]) / 2
    row = torch.cat([torch.ones(1), on, on.nextafter(on + 1), on.nextafter(on - 1), torch.zeros(inputs - 46)])
    for scale in (1, *torch.rand(50, generator=torch.Generator().manual_seed(0)), 1e-39):
        matrix = row[None] * scale
        expected = dequantize_4bit(*quantize_4bit(matrix, quant_type="nf4"))
        assert round_to_nf4(matrix, double_quantization=False).widen().equal(expected)


def assert_rounds_as_transformers(base, scheme):
    """The same modules, to the same values."""
    expected = {
        module_name(name): layer for name, layer in qlora.rounded_layers(qlora.load(base, SETTINGS[scheme])).items()
    }
    spec = ModelSpec.from_pretrained(base)
    checkpoint = Checkpoint(spec, scheme)
    for name, module in spec.architecture.modules.items():
        assert checkpoint.stored(module).is_nf4 == (name in expected), name
        if name in expected:
            assert checkpoint.weight(module).equal(qlora.widened(expected[name].weight)), name


@pytest.mark.parametrize("scheme", SETTINGS)
def test_a_model_gets_the_very_same_values(tied, untied, tmp_path, scheme):
    tiny.load_model(untied, dtype=torch.bfloat16).save_pretrained(tmp_path / "bfloat16")
    for base in (tied, tmp_path / "bfloat16", vision.save_lfm2_vl(tmp_path / "vision")):
        assert_rounds_as_transformers(base, scheme)


@pytest.mark.parametrize("kernels", ["native", "triton", "reference"])
def test_a_qlora_adapter_is_served_on_its_own_base(tmp_path, kernels):
    base = tiny.save_model(tmp_path / "base", **qlora.FEW_GROUPS)
    adapter = tmp_path / "adapter"
    expected = local.expected(qlora.save_adapter(qlora.load(base, qlora.NF4), adapter, use_dora=True))
    assert (score(base, adapter, kernels=kernels, quantize="nf4") - expected).abs().max() < 2e-3
    assert (score(base, adapter) - expected).abs().max() > 0.1


def test_formats_that_reorder_rows_are_rounded_in_transformers_order(tmp_path):
    base = tiny.save_model(tmp_path / "base", **SIZES)
    exports.to_gguf(base, tmp_path / "model.gguf", lambda _: "F32")
    expected = local.expected(qlora.load(base, qlora.NF4_DOUBLE))
    assert (score(tmp_path / "model.gguf", quantize="nf4-double") - expected).abs().max() < 2e-3


def test_an_nf4_checkpoint_keeps_the_modules_that_it_skipped(tied, tmp_path):
    model = qlora.load(tied, qlora.NF4 | {"llm_int8_skip_modules": ["lm_head", "mlp"]})
    folder = qlora.save(model, tied, tmp_path / "model")
    assert score(folder, quantize="nf4").equal(score(folder))


def test_weights_of_another_scheme_are_not_rounded_twice(tied, tmp_path):
    fp4 = qlora.save(qlora.load(tied, qlora.FP4), tied, tmp_path / "fp4")
    for folder in (fp4, quantize.awq(tied, tmp_path)[0]):
        with pytest.raises(StartupError, match=r"--quantize nf4 needs .* is already quantized"):
            score(folder, quantize="nf4")


def reader_on(base, scheme):
    spec = ModelSpec.from_pretrained(base)
    return AdapterReader(spec, plan_shards(spec.architecture), "float32", Tokenizers(spec), scheme)


def summary_on(base, adapter, scheme=""):
    reader = reader_on(base, scheme)
    profile, _ = reader.pack(reader.parse(find_files(adapter)))
    return profile.summary


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_rounding_changes_no_digest_and_a_copy_of_a_table_takes_no_room(tied, tmp_path, scheme):
    tiny.save_adapter(tied, tmp_path, target_modules=["embed_tokens", "q_proj"], use_dora=True)
    assert summary_on(tied, tmp_path, scheme) == summary_on(tied, tmp_path)


def test_the_warning_about_a_four_bit_base(tied, tmp_path):
    adapter = tiny.save_adapter(tied, tmp_path / "adapter")
    rounded = qlora.save(qlora.load(tied, qlora.NF4), tied, tmp_path / "rounded" / tied.name)

    def warnings(trained_on, base=tied, scheme=""):
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=trained_on)
        return summary_on(base, adapter, scheme).warnings

    for ending in ("-bnb-4bit", "-unsloth-bnb-4bit", "-NF4"):
        name = f"someone/{tied.name}{ending}"
        for scheme in ("", "int8"):
            (warning,) = warnings(name, scheme=scheme)
            assert "--quantize nf4" in warning
        assert not warnings(name, scheme="nf4")
        assert not warnings(name, scheme="nf4-double")
        assert not warnings(name, base=rounded)
    for name in ("someone/model-GPTQ-4bit", "someone/model-AWQ", "mlx-community/model-4bit"):
        other_base, four_bits = warnings(name, scheme="nf4")
        assert name in other_base
        assert "4-bit" in four_bits
        assert "--quantize" not in four_bits


def test_a_stored_warning_goes_once_its_advice_is_taken(tied, tmp_path):
    tiny.save_adapter(tied, tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=f"{tied.name}-bnb-4bit")
    stored = StoredVersion(number=1, key="key", created=0, summary=summary_on(tied, tmp_path))
    for scheme, warning_count in (("", 1), ("nf4", 0)):
        version = Version("a", reader_on(tied, scheme), lambda: find_files(tmp_path), stored=stored)
        assert len(version.summary.warnings) == warning_count
