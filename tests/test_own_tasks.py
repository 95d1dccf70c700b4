"""Tasks that a user wrote and never registered."""

import pytest
import torch

import factorlens as fl


class Line(fl.Task):
    latents = {"slope": fl.Continuous(), "offset": fl.Continuous()}  # noqa: RUF012
    x = y = fl.Continuous(1)
    n_context = 8

    def sample_latents(self, batch, draw):
        return {"slope": draw.normal(batch), "offset": draw.normal(batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 1)

    def g(self, x, latents):
        return latents["slope"][:, None, None] * x + latents["offset"][:, None, None]


class Walk(fl.Task):
    """A Markov chain on five states: each step adds the stride, or one time in ten jumps."""

    latents = {"stride": fl.Categorical(5)}  # noqa: RUF012
    x = y = fl.Categorical(5)
    n_context, training_queries, queries_follow_context = 8, 1, True

    def sample_latents(self, batch, draw):
        return {"stride": draw.integers(5, batch)}

    def g(self, x, latents):
        return (x + latents["stride"][:, None]) % 5

    def sample_examples(self, batch, n_context, n_query, latents, draw):
        states = [draw.integers(5, batch, 1)]
        for _ in range(n_context + n_query):
            jumps = draw.uniform(batch, 1) < 0.1
            states.append(draw.integers(5, batch, 1).where(jumps, self.g(states[-1], latents)))
        chain = torch.cat(states, dim=1)
        return chain[:, :-1], chain[:, 1:]


@pytest.mark.parametrize("same_query", [False, True])
def test_every_episode_of_a_counterfactual_is_a_whole_chain(same_query):
    base, source, target = Walk().counterfactuals(500, "stride", same_query=same_query, seed=0)
    for each in (base, source, target):
        assert torch.equal(each.x[:, 1:], each.y[:, :-1])
        follows = Walk().g(each.x_context, each.latents) == each.y_context
        assert follows.float().mean().item() == pytest.approx(0.92, abs=0.02)
    assert torch.equal(base.x_query, target.x_query)
    assert torch.equal(source.x_query, target.x_query) == same_query


def test_a_query_that_no_sequence_leads_to_is_refused():
    class Endless(Line):
        queries_follow_context = True

        def sample_inputs(self, shape, latents, draw):
            return draw.normal(*shape, 1) + latents["slope"][:, None, None]

    with pytest.raises(ValueError, match="never led to their query"):
        Endless().counterfactuals(4, "slope", seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("task", [Line(), Walk()], ids=["line", "walk"])
def test_it_is_trained_audited_and_diagnosed(task):
    size = {"n_layers": 1, "d_model": 32}
    model = fl.make_model("explicit_mlp", task, **size)
    fl.train(model, task, steps=500, progress=False)
    for verdict in fl.audit(model, task, maps=False, progress=False).verdicts.values():
        assert (verdict.decodable, verdict.used) == (True, True)
        if isinstance(task, Line):
            assert (verdict.learned, verdict.isolated) == (True, True)
        else:  # random features of the steps reveal the stride too, and it is the only latent
            assert not verdict.learned
            assert verdict.isolated is None
    found = fl.diagnose(task, steps=200, seeds=1, model_options=size, workers=0, progress=False)
    errors = found.table if isinstance(task, Line) else 1 - found.table
    assert errors["known_latent"][0] < 0.3 * errors["context_free"][0]
    assert found.fails is not None
