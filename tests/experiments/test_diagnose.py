import pandas as pd
import pytest
import torch

import factorlens as fl
from factorlens.experiments.diagnose import judge
from helpers import Rotate, regression

QUICK = {"seeds": 1, "workers": 0, "progress": False, "batch_size": 32}
TINY = {"d_model": 32, "n_layers": 1}


def findings(metric="mse", **scores):
    scores = {"reference": 0.02, "true_latent": 0.01, "context_free": 1.0} | scores
    table = pd.DataFrame({"seed": [0, 1]} | {k: v for k, v in scores.items() if v is not None})
    found = judge(table, metric, "test", 0.25, {})
    return found.fails, found.fails_at_inferring, found.fails_at_using


@pytest.mark.parametrize(
    ("model", "known_decoder", "known_latent", "expected"),
    [
        (0.4, 0.03, 0.35, (True, False, True)),
        (0.4, 0.38, 0.011, (True, True, False)),
        (0.4, 0.2, 0.2, (True, True, True)),
        (0.4, 0.02, 0.01, (True, False, False)),
        (0.022, 0.022, 0.011, (False, False, False)),
        ([0.4, 0.02], 0.02, 0.3, (None, None, None)),
        (0.4, [0.4, 0.02], 0.3, (True, None, True)),
        (0.4, None, 0.011, (True, True, False)),
    ],
)
def test_the_rule(model, known_decoder, known_latent, expected):
    errors = {"model": model, "known_decoder": known_decoder, "known_latent": known_latent}
    assert findings(**errors) == expected
    errors |= {"reference": 0.02, "true_latent": 0.01, "context_free": 1.0}
    accuracies = {k: None if v is None else 1 - pd.Series(v, range(2)) for k, v in errors.items()}
    assert findings("accuracy", **accuracies) == expected


@pytest.mark.slow
def test_a_model_with_a_crippled_predictor_fails_at_using_the_latent(tmp_path):
    options = {**TINY, "n_layers": 2, "predictor_layers": 1, "d_predictor": 1}
    task = regression(dim=1, n_context=8)
    found = fl.diagnose(task, split="test", steps=400, model_options=options, out=tmp_path, **QUICK)
    assert (found.fails_at_inferring, found.fails_at_using) == (False, True)
    assert found.table["true_latent"][0] == pytest.approx(0.01, rel=0.05)
    assert "fails at using" in found.verdict
    assert "known decoder" in repr(found)
    assert len(found.plot().get_yticks()) == 4


@pytest.mark.slow
def test_a_model_with_a_crippled_encoder_fails_at_inferring_the_latent():
    options = {**TINY, "attn_only": True, "n_heads": 1, "d_head": 1}
    found = fl.diagnose(regression(dim=3), split="test", steps=400, model_options=options, **QUICK)
    assert (found.fails_at_inferring, found.fails_at_using) == (True, False)


def test_without_a_differentiable_g_the_known_decoder_is_left_out():
    found = fl.diagnose(Rotate(), steps=2, model_options=TINY, **QUICK)
    assert "decode" in found.unavailable["known_decoder"]
    assert found.table["true_latent"][0] == 1
    assert "no known decoder" in found.verdict


def test_a_task_with_opaque_latents_is_refused_and_a_failed_run_is_an_error():
    with pytest.raises(ValueError, match="'weights' is opaque"):
        fl.diagnose(fl.make_task("mlp_regression"), **QUICK)

    class Broken(Rotate):
        def loss(self, predictions, episodes):
            return predictions.sum() * torch.nan

    with pytest.raises(RuntimeError, match="non-finite"), pytest.warns(UserWarning, match="failed"):
        fl.diagnose(Broken(), steps=2, model_options=TINY, **QUICK)


def test_a_model_no_better_than_ignoring_the_context_fails_however_little_the_context_tells():
    scores = {"reference": 0.45, "context_free": 0.505, "true_latent": 0.0}
    assert findings(model=0.507, known_decoder=0.5, known_latent=0.0, **scores)[0] is True


def test_runs_of_a_task_whose_code_has_changed_are_refused(tmp_path):
    def diagnose(g):
        task = type("Mine", (Rotate,), {"g": g})()
        return fl.diagnose(task, steps=1, model_options=TINY, out=tmp_path, **QUICK)

    diagnose(lambda self, x, latents: x % 3)
    with pytest.raises(FileExistsError, match=r"code of .*<lambda> has changed.*accept_old=True"):
        diagnose(lambda self, x, latents: x % 2)
