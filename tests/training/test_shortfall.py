"""The warning for a run that ends far from the reference while it is still improving."""

import re

import numpy as np
import pytest
import torch

import factorlens as fl
from factorlens.core.episodes import length_range
from factorlens.training.batches import Batches
from factorlens.training.shortfall import warn_of_shortfall
from helpers import Rotate, Shift, regression, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAID = "still improving"
FALLING = np.linspace(4, 0, 100).tolist()


def train(task, model=None, **options):
    options = {"steps": 120, "schedule": "constant", "progress": False, "device": "cpu", **options}
    return fl.train(model or tiny("implicit", task), task, **options)


def judge(model, losses=FALLING, lengths=None):
    """As if a run with these losses had given this model."""
    lengths = lengths or length_range(model.task.n_context)
    batches = Batches(
        model.task, None, 64, lengths, 1 if model.causal else 8, 0, torch.device("cpu")
    )
    warn_of_shortfall(model, batches, losses)


class SolvedRotate(Rotate):
    def reference(self, episodes):
        return self.y.encode(self.g(episodes.x_query, episodes.latents))


def test_a_run_that_is_cut_short_says_so_once_with_the_figures_of_evaluate(tmp_path):
    task = regression(n_context=(4, 12))
    with pytest.warns(UserWarning, match=f"{SAID}.*ridge.*steps=240") as caught:
        model = train(task, out=tmp_path).model
    assert [each.filename for each in caught] == [__file__]
    said = re.search(r"error is (\S+), against (\S+)", str(caught[0].message)).groups()
    result = fl.evaluate(model, task, context_lengths=[])
    assert list(map(float, said)) == pytest.approx([result.score, result.reference], rel=0.25)
    train(task, out=tmp_path)  # only loaded


def test_a_run_that_converges_is_silent():
    task = regression(dim=1, noise=0.5)
    result = fl.evaluate(train(task, steps=300, lr=5e-3).model, task, context_lengths=[])
    assert result.score < 1.2 * result.reference


def test_a_run_on_a_plateau_is_silent():
    task = regression()
    model = tiny("implicit", task)
    with model.ablate_attention():
        result = fl.evaluate(train(task, model).model, task, context_lengths=[])
    assert result.score > 10 * result.reference


@pytest.mark.parametrize(
    ("kind", "task", "measure"),
    [
        ("gpt2", regression(noise=0), "squared error"),
        ("explicit_mlp", SolvedRotate(), "error rate"),
        ("next_token", fl.make_task("rrxor"), "KL"),
    ],
)
def test_each_kind_of_answer_has_its_measure(kind, task, measure):
    with pytest.warns(UserWarning, match=f"{SAID}.*Its {measure} is"):
        judge(tiny(kind, task))


@pytest.mark.parametrize("name", ["linear-regression-explicit", "rrxor-next-token"])
def test_a_model_near_the_reference_is_silent_however_its_loss_falls(name):
    judge(fl.load(name))


def test_a_few_times_the_noise_is_far_although_nearly_all_is_learned():
    model = fl.load("linear-regression-explicit")
    model.register_forward_hook(lambda module, inputs, answers: 0.94 * answers)
    result = fl.evaluate(model, model.task, context_lengths=[])
    assert 1.7 * result.reference < result.score < 0.02 * result.context_free
    with pytest.warns(UserWarning, match=SAID):
        judge(model)


def test_a_fall_that_is_slight_or_due_to_a_curriculum_is_no_improvement():
    judge(tiny("implicit"), losses=np.linspace(2.1, 2, 100).tolist())
    judge(tiny("implicit"), lengths=[length_range(2 + step // 20) for step in range(100)])
    with pytest.warns(UserWarning, match=SAID):
        judge(tiny("implicit"), lengths=[length_range(min(2 + step, 6)) for step in range(100)])


def test_a_task_without_a_reference_is_silent():
    class Unanswered(Shift):
        def reference(self, episodes):
            return None

    judge(tiny("implicit", Shift()))
    judge(tiny("implicit", Unanswered()))


def test_a_reference_that_fails_is_named_and_raises_nothing():
    class Broken(Shift):
        def reference(self, episodes):
            raise KeyError("slope")

    with pytest.warns(UserWarning, match="could not be compared.*Broken.*slope"):
        judge(tiny("implicit", Broken()))


def test_the_check_leaves_the_weights_and_the_global_stream_alone():
    model = tiny("implicit")
    model.add_hook("hook_embed", lambda value, hook: value + 0.01 * torch.randn_like(value))
    weights, stream = model.fingerprint(), torch.get_rng_state()
    with pytest.warns(UserWarning, match=SAID):
        judge(model)
    assert model.fingerprint() == weights
    assert torch.equal(torch.get_rng_state(), stream)


def test_the_jobs_of_a_sweep_are_silent(tmp_path):
    def job(seed):
        judge(tiny("implicit", seed=seed))
        return {"done": 1}

    swept = fl.sweep(job, {"seed": [0]}, out=tmp_path, workers=0, progress=False)
    assert swept.table["done"].tolist() == [1]
    with pytest.warns(UserWarning, match=SAID):
        job(0)
