"""An EAGLE-3 draft model's checkpoint, in its authors' layout or in that of the speculators package."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lorakeet.common.config import DTYPES
from lorakeet.common.errors import NotFoundError, StartupError, first_line
from lorakeet.loading.checkpoint import tensor_shapes
from lorakeet.loading.config import describe, read_json
from lorakeet.loading.source import Source, locate, weight_files
from lorakeet.loading.spec import ModelSpec
from lorakeet.loading.tensors import Index, index_files
from lorakeet.models.architecture import Architecture, by_name
from lorakeet.models.draft import Draft
from lorakeet.models.names import module_name
from lorakeet.models.options import Options
from lorakeet.models.parts import Attention, GatedMLP, Residual, RMSNorm

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
SPECFORGE_LAYERS = 3  # how many of the target's layers its drafts read
ID_OFFSETS = module_name("d2t")  # what to add to each of the draft's token ids to get the target's
PROJECTION_BIAS = module_name("fc.bias")
# The inverse of d2t, and what training keeps of the target.
REDUNDANT = ("t2d", "verifier_", "rotary_emb.")


class EagleConfig(Options):
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    use_aux_hidden_state: Literal[True] = True


class Config(Options):
    speculators_model_type: Literal["eagle3"] = "eagle3"
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    eagle_config: EagleConfig | None = None
    draft_vocab_size: int = 0
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class DraftCheckpoint:
    name: str
    draft: Draft
    tensors: Index

    def target_ids(self) -> Tensor:
        """The target's id for each token of the draft's vocabulary."""
        ids = torch.arange(self.draft.vocab_size)
        if ID_OFFSETS in self.tensors:
            ids += self.tensors[ID_OFFSETS].tensor().long()
        if ids.min() < 0 or ids.max() >= self.draft.target.vocab_size:
            raise StartupError(f"--speculate {self.name}: its d2t points outside the model's vocabulary")
        return ids


def read_draft(name: str, target: ModelSpec) -> DraftCheckpoint:
    try:
        return _read(name, target.architecture)
    except KeyError as error:
        raise StartupError(f"--speculate {name}: its config lacks {error}") from error
    except (NotFoundError, OSError, ValueError, TypeError, AttributeError) as error:
        raise StartupError(
            f"--speculate {name} is not ngram or a usable EAGLE-3 checkpoint: {first_line(error)}"
        ) from error


def _read(name: str, target: Architecture) -> DraftCheckpoint:
    source = locate(name, "auto", is_draft=True)
    fields = read_json(source.folder / "config.json", required=True)
    config = Config.read(fields)
    # Its class is a draft's, which no family has.
    layer_fields = {**fields.get("transformer_layer_config", fields), "architectures": None}
    decoder = describe(layer_fields, source.folder).architecture
    tensors = _index(source)
    draft = _describe(config, decoder, target, tensors)
    _check_tensors(draft, tensors)
    return DraftCheckpoint(name, draft, tensors)


def _describe(config: Config, decoder: Architecture, target: Architecture, tensors: Index) -> Draft:
    if target.recurrent or target.vision:
        raise ValueError("the model must be a text model whose layers all attend")
    match decoder.layers:
        case [
            [
                Residual(RMSNorm() as embedding_norm, Attention() as attention, post_norm=None, scale=1),
                Residual(RMSNorm() as mlp_norm, GatedMLP() as mlp, post_norm=None, scale=1),
            ]
        ] if attention.rope and not (attention.q_norm or attention.query_scale):
            has_embedding = target.embedding.weight_name in tensors
            return Draft(
                target=target,
                draft_layers=_draft_layers(config, len(target.layers)),
                hidden_size=decoder.hidden_size,
                vocab_size=config.draft_vocab_size or target.vocab_size,
                has_own_embedding=has_embedding or decoder.hidden_size != target.hidden_size,
                has_projection_bias=PROJECTION_BIAS in tensors,
                norms_joined_states=config.norm_before_fc,
                norms_each_state=config.fc_norm,
                norm_before_residual=config.norm_before_residual,
                norm_output=config.norm_output,
                embedding_norm=embedding_norm,
                attention=attention,
                mlp_norm=mlp_norm,
                mlp=mlp,
                final_norm=decoder.final_norm,
            )
    raise ValueError("it must have one Llama layer")


def _draft_layers(config: Config, layers: int) -> tuple[int, ...]:
    """The layers whose inputs the draft reads. The number of layers stands for the last one's output."""
    usual = (2, layers // 2, layers - 3)
    chosen = config.eagle_aux_hidden_state_layer_ids or _nested_layers(config.eagle_config, usual) or usual
    if not all(0 <= index <= layers for index in chosen):
        raise ValueError(
            f"it reads the layers {list(chosen)}, counted by their inputs, and the model has {layers}; "
            f"set {LAYER_IDS} in its config"
        )
    return chosen


def _nested_layers(config: EagleConfig | None, usual: tuple[int, ...]) -> tuple[int, ...]:
    """SpecForge names layers by their outputs under `eagle_config`, but other tools write inputs there."""
    ids = config.eagle_aux_hidden_state_layer_ids if config else ()
    if not ids or ids == usual:
        return ids
    # The output of layer 1 is the first of the usual inputs.
    names_outputs = ids[0] == 1 or len(ids) == SPECFORGE_LAYERS
    if names_outputs:
        return tuple(index + 1 for index in ids)
    return ids


def _index(source: Source) -> Index:
    tensors = {}
    for name, stored in index_files(weight_files(source)):
        if not any(word in name for word in REDUNDANT):
            tensors[module_name(name.replace("midlayer", "layers.0"))] = stored
    return tensors


def _check_tensors(draft: Draft, tensors: Index) -> None:
    expected = tensor_shapes(by_name(draft.units()).values())
    if ID_OFFSETS in tensors or draft.vocab_size != draft.target.vocab_size:
        expected[ID_OFFSETS] = (draft.vocab_size,)
    for name in sorted(tensors.keys() | expected.keys()):
        if name not in expected:
            raise ValueError(f"it has the unknown tensor {name}")
        if name not in tensors:
            raise ValueError(f"it lacks the tensor {name}")
        if name != ID_OFFSETS and tensors[name].dtype not in DTYPES:
            raise ValueError(f"{name} has the type {tensors[name].dtype}; supported: {', '.join(DTYPES)}")
        if tensors[name].shape != expected[name]:
            raise ValueError(
                f"{name} has the shape {list(tensors[name].shape)}, and this model needs {list(expected[name])}"
            )
