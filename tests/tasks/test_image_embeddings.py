from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.neural_network import MLPClassifier

from factorlens_tasks.hidden_factor import image_embeddings, vae
from factorlens_tasks.hidden_factor.image_embeddings import (
    Rendered,
    cached_encoder_weights,
    embed,
    embed_all,
    encoder_weights,
)
from factorlens_tasks.hidden_factor.shapes_scene import FACTORS, render

ORDER = np.random.default_rng(0).permutation(480_000)
TRAIN, TEST = ORDER[:96], ORDER[-100:]
QUICK = {"dim": 8, "steps": 3, "seed": 0}


class Spy:
    def __init__(self, identity="spy"):
        self.identity, self.asked = identity, []

    def images(self, items):
        self.asked += items.tolist()
        return render(items)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def weights():
    return encoder_weights(Rendered(), TRAIN, **QUICK)


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_only_a_bounded_sample_of_the_training_images_is_seen(monkeypatch):
    monkeypatch.setattr(image_embeddings, "_MOST_TRAINING_IMAGES", 50)
    encoder_weights(spy := Spy(), ORDER[:1000], **QUICK)
    assert len(set(spy.asked)) == len(spy.asked) == 50
    assert set(spy.asked) <= set(ORDER[:1000])
    assert len({item // 48_000 for item in spy.asked}) >= 8  # not just the first floor hues


def test_the_training_images_come_out_standardised(weights):
    embeddings = embed(Rendered(), weights, TRAIN)
    assert embeddings.mean(0).abs().max() < 1e-3
    torch.testing.assert_close(embeddings.std(0, correction=0), torch.ones(8), atol=1e-3, rtol=0)


def test_a_collapsed_dimension_stays_quiet(monkeypatch):
    def collapse(module, *_, **__):
        module.encoder.to_mean.weight.data[0] = 0
        module.encoder.to_mean.weight.data[1] *= 1e-3

    monkeypatch.setattr(vae.fl, "minimize", collapse)
    spread = embed(Rendered(), encoder_weights(Rendered(), TRAIN, **QUICK), TEST).std(0)
    assert spread[:2].max() < 0.02
    assert spread[2:].min() > 0.5


def test_the_encoder_is_trained_once_for_each_set_of_arguments():
    spy = Spy()
    assert cached_encoder_weights(spy, TRAIN, **QUICK) is None
    assert spy.asked == []
    trained = encoder_weights(Spy(), TRAIN, **QUICK)
    assert_equal(encoder_weights(spy, TRAIN[::-1], **QUICK), trained)
    assert_equal(cached_encoder_weights(spy, torch.tensor(TRAIN).int(), **QUICK), trained)
    assert spy.asked == []
    assert cached_encoder_weights(Spy("other"), TRAIN, **QUICK) is None
    assert cached_encoder_weights(spy, TRAIN[1:], **QUICK) is None
    for name, value in QUICK.items():
        assert cached_encoder_weights(spy, TRAIN, **{**QUICK, name: value + 1}) is None


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), doubles]
)
def test_the_seed_alone_decides_and_global_state_is_left_alone(weights, mode):
    torch.rand(1)
    before = torch.get_rng_state()
    with mode():
        again = encoder_weights(Rendered(), TRAIN, **QUICK)
        embeddings = embed(Rendered(), again, TEST)
    assert_equal(torch.get_rng_state(), before)
    assert_equal(again, weights)
    assert_equal(embeddings, embed(Rendered(), weights, TEST))
    assert not embeddings.is_inference()
    assert not embeddings.requires_grad


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9")
def test_a_users_cudnn_settings_are_accepted_and_kept(monkeypatch, request):
    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    encoder_weights(Rendered(), TRAIN, **QUICK)
    assert torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.deterministic


def test_another_seed_gives_another_encoder(weights):
    other = encoder_weights(Rendered(), TRAIN, **{**QUICK, "seed": 1})
    assert not torch.allclose(other["to_mean.weight"], weights["to_mean.weight"], atol=0.01)


def test_the_table_is_cached_by_weights_and_source_and_agrees_with_embed(weights, monkeypatch):
    monkeypatch.setattr(image_embeddings, "N_ITEMS", 200)
    monkeypatch.setattr(image_embeddings.shapes3d_file, "BLOCK", 75)
    table = embed_all(Spy(), weights)
    items = torch.tensor([199, 0, 75, 74, 0, 130])
    assert_equal(embed(Spy(), weights, items), table[items])
    assert embed(Spy(), weights, []).shape == (0, 8)

    assert_equal(embed_all(spy := Spy(), dict(reversed(weights.items()))), table)
    assert spy.asked == []
    embed_all(other := Spy("other"), weights)
    assert other.asked == list(range(200))
    assert_equal(embed_all(spy, {**weights, "scale": 2 * weights["scale"]}), table / 2)


@pytest.mark.parametrize(("dim", "most_bytes"), [(1, 1.5e6), (32, 1.5e6), (768, 2.5e6)])
def test_the_weights_are_small_and_survive_saving(dim, most_bytes):
    weights = encoder_weights(Rendered(), TRAIN, dim=dim, steps=2, seed=0)
    saved = safetensors.torch.save(weights)
    assert len(saved) < most_bytes
    embeddings = embed(Rendered(), safetensors.torch.load(saved), TEST)
    assert embeddings.shape == (100, dim)
    assert_equal(embeddings, embed(Rendered(), weights, TEST))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": None}, "lack mean"),
        ({"decoder": torch.zeros(1)}, "has no decoder"),
        ({"to_mean.bias": torch.zeros(9)}, r"to_mean.bias has shape \[9\], and 8 dimensions"),
        ({"scale": torch.ones(8).long()}, "scale is not a tensor of floats"),
        ({"mean": torch.full([8], torch.nan)}, "mean holds NaN"),
        ({"scale": torch.zeros(8)}, "scale must be above 0"),
    ],
)
def test_wrong_weights_are_explained(weights, change, message):
    wrong = {name: value for name, value in (weights | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        embed(Rendered(), wrong, TEST)
    with pytest.raises(ValueError, match=message):
        embed_all(Rendered(), wrong)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 0}, "dim must be at least 1"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"train_items": []}, "no training items"),
    ],
)
def test_wrong_options_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        encoder_weights(Rendered(), **{"train_items": TRAIN, **QUICK, **change})


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_all_six_factors_can_be_decoded_from_held_out_images():
    weights = encoder_weights(Rendered(), ORDER[:384_000], dim=32, steps=2000, seed=0)
    fitted, held_out = ORDER[:12_000], ORDER[-2000:]
    x_fit, x_test = (embed(Rendered(), weights, items).numpy() for items in (fitted, held_out))
    y_fit, y_test = (np.unravel_index(items, [*FACTORS.values()]) for items in (fitted, held_out))
    for index, name in enumerate(FACTORS):
        decoder = MLPClassifier([128], learning_rate_init=5e-3, max_iter=40, random_state=0)
        assert decoder.fit(x_fit, y_fit[index]).score(x_test, y_test[index]) > 0.9, name
