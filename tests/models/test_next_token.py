"""The next-token model, and other people's token models."""

import pytest
import torch
from torch import nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

import factorlens as fl
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.runner import Runner
from factorlens.models.nn.lens import HookedRootModule
from helpers import noise_like, regression, scrambled, tiny

TASK = fl.make_task("mess3", n_context=5)
QUIET = {"progress": False, "batch_size": 32}
each_kind_of_positions = pytest.mark.parametrize("positions", ["learned", "rotary", "none"])


@each_kind_of_positions
def test_it_reads_plain_tokens_causally(positions, tmp_path):
    model, episodes = (
        scrambled(tiny("next_token", TASK, positions=positions)),
        TASK.sample(8, seed=0),
    )
    logits, cache = model.run_with_cache(episodes)
    assert logits.shape == (8, 6, 3)
    assert cache["pattern", 1].triu(1).eq(0).all()
    torch.testing.assert_close(model(episodes.x[:, :3]), logits[:, :3])
    model.save(tmp_path)
    torch.testing.assert_close(fl.load(tmp_path)(episodes.x), logits)


@each_kind_of_positions
def test_one_layer_tells_orders_apart_only_with_positions(positions):
    model = tiny("next_token", TASK, positions=positions, n_layers=1, attn_only=True)
    first, second = model(torch.tensor([[0, 1, 2], [1, 0, 2]]))[:, -1]
    assert torch.allclose(first, second, atol=1e-5) == (positions == "none")
    assert not any("mlp" in name for name in model.hook_dict)


def test_rotary_positions_are_llamas():
    model = tiny("next_token", TASK, positions="rotary")
    cache = model.run_with_cache(TASK.sample(2, n_context=40, seed=0))[1]
    q, k = (cache[name, 0].transpose(1, 2) for name in "qk")
    rotary = modeling_llama.LlamaRotaryEmbedding(LlamaConfig(hidden_size=16, num_attention_heads=2))
    turned = modeling_llama.apply_rotary_pos_emb(q, k, *rotary(q, torch.arange(41)[None]))
    for name, expected in zip(("rot_q", "rot_k"), turned, strict=True):
        torch.testing.assert_close(cache[name, 0].transpose(1, 2), expected)


@each_kind_of_positions
@pytest.mark.parametrize("role", ["query", "last_example"])
def test_the_short_path_gives_the_whole_passs_answers(positions, role):
    model = scrambled(tiny("next_token", TASK, positions=positions))
    episodes = TASK.sample(8, n_context=4, n_query=2, seed=0)
    site = fl.Site("blocks.0.hook_resid_post", role)
    with borrowed(model):
        short, whole = (
            Runner(model, TASK, model.prepare(episodes), edit=[site] * each, read=[site])
            for each in (True, False)
        )
        assert short._shortcut.skips_context(site) == (role == "query")
        noise = noise_like(short.vectors(site))
        torch.testing.assert_close(short.patched(site, noise), whole.patched(site, noise))


def test_what_it_cannot_take_is_refused():
    with pytest.raises(ValueError, match="no SequenceTask"):
        fl.make_model("next_token", regression())
    with pytest.raises(ValueError, match="even"):
        tiny("next_token", TASK, positions="rotary", d_head=3)
    model = tiny("next_token", TASK)
    with pytest.raises(ValueError, match="too long"):
        model(TASK.sample(2, n_query=2))
    with pytest.raises(ValueError, match="label 3"):
        model(torch.tensor([[3]]))


def bridge(d_vocab=3):
    sizes = {"n_layers": 1, "d_model": 16, "n_heads": 2, "d_head": 8, "d_mlp": 32, "n_ctx": 6}
    return TransformerBridge.boot_native(TransformerBridgeConfig(**sizes, d_vocab=d_vocab, seed=0))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_training_takes_every_position_past_the_last_tokens_answer(is_wrapped):
    model = fl.wrap(bridge(), TASK) if is_wrapped else tiny("next_token", TASK, n_layers=1)
    first, options = model.fingerprint(), {"n_episodes": 256, "context_lengths": [0]}
    run = fl.train(model, TASK, steps=150, lr=0.01, keep=[], **QUIET)
    assert run.model is model
    assert run.snapshots[0].fingerprint() == first != model.fingerprint()
    assert run.snapshots[150].fingerprint() == model.fingerprint()
    before, after = (fl.evaluate(each, TASK, **options) for each in (run.snapshots[0], model))
    assert after.score < after.context_free / 2 < before.score
    assert after.to_frame().query("control == 'model'")["score"].max() < 0.03


class Bigrams(HookedRootModule):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(3, 3))
        self.dropout, self.hook_logits = nn.Dropout(0.5), HookPoint()
        self.setup()

    def forward(self, tokens):
        return self.hook_logits(self.dropout(self.table[tokens]))


def test_a_wrapped_run_has_dropout_and_resumes_exactly(tmp_path):
    def new(dropout=0.5):
        model = fl.wrap(Bigrams(), TASK, untrained=lambda seed: Bigrams())
        model.model.table.data.fill_(1)
        model.model.dropout.p = dropout
        return model

    def interrupt(progress):
        assert not progress.model.model.dropout.training
        if progress.step == 5:
            raise KeyboardInterrupt

    options = {"steps": 8, "checkpoint_every": 2, "keep": 4, **QUIET}
    model, state = new(), torch.get_rng_state()
    whole = fl.train(model, TASK, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert fl.train(new(0), TASK, **options).model.fingerprint() != model.fingerprint()
    with pytest.raises(KeyboardInterrupt):
        fl.train(new(), TASK, out=tmp_path, callbacks=[interrupt], **options)
    resumed = fl.train(new(), TASK, out=tmp_path, **options)
    assert resumed.model.fingerprint() == model.fingerprint()
    assert resumed.snapshots[4].fingerprint() == whole.snapshots[4].fingerprint()
    assert "wrapped, 8 of 8" in repr(resumed)
    with pytest.raises(ValueError, match="same call of train"):
        fl.load(tmp_path)


def test_a_token_model_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="predicts 4 tokens"):
        fl.wrap(bridge(d_vocab=4), TASK)
    with pytest.raises(ValueError, match="n_context=5 or less"):
        fl.evaluate(fl.wrap(bridge(), TASK), TASK, n_context=6, context_lengths=[])
    rrxor = fl.make_task("rrxor")
    with pytest.raises(ValueError, match="predicts 3 tokens"):
        fl.evaluate(fl.wrap(Bigrams(), rrxor), rrxor)
    for options, message in [
        ({"keep": 1}, "untrained="),
        ({"compile": True}, "cannot be compiled"),
        ({"optimizer": "muon"}, "adamw"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.train(fl.wrap(Bigrams(), TASK), TASK, steps=2, **options)
