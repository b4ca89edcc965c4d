"""A folder with an adapter_config.json, as PEFT and MLX save it."""

from torch import Tensor

from lorakeet.common.adapter_files import CONFIG, FULLY_TRAINED, MODEL_CONFIG, NEW_EMBEDDINGS, WEIGHTS
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.lora.config import AdapterConfig, parse_config
from lorakeet.lora.files import Files, parse_json, read_tensors, read_text
from lorakeet.lora.formats.saved import SavedAdapter
from lorakeet.lora.tensors import check_storage


def read_config(files: Files) -> AdapterConfig:
    return parse_config(parse_json(CONFIG, read_text(files, CONFIG)))


def read_peft(files: Files) -> SavedAdapter:
    config = read_config(files)
    tensors = read_tensors(files, WEIGHTS)
    # Some trainers keep the parameters that they trained in full in a second file.
    for name, tensor in read_tensors(files, FULLY_TRAINED).items():
        if name in tensors:
            _check_same(name, tensors[name], tensor)
        tensors[name] = tensor
    head_settings = {}
    if config.classifies and MODEL_CONFIG in files:
        head_settings = parse_json(MODEL_CONFIG, read_text(files, MODEL_CONFIG))
    return SavedAdapter(tensors, config, read_tensors(files, NEW_EMBEDDINGS), head_settings)


def _check_same(name: str, first: Tensor, second: Tensor) -> None:
    check_storage(name, first)
    check_storage(name, second)
    if not first.float().equal(second.float()):
        raise AdapterError(f"its weights file and non_lora_trainables hold different values for {quoted(name)}")
