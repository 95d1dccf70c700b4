"""Task vectors and ablations, against closed forms and hooks written by hand."""

import pytest
import torch

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.patch import _in_groups
from helpers import Planted, PlantedRotate, Shift, regression, scrambled, tiny

FIRST = "blocks.0.hook_resid_post"


class Guessing(Planted):
    """Knows a + b only up to noise of unit variance, which differs between episodes."""

    def forward(self, input):
        noisy = {**input.latents, "a": input.latents["a"] + input.x_context[:, 1, 0]}
        return super().forward(fl.Episodes(**{**vars(input), "latents": noisy}))


def test_a_task_vector_carries_the_latents_to_another_query():
    task = Shift()
    result = fl.patch(Planted(task, ["a", "b"]), task, n_episodes=4096)
    assert result.score < 1e-9
    assert result.controls["ceiling"] < 1e-9
    # The difference of two independent sums a + b has variance 4, and one such sum has 2.
    assert result.controls["no_intervention"] == pytest.approx(4, rel=0.1)
    assert result.controls["null"] == pytest.approx(4, rel=0.1)
    assert result.controls["context_free"] == pytest.approx(2, rel=0.1)
    assert result.controls["untrained"] > 2


@pytest.mark.parametrize("n_sources", [1, 4, 16])
def test_averaging_divides_the_noise_by_the_number_of_sources(n_sources):
    task = Shift()
    model = Guessing(task, ["a", "b"])
    result = fl.patch(model, task, n_sources=n_sources, n_episodes=2048, controls=["ceiling"])
    assert result.score == pytest.approx(1 / n_sources, rel=0.15)
    assert result.controls["ceiling"] == pytest.approx(1, rel=0.15)


def test_episodes_share_sources_only_with_equal_latents():
    ids = torch.tensor([2, 0, 2, 2, 1, 0, 2, 2])
    assert _in_groups(ids, 2).tolist() == [2, 0, 2, 3, 1, 0, 3, 4]
    model, sizes = PlantedRotate(), []
    model.hook_bottleneck.add_hook(lambda value, hook: sizes.append(len(value)))
    assert fl.patch(model, model.task, n_sources=8, n_episodes=512, controls=False).score == 1
    assert sum(sizes) <= 3 * 256 + 9 * 8  # not 8 sources for each of 256 episodes


def test_a_late_vector_carries_the_source_answer_which_earns_nothing():
    task = fl.make_task("hidden_factor", factor_sizes=(5, 5, 5), items="one_hot", n_context=20)
    model = fl.make_model("constructed", task)
    result = fl.patch(model, task, zero_shot=True, n_episodes=512, controls=["ceiling"])
    assert result.controls["ceiling"] > 0.95
    assert result.to_frame().query("control == 'model'")["score"].max() < 0.35


def test_the_hook_puts_the_mean_vector_into_a_zero_shot_query():
    task = regression()
    model = scrambled(tiny("gpt2", task))
    result = fl.patch(model, task, zero_shot=True, n_episodes=16, controls=False)
    sources = Plan(task, "test", 6, 5, 0).redirected(lambda z: {"w": z["w"][:1].repeat(5, 1)})[1]
    base = task.sample(3, n_context=0, seed=1)
    mean = model.run_with_cache(sources)[1][FIRST][:, -1].mean(0)
    by_hand = model.run_with_hooks(base, fwd_hooks=[(FIRST, lambda v, hook: mean.expand_as(v))])
    ours = model.run_with_hooks(base, fwd_hooks=[result.hook(model, sources, site=FIRST)])
    torch.testing.assert_close(ours, by_hand)
    with pytest.raises(ValueError, match="their latents differ"):
        result.hook(model, task.sample(2, seed=0))
    with pytest.raises(TypeError, match="needs the episodes"):
        result.hook(model)


def test_the_best_site_is_the_one_with_the_least_validation_error():
    model = scrambled(tiny("implicit", n_layers=3))
    for replacement, pick in (("task_vector", "idxmin"), ("zero", "idxmax")):
        table = fl.patch(model, model.task, replacement, n_episodes=32, controls=False).to_frame()
        assert table["selected"][getattr(table["validation"], pick)()]
        assert (table["validation"] != table["score"]).all()


def test_the_map_of_the_construction_shows_its_idle_parts():
    task = fl.make_task("hidden_factor", factor_sizes=(4, 4, 4), items="one_hot", n_context=16)
    result = fl.patch(fl.make_model("constructed", task), task, "zero", n_episodes=256)
    change = result.plot().images[0].get_array().filled()
    idle = torch.zeros(3, 5, dtype=torch.bool)
    idle[0, 3] = idle[1, 3] = idle[0, 4] = True  # as docs/construction.md says
    assert (change[idle] == 0).all()
    assert (change[[0, 2], :3] < -0.1).all()  # layer 0 acts at the label tokens only
    assert result.site == fl.Site("blocks.2.hook_mlp_out")


@pytest.mark.parametrize("position", [None, "query"])
def test_a_mean_ablation_equals_one_written_by_hand(position):
    task = regression()
    model = scrambled(tiny("gpt2", task))
    result = fl.patch(model, task, "mean", position=position, n_episodes=300, controls=False)
    fit, _, test = (
        task.sample(each.n_episodes, split=each.split, seed=each.seed)
        for each in Plan.of(task, "test", None, 300, 0).parts()
    )
    name = "blocks.0.attn.hook_z"
    means = model.run_with_cache(fit)[1][name][:, :, 1].mean(0)
    roles = [slice(12, 13)] + ([] if position else [slice(0, 12, 2), slice(1, 12, 2)])

    def ablate(z, hook):
        for role in roles:
            z[:, role, 1] = means[role].mean(0)

    by_hand, site = model.run_with_hooks(test, fwd_hooks=[(name, ablate)]), fl.Site(name, head=1)
    ours = model.run_with_hooks(test, fwd_hooks=[result.hook(model, site=site)])
    torch.testing.assert_close(ours, by_hand)
    row = result.to_frame().iloc[1]
    assert row["score"] == pytest.approx(task.score(by_hand[:, -1:], test).mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("gpt2", {"replacement": "meen"}, ValueError, "Did you mean 'mean'"),
        ("gpt2", {"replacement": "zero", "n_sources": 2}, ValueError, "for task vectors"),
        ("gpt2", {"n_sources": 0}, ValueError, "n_sources must be at least 1"),
        ("gpt2", {"zero_shot": True, "position": "y"}, ValueError, "no 'y' token"),
        ("implicit", {"zero_shot": True}, ValueError, "zero_shot=True empties the context"),
        ("lstm", {"replacement": "zero"}, ValueError, "no heads or MLPs"),
    ],
)
def test_bad_input_is_refused(kind, options, error, message):
    with pytest.raises(error, match=message):
        fl.patch(tiny(kind), regression(), n_episodes=16, **options)


def test_a_context_still_leads_to_its_query_where_examples_depend_on_each_other():
    class Walk(fl.Task):
        latents = {"step": fl.Categorical(3)}  # noqa: RUF012
        x = y = fl.Categorical(3)
        queries_follow_context = True

        def sample_latents(self, batch, draw):
            return {"step": draw.integers(3, batch)}

        def sample_examples(self, batch, n_context, n_query, latents, draw):
            steps = latents["step"][:, None] * torch.arange(n_context + n_query)
            x = (draw.integers(3, batch, 1) + steps) % 3
            return x, self.g(x, latents)

        def g(self, x, latents):
            return (x + latents["step"][:, None]) % 3

    base, target = Plan(Walk(), "test", 4, 64, 0).redirected(lambda z: {"step": z["step"] * 0})
    assert base.x_query.equal(target.x_query)
    assert base.y_context[:, -1:].equal(base.x_query)
    assert target.y_query.equal(target.x_query)
