"""`score` is for the queries, whatever else a model answers."""

import pytest
import torch

import factorlens as fl
from helpers import Shift, classification, regression, tiny


class Absolute:
    def score(self, predictions, episodes):
        return (predictions - episodes.y_query).abs()[..., 0]


class MixedIn(Absolute, Shift):
    metric = "absolute"


class Halved(MixedIn):
    def score(self, predictions, episodes):
        return super().score(predictions, episodes) / 2


@pytest.mark.parametrize("n_query", [1, 3])
@pytest.mark.parametrize(
    "task",
    [
        regression(),
        classification(),
        fl.make_task("raven"),
        fl.make_task("mess3"),
        MixedIn(),
        Halved(),
    ],
    ids=lambda task: type(task).__name__,
)
def test_a_causal_models_answers_to_the_examples_are_not_scored(task, n_query):
    episodes = task.sample(8, n_context=2, n_query=n_query, seed=0)
    model = tiny("next_token" if isinstance(task, fl.SequenceTask) else "gpt2", task)
    assert model(episodes).shape[1] == 2 + n_query
    scores = task.score(model(episodes), episodes)
    assert scores.shape == (8, n_query)
    assert torch.equal(scores, task.score(model.predict(episodes), episodes))


def test_ravens_known_decoder_trains_on_the_likelihood_of_the_true_cell():
    task = fl.make_task("raven")
    model, episodes = tiny("known_decoder", task), task.sample(16, n_query=2, seed=0)
    logits = model.run_with_cache(episodes)[1]["predictor.head.hook_latents"]
    chances, of_truth = logits.reshape(16, 1, 4, 7).softmax(-1), 0
    for rule in range(7):
        cells = task.g(episodes.x_query, {"rules": torch.full((16, 4), rule)})
        of_truth += chances[..., rule] * (cells == episodes.y_query)
    run = fl.train(model, task, episodes=episodes, steps=1, batch_size=16, progress=False)
    assert run.history["loss"].iloc[0] == pytest.approx(float(-of_truth.log().mean()), abs=1e-4)
