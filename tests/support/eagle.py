"""A seeded draft model, saved by speculators, which is also its oracle."""

import torch
from transformers import AutoConfig

from tests.support import tiny


def save_eagle(target, folder, kept, **options):
    """Written by speculators, with a vocabulary of the tokens that are `kept`."""
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layer = AutoConfig.from_pretrained(target, num_hidden_layers=1, attn_implementation="eager")
    verifier = VerifierConfig(name_or_path=str(target), architectures=["LlamaForCausalLM"])
    about = {
        "algorithm": "eagle3",
        "proposal_methods": [GreedyTokenProposalConfig()],
        "default_proposal_method": "greedy",
    }
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=len(kept),
        speculators_config=SpeculatorsConfig(verifier=verifier, **about),
        **options,
    )
    torch.manual_seed(1)
    draft = Eagle3DraftModel(config).eval()
    with torch.no_grad():
        for parameter in draft.parameters():
            parameter.normal_(parameter.dim() == 1, 0.15)
        draft.embed_tokens.weight.copy_(tiny.load_model(target).get_input_embeddings().weight)
    draft.d2t.copy_(torch.tensor(kept) - torch.arange(len(kept)))
    draft.t2d[kept] = True
    draft.save_pretrained(folder)
    return draft


@torch.no_grad()
def draft_logits(draft, target, tokens, taps, guesses):
    """speculators' logits for each of `guesses`, when it is fed those before."""
    states = target(input_ids=torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    hidden = torch.nn.functional.pad(torch.cat([states[tap] for tap in taps], 2), (0, 0, 0, len(guesses)))
    ids, logits = torch.tensor([[*tokens[1:], *guesses]]), []
    hook = draft.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, len(tokens) - 2]))
    with torch.compiler.set_stance("force_eager"):
        draft(hidden, ids, torch.zeros_like(ids), ttt_steps=len(guesses))
    hook.remove()
    return torch.stack(logits)
