"""The short path against the general one, which a hook that changes nothing enforces."""

from contextlib import contextmanager

import pytest
import torch

import factorlens as fl
from factorlens.analysis.engine.hooks import borrowed
from helpers import KINDS, classification, noise_like, pairs_by_site, regression, scrambled, tiny

TASK = regression()
ROWS = torch.tensor([5, 0, 3, 3])


@contextmanager
def general_path(model):
    with model.hooks([("hook_embed", lambda value, hook: None)]):
        yield


def every_site(model, episodes):
    sites = []
    for name in model.hook_dict:
        if not name.endswith(("hook_pattern", "hook_attn_scores")):
            for position in (None, -1, 0, *(["y"] if name.startswith("blocks.") else [])):
                sites.append(model.locate(fl.Site(name, position), episodes).site)
        if name.endswith("hook_z"):
            sites.append(model.locate(fl.Site(name, head=1), episodes).site)
    return list(dict.fromkeys(sites))


def outputs_and_gradients(model, drawn, sites):
    found = {}
    with borrowed(model):
        for site, pairs in pairs_by_site(model, drawn, sites).items():
            vectors = pairs.source[ROWS].requires_grad_()
            with torch.enable_grad():
                outputs = pairs.run(vectors, ROWS)
                found[site] = outputs, *torch.autograd.grad(outputs, vectors, noise_like(outputs))
    return found


def assert_paths_agree(model, drawn, sites):
    """Returns the sites at which the context is not computed again."""
    shortcut = model.prepare(drawn.base).shortcut(sites)
    served = dict(shortcut.sites)
    with borrowed(model):
        shortcut.verify(shortcut.record(drawn.base, torch.arange(len(drawn.base))))
    assert shortcut.sites == served
    short = outputs_and_gradients(model, drawn, sites)
    with general_path(model):
        assert model.prepare(drawn.base).shortcut(sites) is None
        general = outputs_and_gradients(model, drawn, list(served))
    for site in served:
        torch.testing.assert_close(short[site], general[site], atol=1e-4, rtol=0, msg=str(site))
    return [site for site in served if shortcut.skips_context(site)]


@pytest.mark.parametrize("n_query", [1, 3])
@pytest.mark.parametrize("kind", [*KINDS, "known_decoder"])
def test_outputs_and_gradients_agree_at_every_site(kind, n_query):
    model = scrambled(tiny(kind, n_layers=3))
    drawn = TASK.counterfactuals(6, "w", n_query=n_query, seed=0)
    shortest = assert_paths_agree(model, drawn, every_site(model, drawn.base))
    usual = [model.locate(site, drawn.base).site for site in model.default_sites()]
    read_by_the_context = 0 if kind in ("implicit", "gpt2") else 1
    assert [site for site in usual if site in shortest] == usual[read_by_the_context:]
    assert not [site for site in shortest if site.position == 0 and site.layer is not None]


@pytest.mark.parametrize("mode", ["zero", "identity"])
@pytest.mark.parametrize("kind", KINDS)
def test_they_agree_while_attention_is_ablated(kind, mode):
    model, drawn = scrambled(tiny(kind)), TASK.counterfactuals(6, "w", n_query=2, seed=0)
    with model.ablate_attention(mode):
        sites = [model.locate(site, drawn.base).site for site in model.default_sites()]
        assert len(assert_paths_agree(model, drawn, sites)) == len(sites)


def test_they_agree_without_softmax_and_with_no_context():
    task = classification(items="one_hot")
    for model, n_context in (
        (fl.make_model("constructed", task), 5),
        (scrambled(tiny("gpt2", task, attn_only=True)), 0),
    ):
        drawn = task.counterfactuals(6, "factor", n_context=n_context, n_query=2, seed=0)
        sites = [fl.Site(site.hook, "query") for site in model.default_sites()]
        assert assert_paths_agree(model, drawn, sites) == (sites if n_context else [])


@pytest.mark.parametrize("kind", ["gpt2", "explicit_transformer"])
@pytest.mark.parametrize(
    "analyse",
    [
        # At higher ranks a turn within the subspace has no gradient, and Adam amplifies rounding.
        lambda model: fl.das(model, TASK, "w[0]", rank=1, steps=5, n_episodes=600),
        lambda model: fl.patch(model, TASK, n_sources=2, n_episodes=600),
        lambda model: fl.patch(model, TASK, "mean", position=-1, n_episodes=64),
        lambda model: fl.patch(model, TASK, "zero", n_episodes=64),
        lambda model: fl.steer(model, TASK, "w[0]", 1.0, n_episodes=600),
    ],
    ids=["das", "task vectors", "ablation", "ablation of every token", "steer"],
)
def test_analyses_give_the_same_table(kind, analyse):
    model = scrambled(tiny(kind))
    short = analyse(model).to_frame()["score"].tolist()
    with general_path(model):
        assert short == pytest.approx(analyse(model).to_frame()["score"].tolist(), abs=1e-4)


def test_the_context_is_computed_once_however_many_steps_there_are(monkeypatch):
    model, tokens_seen = tiny("gpt2"), []
    block = type(model.blocks[0])

    def counting(self, resid, *arguments, forward=block.forward, **options):
        tokens_seen.append(resid.shape[1])
        return forward(self, resid, *arguments, **options)

    def whole_passes(steps):
        tokens_seen.clear()
        fl.das(model, TASK, "w", rank=[1, 2], steps=steps, n_episodes=64, controls=["null"])
        return sum(n > 1 for n in tokens_seen)

    monkeypatch.setattr(block, "forward", counting)
    few = whole_passes(1)
    assert whole_passes(6) == few
    monkeypatch.setattr("factorlens.models.passes.free_memory", lambda device: 0)
    assert whole_passes(6) > few


def test_a_users_hook_after_the_site_sees_every_token():
    model, widths = tiny("gpt2"), set()
    with model.hooks([("blocks.1.hook_mlp_out", lambda value, hook: widths.add(value.shape[1]))]):
        fl.das(model, TASK, "w", sites="blocks.0.hook_resid_post", steps=2, n_episodes=32)
    assert widths == {2 * 6 + 1}


class SilentAtFirstToken(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * (torch.arange(x.shape[1]) > 0)[:, None]


def splice(model):
    for block in model.blocks:
        block.mlp = SilentAtFirstToken(block.mlp)
    model.setup()


def subclass(model):
    class Doubled(type(model)):
        def forward(self, *inputs, **options):
            return 2 * super().forward(*inputs, **options)

    model.__class__ = Doubled


def replace_a_method(model):
    model.predict = lambda episodes, own=model.predict: 2 * own(episodes)


def replace_an_activation(model):
    model.blocks[1].mlp.act_fn = lambda x: x - x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    "change",
    [
        splice,
        subclass,
        replace_a_method,
        replace_an_activation,
        lambda model: model.blocks.pop(1),
        lambda model: setattr(model.blocks[1].attn, "ablation", "zero"),
    ],
)
def test_a_model_that_the_user_has_changed_gives_its_own_answers(change):
    model = scrambled(tiny("implicit", n_layers=3))
    change(model)

    def found():
        options = {"sites": "blocks.0.hook_resid_post", "position": "query", "n_episodes": 32}
        return fl.patch(model, TASK, "mean", **options).to_frame()["score"].tolist()

    usual = found()
    with model.hooks([("ln_final.hook_scale", lambda value, hook: None)]):  # no token is skipped
        assert usual == pytest.approx(found(), abs=1e-4)


@pytest.mark.parametrize("rank", [2, "boundless"])
def test_das_and_probes_run_under_a_users_autocast(rank):
    task = classification()
    model, few = scrambled(tiny("gpt2", task)), {"n_episodes": 256, "controls": False}

    def scores():
        swapped = fl.das(model, task, "factor", rank=rank, steps=2, **few)
        return swapped.raw, fl.probe(model, task, "factor_0", **few).score

    with torch.autocast("cpu", torch.bfloat16):
        rounded = scores()
    assert rounded == pytest.approx(scores(), abs=0.1)
