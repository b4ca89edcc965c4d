"""The base model's tensors, read one at a time."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.errors import StartupError, first_line
from lorakeet.hub import weight_files
from lorakeet.spec import EMBEDDING, HEAD, ModelSpec

DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class Checkpoint:
    """Opening one checks that it holds exactly the tensors of its spec."""

    def __init__(self, spec: ModelSpec) -> None:
        self._files: dict[str, Path] = {}
        try:
            self._check(spec, self._index(spec.folder))
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise StartupError(f"cannot load the weights of {spec.name}: {first_line(error)}") from error
        self._aliases = {f"{HEAD}.weight": f"{EMBEDDING}.weight"} if spec.tied else {}

    def tensor(self, name: str) -> Tensor:
        name = self._aliases.get(name, name)
        # Opened each time, so that the file's pages stay mapped only as long as the tensor lives.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _index(self, folder: Path) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for path in weight_files(folder):
            if not path.exists():
                raise ValueError(f"there is no {path.name} in {folder}; only safetensors checkpoints are supported")
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    part = file.get_slice(name)
                    if part.get_dtype() not in ("F32", "F16", "BF16"):
                        raise ValueError(f"{name} has the unsupported type {part.get_dtype()}")
                    self._files[name], shapes[name] = path, tuple(part.get_shape())
        return shapes

    @staticmethod
    def _check(spec: ModelSpec, shapes: dict[str, tuple[int, ...]]) -> None:
        expected = {f"{name}.weight": module.weight_shape for name, module in spec.modules.items()}
        expected |= {f"{name}.bias": (module.outputs,) for name, module in spec.modules.items() if module.has_bias}
        for name in shapes:
            if name not in expected and not name.endswith(DERIVED):
                raise ValueError(f"it has a tensor that the model does not use, {name}")
        if spec.tied:
            del expected[f"{HEAD}.weight"]
        for name, shape in expected.items():
            if name not in shapes:
                raise ValueError(f"it lacks the tensor {name}")
            if shapes[name] != shape:
                raise ValueError(f"{name} has the shape {list(shapes[name])}, but the config needs {list(shape)}")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
