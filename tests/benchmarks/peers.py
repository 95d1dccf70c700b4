"""Other libraries' GPT-2, each given the weights of ours, so that all compute one function."""

import copy

import torch
import transformer_lens
import transformers
from torch import nn


class Twin(nn.Module):
    """Our embedding and output bias around a peer's blocks, which take `inputs_embeds`."""

    def __init__(self, ours, body, to_logits):
        super().__init__()
        self.embed, self.body, self.to_logits = copy.deepcopy(ours.embed), body, to_logits
        self.b_U = nn.Parameter(ours.unembed.b_U.detach().clone())
        self.to(ours.device)

    def forward(self, tokens, n_context):
        logits = self.to_logits(self.body, self.embed(tokens)) + self.b_U
        return torch.cat([logits[:, : 2 * n_context : 2], logits[:, 2 * n_context :]], dim=1)


def installed_twins(ours, n_tokens):
    lens = f"TransformerLens {transformer_lens_version()}"
    # Both activations are one function. The first is GPT-2's default, and the second is faster.
    twins = {
        f"Hugging Face {transformers.__version__}, {name}": hugging_face(ours, n_tokens, name)
        for name in ("gelu_new", "gelu_pytorch_tanh")
    }
    if int(transformer_lens_version()[0]) < 4:
        return twins | {f"{lens}, HookedTransformer": _hooked_transformer(ours, n_tokens)}
    return twins | {f"{lens}, native": _native(ours, n_tokens)}


def transformer_lens_version():
    from importlib.metadata import version

    return version("transformer-lens")


def _lens_config(ours, n_tokens):
    names = ("n_layers", "d_model", "n_heads", "d_head", "d_mlp", "act_fn", "eps")
    sizes = {"n_ctx": n_tokens, "d_vocab": ours.task.y.width, "device": "cpu"}
    return {name: getattr(ours.cfg, name) for name in names} | sizes


@torch.no_grad()
def _hooked_transformer(ours, n_tokens):
    body = transformer_lens.HookedTransformer(_lens_config(ours, n_tokens))
    for part in ("blocks", "ln_final"):
        getattr(body, part).load_state_dict(getattr(ours, part).state_dict(), strict=False)
    body.W_U.copy_(ours.unembed.W_U)
    body.W_pos[: len(ours.W_pos)] = ours.W_pos
    return Twin(ours, body, lambda body, x: body(x + body.W_pos, start_at_layer=0))


@torch.no_grad()
def _native(ours, n_tokens):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_native(_lens_config(ours, n_tokens), device="cpu")
    model = bridge.original_model
    for theirs, block in zip(model.layers, ours.blocks, strict=True):
        for name, (weight, bias) in _linear_maps(block).items():
            layer = getattr(theirs.mlp if name.startswith("fc_") else theirs.attn, name)
            _set(layer, weight.T, bias)
        _set(theirs.ln1, block.ln1.w, block.ln1.b)
        _set(theirs.ln2, block.ln2.w, block.ln2.b)
    _set(model.ln_out, ours.ln_final.w, ours.ln_final.b)
    model.head.weight.copy_(ours.unembed.W_U.T)
    model.pos.weight[: len(ours.W_pos)] = ours.W_pos
    return Twin(ours, model, lambda body, x: body(inputs_embeds=x))


@torch.no_grad()
def hugging_face(ours, n_tokens, activation):
    cfg = ours.cfg
    config = transformers.GPT2Config(
        vocab_size=ours.task.y.width,
        n_positions=n_tokens,
        n_embd=cfg.d_model,
        n_layer=cfg.n_layers,
        n_head=cfg.n_heads,
        n_inner=cfg.d_mlp,
        activation_function=activation,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
    body = transformers.GPT2LMHeadModel(config)
    for theirs, block in zip(body.transformer.h, ours.blocks, strict=True):
        maps = _linear_maps(block)
        _set(theirs.attn.c_attn, *(torch.cat([maps[n][i] for n in "qkv"], -1) for i in (0, 1)))
        _set(theirs.attn.c_proj, *maps["o"])
        _set(theirs.mlp.c_fc, *maps["fc_in"])
        _set(theirs.mlp.c_proj, *maps["fc_out"])
        _set(theirs.ln_1, block.ln1.w, block.ln1.b)
        _set(theirs.ln_2, block.ln2.w, block.ln2.b)
    _set(body.transformer.ln_f, ours.ln_final.w, ours.ln_final.b)
    body.lm_head.weight.copy_(ours.unembed.W_U.T)
    body.transformer.wpe.weight[: len(ours.W_pos)] = ours.W_pos
    return Twin(ours, body, lambda body, x: body(inputs_embeds=x).logits)


def _linear_maps(block):
    """Each as an `[in, out]` weight and a bias."""
    attn, mlp = block.attn, block.mlp
    by_head = {"q": (attn.W_Q, attn.b_Q), "k": (attn.W_K, attn.b_K), "v": (attn.W_V, attn.b_V)}
    return {
        **{name: (w.transpose(0, 1).flatten(1), b.flatten()) for name, (w, b) in by_head.items()},
        "o": (attn.W_O.flatten(0, 1), attn.b_O),
        "fc_in": (mlp.W_in, mlp.b_in),
        "fc_out": (mlp.W_out, mlp.b_out),
    }


def _set(layer, weight, bias):
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)
