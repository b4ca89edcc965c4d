"""An EAGLE-3 draft model's checkpoint, in its authors' layout or in that of the speculators package."""

from dataclasses import dataclass

from lorakeet.common.errors import NotFoundError, StartupError, first_line
from lorakeet.loading.config import parse_config, read_json
from lorakeet.loading.source import locate, weight_files
from lorakeet.loading.spec import ModelSpec
from lorakeet.loading.tensors import Index, index_files

LAYER = "layers.0"
# The inverse of d2t, and what training keeps of the target.
REDUNDANT = ("t2d", "verifier_", "rotary_emb.")


@dataclass(frozen=True)
class Draft:
    spec: ModelSpec  # of its one layer
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    norm_before_residual: bool
    norm_output: bool
    tensors: Index


def read_draft(checkpoint: str, target: ModelSpec) -> Draft:
    try:
        return _read(checkpoint, target)
    except KeyError as error:
        raise StartupError(f"--speculate {checkpoint}: its config lacks {error}") from error
    except (NotFoundError, OSError, ValueError, TypeError, AttributeError) as error:
        raise StartupError(
            f"--speculate {checkpoint} is not ngram or a usable EAGLE-3 checkpoint: {first_line(error)}"
        ) from error


def _read(checkpoint: str, target: ModelSpec) -> Draft:
    source = locate(checkpoint, "auto", needs_tokenizer=False)
    config = read_json(source.folder / "config.json", required=True)
    if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"its speculators_model_type is {kind!r}")
    spec = parse_config(checkpoint, source, config.get("transformer_layer_config", config) | {"architectures": None})
    if spec.layers != 1 or not spec.family == target.family == "llama":
        raise ValueError("it must have one Llama layer, and the model must be of the Llama family")
    key, layers = "eagle_aux_hidden_state_layer_ids", target.layers
    taps = config.get(key) or (config.get("eagle_config") or {}).get(key) or (2, layers // 2, layers - 3)
    if not all(0 <= tap < layers for tap in taps):
        raise ValueError(f"it reads the layers {list(taps)}, and the model has {layers}; set {key} in its config")

    tensors = {
        name.removeprefix("model.").replace("midlayer", LAYER): stored
        for name, stored in index_files(weight_files(source))
        if not any(word in name for word in REDUNDANT)
    }
    vocab = config.get("draft_vocab_size") or target.vocab_size
    expected = _shapes(spec, target, len(taps), vocab, config.get("norm_before_fc"), config.get("fc_norm"))
    optional = {"fc.bias", *["embed_tokens.weight"] * (spec.hidden_size == target.hidden_size)}
    optional |= {"d2t"} if vocab == target.vocab_size else set()
    for name in sorted(tensors.keys() | (expected.keys() - optional)):
        if name not in tensors or name not in expected:
            raise ValueError(f"it {'has the unknown' if name in tensors else 'lacks the'} tensor {name}")
        if tensors[name].shape != expected[name]:
            raise ValueError(
                f"{name} has the shape {list(tensors[name].shape)}, and this model needs {list(expected[name])}"
            )
    return Draft(spec, tuple(taps), bool(config.get("norm_before_residual")), bool(config.get("norm_output")), tensors)


def _shapes(
    spec: ModelSpec, target: ModelSpec, taps: int, vocab: int, joint_norm: bool | None, own_norms: bool | None
) -> dict[str, tuple[int, ...]]:
    hidden, read = spec.hidden_size, taps * target.hidden_size
    shapes: dict[str, tuple[int, ...]] = {"fc.weight": (hidden, read), "fc.bias": (hidden,), "d2t": (vocab,)}
    shapes |= {"embed_tokens.weight": (target.vocab_size, hidden), "lm_head.weight": (vocab, hidden)}
    shapes |= {"norm.weight": (hidden,), f"{LAYER}.hidden_norm.weight": (hidden,)}
    shapes |= {"input_norm.weight": (read,)} if joint_norm else {}
    shapes |= {f"fc_norm.{tap}.weight": (target.hidden_size,) for tap in range(taps) if own_norms}
    for name, module in spec.modules.items():
        if (name := name.removeprefix("model.")).startswith(LAYER):
            doubled = name.endswith(("q_proj", "k_proj", "v_proj"))  # They read the embedding and the state.
            shapes[f"{name}.weight"] = (module.outputs, 2 * hidden) if doubled else module.weight_shape
            shapes |= {f"{name}.bias": (module.outputs,)} if module.has_bias else {}
    return shapes
