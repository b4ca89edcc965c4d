"""A base model: its architecture, and where and how its files are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorakeet.common.config import DTYPES
from lorakeet.common.errors import NotFoundError, StartupError, first_line
from lorakeet.loading.config import UnknownFamilyError, describe, read_config, read_generation_config
from lorakeet.loading.source import Source, locate
from lorakeet.loading.tying import tied_as_stored
from lorakeet.models.architecture import Architecture
from lorakeet.models.family import Family


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSpec:
    """Only `from_pretrained` is public."""

    name: str
    source: Source
    dtype: str  # that the checkpoint was saved in
    family: Family[Any] = field(repr=False)
    architecture: Architecture = field(repr=False)
    unread_options: list[str] = field(repr=False)  # that its config sets, and its family does not have
    quantization: Mapping[str, Any] = field(repr=False)
    eos_token_ids: frozenset[int] = field(repr=False)
    pad_token_id: int | None = field(repr=False)
    generation_config: Mapping[str, Any] = field(repr=False)

    @classmethod
    def from_pretrained(
        cls, model: str | Path, load_format: str = "auto", *, revision: str | None = None
    ) -> "ModelSpec":
        """Reads the config of a folder, a GGUF file or a Hugging Face id, which may be at a `revision`."""
        try:
            return _read_spec(str(model), load_format, revision)
        except KeyError as error:
            raise StartupError(f"cannot load the model {model}: its config lacks {error}") from error
        except (NotFoundError, UnknownFamilyError) as error:  # These are kept whole, since they list the choices.
            raise StartupError(f"cannot load the model {model}: {error}") from error
        except (
            OSError,
            ValueError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise StartupError(f"cannot load the model {model}: {first_line(error)}") from error

    @property
    def folder(self) -> Path:
        return self.source.folder

    def serving_dtype(self, choice: str) -> str:
        return self.dtype if choice == "auto" else choice


def token_ids(value: Any) -> frozenset[int]:
    """Reads an `eos_token_id`, which may be null, one id, or a list."""
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ValueError("eos_token_id is not a token id or a list of them")
    return frozenset(ids)


def _read_spec(model: str, load_format: str, revision: str | None) -> ModelSpec:
    source = locate(model, load_format, revision=revision)
    config = read_config(source)
    description = describe(config, source.folder)
    generation_config = read_generation_config(source)
    # A multimodal checkpoint may keep these settings beside its decoder's.
    scopes = [config, config.get("text_config") or {}]
    dtype = _first_given(scopes, "dtype", "torch_dtype")
    end_tokens = [token_ids(scope.get("eos_token_id")) for scope in (*scopes, generation_config)]
    pad_tokens = [scope["pad_token_id"] for scope in scopes if isinstance(scope.get("pad_token_id"), int)]
    return ModelSpec(
        name=model,
        source=source,
        dtype=dtype if dtype in DTYPES else "float32",
        family=description.family,
        architecture=tied_as_stored(description.architecture, source),
        unread_options=description.unread_options,
        quantization=_first_given(scopes, "quantization_config", "compression_config") or {},
        eos_token_ids=frozenset().union(*end_tokens),
        pad_token_id=pad_tokens[-1] if pad_tokens else None,  # The decoder's own comes first.
        generation_config=generation_config,
    )


def _first_given(scopes: list[Mapping[str, Any]], *names: str) -> Any:
    for scope in scopes:
        for name in names:
            if scope.get(name):
                return scope[name]
    return None
