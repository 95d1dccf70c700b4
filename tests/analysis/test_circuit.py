"""Circuits, against hooks that are set by hand."""

import letters
import lookup
import pytest
import torch

import factorlens as fl
from factorlens.analysis.circuit import _pairs
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.head_patching import find_wiring
from helpers import regression, scrambled, tiny

Z = [f"blocks.{layer}.attn.hook_z" for layer in range(2)]


@pytest.fixture(scope="module")
def model():
    return lookup.trained()


@pytest.fixture(scope="module")
def found(model):
    return fl.circuit(model, model.task, "table")


def accuracy_without(model, heads):
    episodes = model.task.sample(512, seed=0)

    def silence(head, z, hook):
        z[:, :, head] = z[:, :, head].mean(0)

    hooks = [(Z[layer], lambda z, hook, head=head: silence(head, z, hook)) for layer, head in heads]
    with torch.no_grad():
        return model.task.score(model.run_with_hooks(episodes, fwd_hooks=hooks), episodes).mean()


def test_it_has_the_previous_token_head_and_its_edges_to_redundant_induction_heads(model, found):
    heads = found.heads.query("in_circuit")
    previous = heads.query("label == 'previous token'")[["layer", "head"]].to_numpy().tolist()
    induction = heads.query("label == 'induction'")[["layer", "head"]].to_numpy().tolist()
    assert len(previous) == 1
    assert len(heads) == len(induction) + 1 < len(found.heads)
    assert sum(accuracy_without(model, [each]) > 0.8 for each in induction) >= 2
    assert accuracy_without(model, induction) < 0.5 > accuracy_without(model, previous)

    edges = found.edges[["sender", "receiver", "channel", "role"]].to_numpy().tolist()
    assert sorted(edges) == [[f"0.{previous[0][1]}", f"1.{h}", "key", "y"] for _, h in induction]
    assert found.interval[0] > 0.9
    assert found.controls["without"] < 0.1 < found.controls["random"] < 0.6
    assert found.heads["effect"].sum() == pytest.approx(1, abs=0.1)


def test_its_figures_are_those_of_plain_hooks(model, found):
    base, _, target = _pairs(Plan(model.task, "test", 8, 256, 0).scoring(), "table")
    with torch.no_grad():
        (before, theirs), (after, ours) = (model.run_with_cache(each) for each in (base, target))

    def kept(hooks, n=256):
        with torch.no_grad():
            patched = model.run_with_hooks(target, fwd_hooks=hooks)
        new, old, wanted = (each[:n, -1].softmax(-1) for each in (patched, before, after))
        return float(1 - (new - wanted).square().sum() / (old - wanted).square().sum())

    def outside(z, hook):
        for head in range(4):
            if fl.Site(hook.name, head=head) not in found.sites:
                z[:, :, head] = theirs[hook.name][:, :, head]

    assert found.score == pytest.approx(kept([(name, outside) for name in Z]), abs=1e-4)

    edge = found.edges.iloc[0]
    sender, receiver = (int(each[2]) for each in (edge["sender"], edge["receiver"]))
    change = (theirs[Z[0]] - ours[Z[0]])[:, :, sender] @ model.blocks[0].attn.W_O[sender]
    change[:, 0::2] = 0  # all but the labels' tokens
    block = model.blocks[1]
    keys = block.ln1(ours["blocks.1.hook_resid_pre"] + change) @ block.attn.W_K[receiver]

    def read(k, hook):
        k[:, :, receiver] = keys + block.attn.b_K[receiver]

    assert edge["effect"] == pytest.approx(
        1 - kept([("blocks.1.attn.hook_k", read)], 128), abs=1e-3
    )


def test_an_untrained_model_has_no_circuit(tmp_path):
    model = lookup.untrained()
    found = fl.circuit(model, model.task, "table", n_episodes=128)
    assert not found.sites
    assert found.edges.empty
    assert "No circuit" in repr(found)
    found.plot()
    found.save(tmp_path)
    assert repr(fl.load(tmp_path)) == repr(found)


def test_it_is_drawn_and_saved(found, tmp_path):
    assert {text.get_text() for text in found.plot().texts} >= {
        f"{s.layer}.{s.head}" for s in found.sites
    }
    found.save(tmp_path)
    loaded = fl.load(tmp_path)
    assert (repr(loaded), loaded.sites) == (repr(found), found.sites)
    assert loaded.heads.equals(found.heads)


@pytest.mark.parametrize("kind", ["lstm", "kernel_smoother"])
def test_a_model_without_attention_is_refused(kind):
    model = tiny("lstm") if kind == "lstm" else fl.hand_built(kind).model
    with pytest.raises(ValueError, match="no attention heads"):
        fl.circuit(model, model.task, "w")


def test_without_a_norm_or_a_softmax_it_finds_the_constructions_edges():
    task = fl.make_task(
        "hidden_factor", factor_sizes=(3, 3), items="one_hot", n_context=8, held_out=0
    )
    found = fl.circuit(fl.make_model("constructed", task), task, "factor", n_episodes=128)
    assert found.score > 0.85
    # Layer 0 copies each factor to the labels' tokens, where its head of layer 1 reads it.
    edges = found.edges[found.edges["receiver"].str.startswith("1.")]
    assert len(edges)
    assert (edges["sender"].str[2] == edges["receiver"].str[2]).all()


@pytest.mark.slow
def test_a_language_model_whose_prompts_differ_in_length():
    task = letters.task_of("one", "long", "capital")
    model = fl.wrap(letters.boot(), task, template=letters.TEMPLATE)
    found = fl.circuit(model, task, "relation", n_episodes=64)
    assert found._why_no_edges is None
    assert found.score > 0.7 > 0.3 > found.controls["without"]
    assert found.score > found.controls["random"] or len(found.sites) == len(found.heads)


def test_the_wiring_is_that_of_the_weights():
    model = scrambled(tiny("gpt2", regression()))
    with borrowed(model):
        wiring = find_wiring(model, Plan(model.task, "test", 6, 2, 0), Z)[Z[1]]
    block = model.blocks[1]
    torch.testing.assert_close(wiring.writes, block.attn.W_O, atol=1e-4, rtol=0)
    keys = block.ln1.w[:, None] * block.attn.W_K
    torch.testing.assert_close(
        wiring.reads["key"], (keys - keys.mean(1, keepdim=True)).mT, atol=1e-3, rtol=0
    )


def test_one_component_of_the_latent_has_the_same_heads(model, found):
    part = fl.circuit(model, model.task, "table[0]", n_episodes=32, n_edges=0)
    assert len(part.sites) > 1
    assert set(part.sites) <= set(found.sites)
    assert part.heads.query("in_circuit")["effect"].min() > 0


class LastIsBest(fl.Task):
    latents = {"mean": fl.Continuous(), "junk": fl.Categorical(4)}  # noqa: RUF012
    x, y, n_context = fl.Continuous(), fl.Continuous(), 4

    def sample_latents(self, batch, draw):
        return {"mean": draw.normal(batch), "junk": draw.integers(4, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape)

    def g(self, x, latents):
        return latents["mean"][:, None].expand_as(x)

    def sample_outputs(self, x, latents, draw):
        noise = torch.where(torch.arange(x.shape[1]) < 3, 2.0, 0.1)
        return self.g(x, latents) + draw.normal(*x.shape) * noise


@pytest.mark.slow
def test_a_new_order_does_not_pass_for_a_response(found):
    model = fl.make_model("gpt2", task := LastIsBest(), n_layers=1, d_model=32)
    fl.train(model, task, steps=150, optimizer="muon", lr=0.01, batch_size=64, progress=False)
    assert "do not follow" in repr(fl.circuit(model, task, "junk", n_episodes=64))
    assert "do not follow" in repr(fl.routes(model, task, "junk", n_episodes=64))
    real = fl.circuit(model, task, "mean", n_episodes=64)
    assert (real.reordered, found.reordered, real.score > 0.7) == (False, True, True)


def test_uniform_attention_earns_no_label():
    task = fl.make_task("rrxor")
    heads = fl.circuit(fl.make_model("next_token", task), task, "belief", n_episodes=32).heads
    assert heads[["induction", "previous_token"]].abs().max().max() < 0.1
