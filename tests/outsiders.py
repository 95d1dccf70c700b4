"""Tiny random models of the kinds that users wrap. None needs the network."""

from types import SimpleNamespace

import pytest
import torch
import transformer_lens
from torch import nn

import factorlens as fl
from factorlens.models.nn.lens import HookedRootModule, HookPoint
from helpers import scrambled

# With the tokenizer below, a form's first token is its own, and most have several.
VERBS = [
    ("go", "went", "trundling"),
    ("be", "was", "existing"),
    ("understand", "knew", "comprehending"),
    ("quiz", "asked", "interrogating"),
    ("zigzag", "veered", "lurching"),
    ("hop", "jumped", "skipping"),
    ("mix", "fused", "joining"),
    ("run", "dashed", "pacing"),
]
TEMPLATE = " {x}: {y}\n"
BOS = "<|endoftext|>"
TOKENS = sorted({form[:2] for forms in VERBS for form in forms})
TOKEN_LISTS = {
    name: list(zip(TOKENS, TOKENS[n:] + TOKENS[:n], strict=True))
    for n, name in enumerate(["first", "second"], 1)
}
"""Relations between words of one token each, so that ten examples make 43 tokens."""


def relation(**options):
    return fl.make_task("word_relation", **{"verbs": VERBS, "n_context": 3, **options})


class Regressor(HookedRootModule):
    """A user's own model: x and y take turns, and each token adds the mean of those so far."""

    def __init__(self, mixes=True):
        super().__init__()
        self.embed, self.dropout, self.out = nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1)
        self.blocks = nn.ModuleList([_Block(mixes), _Block(mixes)])
        self.setup()

    def forward(self, x, y):
        resid = self.dropout(self.embed(torch.stack([x, y.expand_as(x)], dim=2).flatten(1, 2)))
        for block in self.blocks:
            resid = block(resid)
        return self.out(resid)


class _Block(nn.Module):
    def __init__(self, hooks_attention):
        super().__init__()
        self.ln1, self.value = nn.LayerNorm(8), nn.Linear(8, 8)
        self.hook_attn_out = HookPoint() if hooks_attention else nn.Identity()
        self.hook_unused, self.hook_resid_post = HookPoint(), HookPoint()

    def forward(self, resid):
        counts = torch.arange(1, resid.shape[1] + 1)[:, None]
        mixed = self.value(self.ln1(resid)).cumsum(1) / counts
        return self.hook_resid_post(resid + self.hook_attn_out(mixed))


def seeded(build, *arguments, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build(*arguments, **options)


def make_tokenizer():
    """Byte-level BPE, as GPT-2's is. It merges a space with the two letters after it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pairs = sorted({form[:2] for forms in VERBS for form in forms} | {"ba", "ok"})
    merges = [("Ġ", letter) for letter in sorted({pair[0] for pair in pairs})]
    merges += [("Ġ" + pair[0], pair[1]) for pair in pairs]
    words = [BOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=BOS, eos_token=BOS)


def needs_hooked_transformer():
    if transformer_lens_version() >= 4:
        pytest.skip("TransformerLens 4 has no HookedTransformer; .ci/older-lens runs this")


def transformer_lens_version():
    from importlib.metadata import version

    return int(version("transformer-lens").split(".")[0])


_GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1}
_WIDE_HEADS = {**_GROUPED, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_WIDE_HEADS, **_WINDOWED, "query_pre_attn_scalar": 4}
# What sets each kind apart is made large enough to show, such as caps that the logits reach.
KINDS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 32, "rotary_pct": 0.5},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 12},
    "qwen2": _GROUPED,
    "qwen3": _WIDE_HEADS,
    "gemma": _WIDE_HEADS,
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.0},
    "gemma3_text": _GEMMA,
}


def hugging_face_model(kind, **options):
    """The same weights at each call."""
    import transformers

    sizes = {
        "vocab_size": len(make_tokenizer()),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | KINDS.get(kind, {}) | options)
    build = transformers.AutoModelForCausalLM.from_config
    return scrambled(seeded(build, config, attn_implementation="eager")).eval()


def needs_bridge():
    if transformer_lens_version() < 3:
        pytest.skip("TransformerLens 2 has no TransformerBridge")
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge


def language_model(kind, folder, dtype=torch.float32, **options):
    """A `"hooked_transformer"`, or a bridge to one of `KINDS`, with these options in its config."""
    tokenizer = make_tokenizer()
    if kind == "hooked_transformer":
        needs_hooked_transformer()
        sizes = {"n_layers": 2, "d_model": 16, "d_head": 8, "n_ctx": 256, "d_vocab": len(tokenizer)}
        config = {**sizes, "act_fn": "gelu", "device": "cpu", "dtype": dtype, **options}
        model = seeded(transformer_lens.HookedTransformer, config)
        model.tokenizer = tokenizer
        return scrambled(model).eval()
    needs_bridge()
    return bridge_to(hugging_face_model(kind, **options), folder, dtype)


def bridge_to(plain, folder, dtype=torch.float32):
    """To a copy of a Hugging Face model."""
    boot = needs_bridge().boot_transformers
    plain.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    bridge = boot(str(folder), device="cpu", dtype=dtype).eval()
    with torch.no_grad():  # transformers may install hooks of its own at the first pass
        bridge(torch.tensor([[1, 2]]))
    return bridge


def saying_only_words(bridge):
    """Of `TOKENS`, as a trained model would. After a blank, an answer has to be generated on."""
    texts = [bridge.tokenizer.decode([n]) for n in range(bridge.cfg.d_vocab)]
    bridge.unembed.original_component.weight.data[[text[1:] not in TOKENS for text in texts]] = 0
    return bridge


def state_of(model):
    """All that an analysis has to leave as it was."""
    inner = model.original_model.modules() if hasattr(model, "original_model") else ()
    return [
        (
            module.training,
            "forward" in vars(module),
            list(module._forward_hooks),
            list(module._forward_pre_hooks),
            [
                (p.requires_grad, p.grad is None, p.data_ptr())
                for p in module._parameters.values()
                if p is not None
            ],
        )
        for module in (*model.modules(), *inner)
    ]


def inner_parts(plain, layer):
    """In a Hugging Face model: a block, its W_O, and the modules whose outputs it adds."""
    if plain.config.model_type == "gpt2":
        block = plain.transformer.h[layer]
        return block, block.attn.c_proj, block.attn.c_proj, block.mlp
    block = plain.base_model.layers[layer]
    if plain.config.model_type == "gpt_neox":
        return block, block.attention.dense, block.attention.dense, block.mlp
    if hasattr(block, "post_feedforward_layernorm"):
        norms = block.post_attention_layernorm, block.post_feedforward_layernorm
        return block, block.self_attn.o_proj, *norms
    return block, block.self_attn.o_proj, block.self_attn.o_proj, block.mlp


class Twin(HookedRootModule):
    """A Hugging Face model with hook points on plain torch hooks. It takes a bridge's prompts."""

    def __init__(self, plain, bridge):
        super().__init__()
        self.plain, self.tokenizer, self.blocks = plain, bridge.tokenizer, nn.ModuleList()
        self.cfg = SimpleNamespace(default_prepend_bos=bridge.cfg.default_prepend_bos)
        for layer in range(plain.config.num_hidden_layers):
            self.blocks.append(self._points(*inner_parts(plain, layer)))
        self.setup()

    def _points(self, block, output_weights, attention, mlp):
        points, by_head = nn.Module(), (self.plain.config.num_attention_heads, -1)
        points.attn = nn.Module()
        points.attn.hook_z = z = HookPoint()
        output_weights.register_forward_pre_hook(
            lambda _, x: z(x[0].unflatten(2, by_head)).flatten(2)
        )
        points.hook_resid_pre = pre = HookPoint()
        block.register_forward_pre_hook(lambda _, x: (pre(x[0]), *x[1:]))
        for name, module in (("attn_out", attention), ("mlp_out", mlp), ("resid_post", block)):
            points.add_module(f"hook_{name}", point := HookPoint())
            module.register_forward_hook(lambda _, x, output, point=point: point(output))
        return points

    def forward(self, tokens):
        return self.plain(tokens, use_cache=False).logits
