"""Linear regression's default training, and the folders from before it changed."""

import json
from contextlib import suppress

import pytest

import factorlens as fl
from helpers import regression, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TASK = regression(dim=3, n_context=(16, 128))
# What 0.1.0 took where a call said nothing. A folder does not record who chose a setting.
RELEASED = {"optimizer": "adamw", "lr": 2e-3, "batch_size": 64}


@pytest.mark.long
@pytest.mark.parametrize("dim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["explicit_mlp", "implicit"])
def test_linear_regression_comes_near_ridge(kind, dim):
    task = fl.make_task("linear_regression", dim=dim)
    model = fl.train(fl.make_model(kind, task), task, steps=3000, progress=False).model
    result = fl.evaluate(model, task, context_lengths=[], n_query=8)
    print(f"{kind}, dim={dim}: {result.score / result.reference:.2f} times ridge's error")
    assert result.score < 1.4 * result.reference


def train(out, task=TASK, stop_at=None, **options):
    def stop(progress):
        if progress.step == stop_at:
            raise KeyboardInterrupt

    options = {"steps": 3, "progress": False, "device": "cpu", "callbacks": [stop], **options}
    return fl.train(tiny("explicit_mlp", task, n_layers=1), task, out=out, **options)


def train_as_released(out, **options):
    task = TASK.replace()
    task.training, task.training_queries = fl.TrainingSettings(**RELEASED), None
    return train(out, task, **options)


@pytest.mark.parametrize(
    ("stop_at", "options"), [(None, {}), (2, {}), (2, {"lr": 0.01}), (2, RELEASED)]
)
def test_a_run_of_the_first_release_goes_on_with_its_defaults(stop_at, options, tmp_path):
    with suppress(KeyboardInterrupt):
        train_as_released(tmp_path, stop_at=stop_at, **options)
    manifest = json.loads((file := tmp_path / "factorlens.json").read_text())
    del manifest["run"]["contents"]
    file.write_text(json.dumps(manifest))
    unbroken = train_as_released(None, **options).model.fingerprint()
    for _ in range(2):
        with pytest.raises(FileExistsError):
            train(tmp_path, **options)
        assert train(tmp_path, accept_old=True, **options).model.fingerprint() == unbroken
    anew = train(tmp_path, overwrite=True, **options).model.fingerprint()
    assert anew == train(tmp_path, **options).model.fingerprint() != unbroken


@pytest.mark.parametrize(
    ("then", "now", "difference"),
    [({"lr": 0.01}, {}, "lr was 0.01"), ({}, {"optimizer": "muon"}, "optimizer was adamw")],
)
def test_another_call_is_still_refused(then, now, difference, tmp_path):
    train_as_released(tmp_path, **then)
    with pytest.raises(FileExistsError, match=difference):
        train(tmp_path, **now)


def test_the_demos_size_and_a_subclass_keep_their_settings():
    class Mine(type(TASK)):
        training = fl.TrainingSettings(lr=0.1)

    small = regression(dim=2, n_context=(16, 128))
    assert (small.training, small.training_queries) == (fl.TrainingSettings(**RELEASED), None)
    assert Mine(dim=3).training.lr == 0.1
