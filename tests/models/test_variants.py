"""The known decoder, the known latent, the auxiliary loss, and variables in their own units."""

from dataclasses import replace

import pytest
import torch

import factorlens as fl
from helpers import EXPLICIT_KINDS, KINDS, SET_KINDS, Shift, regression, scrambled, tiny

VARIANTS = [
    ("known_decoder", {}),
    *((kind, {"known_latent": True}) for kind in EXPLICIT_KINDS),
    ("explicit_mlp", {"auxiliary_weight": 1.0}),
]


def first_loss(model, episodes):
    run = fl.train(
        model,
        model.task,
        episodes=episodes,
        steps=1,
        device="cpu",
        precision="fp32",
        progress=False,
    )
    return run.history["loss"][0]


def test_the_known_decoder_is_the_true_g_of_a_linear_map_of_the_bottleneck():
    task = regression(bias=True)
    model, episodes = scrambled(tiny("known_decoder", task)), task.sample(5, n_query=3, seed=0)
    answers, cache = model.run_with_cache(episodes)
    head = model.predictor.head
    read = cache["hook_bottleneck"] @ head.W_U + head.b_U
    torch.testing.assert_close(answers, episodes.x_query @ read[..., :2].mT + read[..., 2:])


@pytest.mark.parametrize("name", ["linear_classification", "raven", "sinusoid"])
def test_a_known_decoder_that_is_handed_the_latents_answers_as_g_does(name):
    task = fl.make_task(name, n_context=2)
    episodes = task.sample(32, n_query=4, seed=0)
    truth = [
        50 * v.encode(episodes.latents[n])
        if name == "raven"
        else v.to_standard(v.encode(episodes.latents[n]))
        for n, v in task.latents.items()
    ]
    hooks = [("predictor.head.hook_latents", lambda value, hook: torch.cat(truth, -1)[:, None])]
    answers = tiny("known_decoder", task).run_with_hooks(episodes, fwd_hooks=hooks)
    answers = answers.argmax(-1) if isinstance(task.y, fl.Categorical) else answers
    torch.testing.assert_close(
        answers, task.g(episodes.x_query, episodes.latents), atol=1e-3, rtol=0
    )


def test_a_g_without_a_gradient_is_refused():
    class Rounded(Shift):
        def g(self, x, latents):
            return super().g(x, latents).round()

    with pytest.raises(ValueError, match="no finite gradient"):
        tiny("known_decoder", Rounded())


@pytest.mark.parametrize("kind", EXPLICIT_KINDS)
def test_a_known_latent_model_reads_the_latent_and_not_the_context(kind):
    model = scrambled(tiny(kind, known_latent=True))
    episodes, other = (regression().sample(5, seed=seed) for seed in (0, 1))
    new_context = replace(episodes, x_context=other.x_context, y_context=other.y_context)
    torch.testing.assert_close(model(new_context), model(episodes))
    assert not model(replace(episodes, latents=other.latents)).allclose(model(episodes))
    with pytest.raises(ValueError, match="lack 'w'"):
        model(replace(episodes, latents={}))
    with pytest.raises(ValueError, match="built around the latents"):
        fl.train(model, regression(bias=True), steps=1)


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), VARIANTS[0], VARIANTS[3]]
)
def test_no_other_model_can_see_the_latent(kind, options):
    model, episodes = tiny(kind, **options), regression().sample(5, seed=0)
    assert torch.equal(model(replace(episodes, latents={})), model(episodes))


def test_the_auxiliary_loss_is_the_weighted_error_of_a_linear_head():
    task = regression(bias=True)
    model, episodes = tiny("explicit_mlp", task, auxiliary_weight=0.5), task.sample(8, seed=0)
    answers, cache = model.run_with_cache(episodes)
    read = cache["hook_bottleneck"][:, 0] @ model.auxiliary.W_U + model.auxiliary.b_U
    truth = torch.cat([episodes.latents["w"], episodes.latents["b"][:, None]], dim=1)
    expected = (answers - episodes.y_query).square().mean() + 0.5 * (read - truth).square().mean()
    # Its other weights start as the plain model's, so that the two runs are matched.
    assert torch.equal(model(episodes), tiny("explicit_mlp", task)(episodes))
    assert first_loss(model, episodes) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_a_variant_saves_takes_tokens_and_can_be_analysed(kind, options, tmp_path):
    task = regression()
    model, episodes = scrambled(tiny(kind, task, **options)), task.sample(5, seed=0)
    model.save(tmp_path)
    assert torch.equal(fl.load(tmp_path)(model.to_tokens(episodes)), model(episodes))
    assert fl.probe(model, task, "w", n_episodes=200).score > 0.3
    assert fl.das(model, task, "w[0]", n_episodes=16, steps=1).site is not None
    with model.ablate_attention():
        assert model.ablation == "zero"


@pytest.mark.parametrize("kind", [*SET_KINDS, "known_decoder"])
def test_skipping_the_last_blocks_unread_positions_changes_no_output_or_gradient(kind):
    episodes, results = regression().sample(5, n_query=3, seed=0), []
    for observed in (False, True):
        model = scrambled(tiny(kind))
        if observed:
            model.add_hook("blocks.1.hook_mlp_out", lambda value, hook: None)
        answers = model(episodes)
        results.append([answers, *torch.autograd.grad(answers.square().sum(), model.parameters())])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "known_decoder"])
def test_a_task_in_other_units_trains_the_same_and_is_scored_in_those_units(kind):
    class InMillivolts(Shift):
        x, y = fl.Continuous(1, mean=100, std=10), fl.Continuous(1, mean=-60, std=20)

        def sample_inputs(self, shape, latents, draw):
            return 100 + 10 * super().sample_inputs(shape, latents, draw)

        def g(self, x, latents):
            return -60 + 20 * super().g((x - 100) / 10, latents)

    scores = []
    for task in (Shift(), InMillivolts()):
        run = fl.train(tiny(kind, task), task, steps=3, progress=False)
        score = fl.evaluate(run.model, task, n_episodes=64, controls=False).score
        scores.append((run.history["loss"].iloc[-1], score))
    assert scores[1] == pytest.approx((scores[0][0], 400 * scores[0][1]), rel=1e-3)
