"""Training someone else's model, against a plain torch loop on the plain model."""

import copy

import pytest
import torch
from outsiders import bridge_to, hugging_face_model, language_model, needs_bridge, seeded, state_of
from torch import nn

import factorlens as fl
from factorlens.models.nn.lens import HookedRootModule
from factorlens.training.loop import orthogonalise
from factorlens.training.wrapped import WrappedWeights

TASK = fl.make_task("mess3", n_context=7)
EPISODES = TASK.sample(8, n_query=1, seed=0)
LR, DECAY, STEPS = 0.01, 0.1, 3
OPTIONS = {
    **{"episodes": EPISODES, "batch_size": 8, "steps": STEPS, "optimizer": "adamw", "lr": LR},
    **{"weight_decay": DECAY, "betas": (0.9, 0.98), "clip_norm": 1.0, "schedule": "constant"},
    **{"precision": "fp32", "progress": False},
}
_NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_SMALL = {"intermediate_size": 32}
FAMILIES = {
    "gpt2": _NO_DROPOUT,
    "gpt_neox": {},
    "llama": {"tie_word_embeddings": True},
    "phi3": {**_SMALL, "pad_token_id": None, "num_key_value_heads": 1},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0},
    "bloom": {},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 1},
    "gpt_bigcode": _NO_DROPOUT,
    "codegen": {"rotary_dim": 4, "num_attention_heads": 4},
    "mpt": {},
    "gptj": {"rotary_dim": 4},
    "phi": _SMALL,
}
pytestmark = pytest.mark.slow


def plain_model(kind):
    needs_bridge()
    return hugging_face_model(kind, vocab_size=3, **FAMILIES[kind])


def wrapped(kind, folder):
    return fl.wrap(bridge_to(plain_model(kind), folder), TASK)


def test_a_bridge_and_its_snapshots_have_the_hooks_of_training(tmp_path):
    def supply(value, hook):
        assert hook.name == "blocks.0.hook_resid_post"
        return value + hook.episodes.x[..., None] * torch.arange(value.shape[-1])

    model, hooks = wrapped("gpt2", tmp_path), [("blocks.0.hook_resid_post", supply)]
    run = fl.train(model, TASK, hooks=hooks, keep=STEPS, **OPTIONS)
    torch.testing.assert_close(run.snapshots[STEPS](EPISODES), run.model(EPISODES))
    assert not torch.allclose(run.with_hooks([]).model(EPISODES), model(EPISODES))


def logits(model):
    output = model(EPISODES.x)
    return getattr(output, "logits", output)


def train_by_hand(model, steps=STEPS):
    trained = [p for p in model.parameters() if p.requires_grad]
    adam = torch.optim.AdamW(trained, LR, (0.9, 0.98), weight_decay=DECAY, foreach=False)
    losses = []
    for _ in range(steps):
        adam.zero_grad()
        losses.append(TASK.loss(logits(model), EPISODES))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
    return [loss.item() for loss in losses]


def exported(bridge, kind):
    """A plain model with the weights that the one inside the bridge has under its own names."""
    plain, state = plain_model(kind), bridge.original_model.state_dict()
    state = {name.replace("._original_component", ""): value for name, value in state.items()}
    plain.load_state_dict({name: state[name] for name in plain.state_dict()})
    return plain


def assert_alike(first, second):
    # Not the weights: Adam blows up rounding where the gradient is zero, as for a key's bias.
    torch.testing.assert_close(logits(first), logits(second), atol=1e-4, rtol=1e-4)


def stop_at(step):
    def stop(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize("kind", FAMILIES)
def test_steps_are_those_of_a_plain_loop_and_reach_the_hugging_face_model(kind, tmp_path):
    model, plain, state = wrapped(kind, tmp_path), plain_model(kind), torch.get_rng_state()
    run = fl.train(model, TASK, **OPTIONS)
    assert torch.equal(state, torch.get_rng_state())
    assert list(run.history["loss"]) == pytest.approx(train_by_hand(plain), abs=1e-4)
    assert (logits(plain) - logits(plain_model(kind))).abs().max() > 0.05
    for trained in (model.model, model.model.original_model, exported(model.model, kind)):
        assert_alike(trained, plain)


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi3", "bloom"])
def test_a_resumed_run_and_its_snapshots_have_the_same_weights(kind, is_moved, tmp_path):
    def new():
        model = wrapped(kind, tmp_path / "model")
        if is_moved:  # as to a GPU, which ends the sharing of memory
            model.model.to(torch.float64, print_details=False).to(
                torch.float32, print_details=False
            )
        return model

    options, plain = {**OPTIONS, "out": tmp_path / "run", "keep": 1}, plain_model(kind)
    with pytest.raises(KeyboardInterrupt):
        fl.train(new(), TASK, callbacks=[stop_at(2)], checkpoint_every=1, **options)
    resumed, reopened = fl.train(new(), TASK, **options), fl.train(new(), TASK, **options)
    train_by_hand(plain)
    for model in (resumed.model, reopened.model, reopened.snapshots[STEPS]):
        assert_alike(model.model, plain)
        assert_alike(exported(model.model, kind), plain)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama"])
def test_frozen_parts_stay_and_their_neighbours_move(kind, optimizer, tmp_path):
    model = wrapped(kind, tmp_path)
    attention, embed = model.model.blocks[0].attn, model.model.embed
    weights = [attention.q.weight, attention.k.weight, attention.v.weight, embed.weight]
    before = [each.detach().clone() for each in weights]
    for frozen in weights[1::2]:
        frozen.requires_grad_(False)
    fl.train(model, TASK, **{**OPTIONS, "optimizer": optimizer})
    moved = [float((new != old).float().mean()) for new, old in zip(weights, before, strict=True)]
    assert moved == [1, 0, 1, 0]
    assert_alike(exported(model.model, kind), model.model)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi3", "opt"])
def test_muon_moves_each_matrix_of_a_block_along_its_own_gradient(kind, tmp_path):
    def matrices(model):
        attention = model.model.blocks[1].attn
        return [getattr(attention, name).weight for name in "qkvo"]

    model, twin = wrapped(kind, tmp_path), wrapped(kind, tmp_path)
    fl.train(model, TASK, **{**OPTIONS, "optimizer": "muon", "steps": 1})
    gradients = torch.autograd.grad(TASK.loss(logits(twin.model), EPISODES), matrices(twin))
    for new, old, gradient in zip(matrices(model), matrices(twin), gradients, strict=True):
        step = 0.2 * max(old.shape) ** 0.5 * orthogonalise(gradient[None])[0]
        torch.testing.assert_close(new, old * (1 - LR * DECAY) - LR * step, atol=1e-5, rtol=0)


_RATES = {"attn_pdrop": 0.1, "resid_pdrop": 0.2, "embd_pdrop": 0.3, "attention_dropout": 0.4}


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi3", "llama", "gpt_bigcode", "codegen"])
def test_dropout_falls_where_it_does_in_the_plain_model(kind, tmp_path):
    needs_bridge()
    plain = hugging_face_model(kind, vocab_size=3, **FAMILIES[kind] | _RATES)
    model = fl.wrap(bridge_to(plain, tmp_path), TASK)
    without, state = logits(plain), state_of(model.model)
    with WrappedWeights(model).stepping(seed=0, step=0):
        dropped, expected = seeded(logits, model.model), seeded(logits, plain.train())
    torch.testing.assert_close(dropped, expected, atol=1e-5, rtol=0)
    assert (dropped - without).abs().max() > 0.01
    assert state_of(model.model) == state
    torch.testing.assert_close(logits(model.model), without, atol=1e-5, rtol=0)


def test_a_frozen_fused_layer_is_not_trained_through_its_pieces(tmp_path):
    model = wrapped("gpt2", tmp_path)
    model.model.original_model.transformer.h[0].attn.c_attn.weight.requires_grad_(False)
    with pytest.raises(ValueError, match="c_attn is frozen"):
        fl.train(model, TASK, **OPTIONS)


@pytest.mark.parametrize("options", [{}, {"n_key_value_heads": 1, "gated_mlp": True}])
def test_a_hooked_transformer_trains_as_in_a_plain_loop(options):
    model, plain = (language_model("hooked_transformer", None, d_vocab=3, **options) for _ in "ab")
    fl.train(fl.wrap(model, TASK), TASK, **OPTIONS)
    train_by_hand(plain)
    assert_alike(model, plain)


class Tables(HookedRootModule):
    def __init__(self, layout):
        super().__init__()
        self.first = nn.Parameter(layout(torch.randn(6, 6))[:3])
        self.second = nn.Parameter(torch.randn(3, self.first.shape[1]).T)
        self.setup()

    def forward(self, tokens):
        return self.first[tokens] @ self.second


@pytest.mark.parametrize("layout", [torch.clone, torch.t, lambda matrix: matrix[:, ::2]])
def test_any_layout_in_memory_trains_and_resumes(layout, tmp_path):
    model, plain = seeded(Tables, layout), seeded(Tables, layout)
    options = {**OPTIONS, "out": tmp_path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        fl.train(fl.wrap(copy.deepcopy(model), TASK), TASK, callbacks=[stop_at(2)], **options)
    fl.train(fl.wrap(model, TASK), TASK, **options)
    train_by_hand(plain)
    assert_alike(model, plain)


def test_offloaded_weights_are_refused():
    model = seeded(Tables, torch.clone)
    model.second = nn.Parameter(model.second.to("meta"))
    with pytest.raises(ValueError, match="offloaded"):
        fl.train(fl.wrap(model, TASK), TASK, **OPTIONS)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "phi3"])
def test_a_bridge_with_folded_weights_trains_as_in_a_plain_loop(kind, tmp_path):
    model, twin = wrapped(kind, tmp_path), wrapped(kind, tmp_path)
    for each in (model, twin):
        each.model.enable_compatibility_mode(disable_warnings=True)
    twin.model.unembed.original_component.bias.requires_grad_(False)  # the model itself has none
    fl.train(model, TASK, **OPTIONS)
    train_by_hand(twin.model)
    assert_alike(model.model, twin.model)
