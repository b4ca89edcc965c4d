"""Small seeded checkpoints and adapters, saved by transformers and PEFT, which are also the oracle."""

import copy
import json
import shutil
import warnings

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCAB, CONTEXT, EOS = 300, 2048, 2
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CORPUS = "the quick brown fox jumps over the lazy dog while seven wizards quietly pack boxes with liquor jugs "


def make_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|turn|>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE, add_bos_token=True
    )


def save_model(folder, family="Llama", wrapper=None, **options):
    """No size is a multiple of a vector, a panel or a line. `wrapper` has the options of a multimodal config."""
    sizes = {"hidden_size": 104, "intermediate_size": 136, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 24, "num_hidden_layers": 2, "vocab_size": VOCAB, "max_position_embeddings": CONTEXT}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")
    options = copy.deepcopy(sizes | options) | {"initializer_range": 0.12, "bos_token_id": 1, "eos_token_id": EOS}
    if wrapper is None:
        model = AutoModelForCausalLM.from_config(config(**options))
    else:
        model = AutoModelForImageTextToText.from_config(config(text_config=options, **copy.deepcopy(wrapper)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("_proj_bias"):  # Norms of 1 and biases of 0 hide faults.
                parameter += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)
            if name.endswith("expert_bias"):
                buffer.normal_(0, 0.2)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # As it is initialised, a state would be forgotten within a token or two.
                parameter.uniform_(-5, 0)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_model(folder, added_tokens=0, dtype=torch.float32):
    sees = "vision_config" in transformers.AutoConfig.from_pretrained(folder).to_dict()
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder, dtype=dtype)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA has no softcap.
    if added_tokens:
        model.resize_token_embeddings(model.config.get_text_config().vocab_size + added_tokens, mean_resizing=False)
        for name, parameter in model.named_parameters():
            if name.endswith("embed_tokens_per_layer.weight"):  # PEFT does not save these rows, which are random.
                parameter.detach()[-added_tokens:] = 0
    return model


def save_adapter(base, folder, seed=0, added_tokens=0, save_options=None, **options):
    """Moves every trainable parameter, as training would."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(load_model(base, added_tokens), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.06 * torch.randn_like(parameter)
        model.save_pretrained(folder, **save_options or {})
    return folder


def load_peft(base, adapter=None, added_tokens=0):
    model = load_model(base, added_tokens)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, adapter) if adapter else model


@torch.no_grad()
def logprobs(model, tokens):
    """[len(tokens), vocabulary]: row i is the distribution of the token after tokens[i]."""
    return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def prompt(length, seed=0):
    return torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def rewritten(folder, target, remove=(), **fields):
    """A copy of a model, with changes to its config."""
    edit_json(shutil.copytree(folder, target) / "config.json", remove, **fields)
    return target


def edit_json(path, remove=(), **fields):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({name: value for name, value in (content | fields).items() if name not in remove}))
