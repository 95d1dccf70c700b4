from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.neural_network import MLPClassifier

import factorlens as fl
from factorlens_tasks.hidden_factor import images, vae
from factorlens_tasks.hidden_factor.shapes_scene import FACTORS, render

ORDER = torch.from_numpy(np.random.default_rng(0).permutation(480_000))
TRAIN, TEST = ORDER[:96], ORDER[-100:]
QUICK = {"dim": 8, "steps": 3, "seed": 0}


def embedder(**options):
    return fl.make_task("hidden_factor", **{"code_dim": 8, "vae_steps": 3, **options})._embedder


def trained(items=TRAIN, **changes):
    return vae.train_encoder(render(items), **QUICK | changes)


def embed(weights, items):
    return vae.load_encoder(weights).embed(render(items))


@pytest.fixture
def asked(monkeypatch):
    seen = []
    monkeypatch.setattr(
        images.shapes_scene, "render", lambda n: seen.extend(n.tolist()) or render(n)
    )
    return seen


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def weights():
    return trained()


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_only_a_bounded_sample_of_the_training_images_is_seen(monkeypatch, asked):
    monkeypatch.setattr(images, "_MOST_TRAINING_IMAGES", 50)
    embedder().weights()
    assert len(set(asked)) == len(asked) == 50
    assert len({item // 48_000 for item in asked}) >= 8  # not just the first floor hues


def test_the_training_images_come_out_standardised(weights):
    embeddings = embed(weights, TRAIN)
    assert embeddings.mean(0).abs().max() < 1e-3
    torch.testing.assert_close(embeddings.std(0, correction=0), torch.ones(8), atol=1e-3, rtol=0)


def test_a_collapsed_dimension_stays_quiet(monkeypatch):
    def collapse(module, *_, **__):
        module.encoder.to_mean.weight.data[0] = 0
        module.encoder.to_mean.weight.data[1] *= 1e-3

    monkeypatch.setattr(vae.fl, "minimize", collapse)
    spread = embed(trained(), TEST).std(0)
    assert spread[:2].max() < 0.02
    assert spread[2:].min() > 0.5


def test_the_encoder_is_trained_once_for_each_set_of_arguments(asked, weights):
    assert not embedder().has_weights(weights)
    assert asked == []
    first = embedder().weights()
    asked.clear()
    assert_equal(embedder(factor_sizes=(2, 2)).weights(), first)
    assert embedder().has_weights(first)
    assert not embedder().has_weights(weights)
    changes = {"code_dim": 9, "vae_steps": 4, "item_seed": 1, "held_out": 0.3, "items": "shapes3d"}
    for name, value in changes.items():
        assert not embedder(**{name: value}).has_weights(first)
    assert asked == []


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
        again = trained()
        embeddings = embed(again, TEST)
    assert_equal(torch.get_rng_state(), before)
    assert_equal(again, weights)
    assert_equal(embeddings, embed(weights, TEST))
    assert not any(each.is_inference() for each in again.values())
    assert not embeddings.requires_grad


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9")
def test_a_users_cudnn_settings_are_accepted_and_kept(monkeypatch, request):
    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    trained()
    assert torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.deterministic


def test_another_seed_gives_another_encoder(weights):
    other = trained(seed=1)
    assert not torch.allclose(other["to_mean.weight"], weights["to_mean.weight"], atol=0.01)


def test_the_table_is_cached_by_weights_and_source_and_agrees_with_embed(
    weights, monkeypatch, asked
):
    rendered, items = embedder(), torch.tensor([199, 0, 75, 74, 0, 130])
    monkeypatch.setattr(images, "N_ITEMS", 200)
    monkeypatch.setattr(images, "BLOCK", 75)
    rows = rendered.with_weights(weights).embed(items)
    assert_equal(rows, embed(weights, items))
    assert_equal(rendered.with_weights(dict(reversed(weights.items()))).embed(items), rows)
    assert asked == list(range(200))
    monkeypatch.setattr(images.shapes_scene, "VERSION", -1)
    embedder().with_weights(weights).embed(items)
    assert asked == 2 * list(range(200))
    doubled = {**weights, "scale": 2 * weights["scale"]}
    assert_equal(embedder().with_weights(doubled).embed(items), rows / 2)


@pytest.mark.parametrize(("dim", "most_bytes"), [(1, 1.5e6), (32, 1.5e6), (768, 2.5e6)])
def test_the_weights_are_small_and_survive_saving(dim, most_bytes):
    weights = trained(dim=dim, steps=2)
    saved = safetensors.torch.save(weights)
    assert len(saved) < most_bytes
    embeddings = embed(safetensors.torch.load(saved), TEST)
    assert embeddings.shape == (100, dim)
    assert_equal(embeddings, embed(weights, TEST))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": None}, 'Missing key.*"mean"'),
        ({"decoder": torch.zeros(1)}, 'Unexpected key.*"decoder"'),
        ({"to_mean.bias": torch.zeros(9)}, "size mismatch for to_mean.bias"),
        ({"mean": torch.full([8], torch.nan)}, "must be finite"),
        ({"scale": torch.zeros(8)}, "scale must be above 0"),
    ],
)
def test_wrong_weights_are_explained(weights, change, message):
    wrong = {name: value for name, value in (weights | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        embed(wrong, TEST)


@pytest.mark.parametrize("change", [{"code_dim": 0}, {"vae_steps": 0}, {"item_seed": -1}])
def test_wrong_options_are_explained(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} must be at least"):
        embedder(**change)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_all_six_factors_can_be_decoded_from_held_out_images():
    weights = trained(ORDER[: 2**15], dim=32, steps=2000)
    fitted, held_out = ORDER[:12_000], ORDER[-2000:]
    x_fit, x_test = (embed(weights, items).numpy() for items in (fitted, held_out))
    y_fit, y_test = (
        np.unravel_index(items.numpy(), [*FACTORS.values()]) for items in (fitted, held_out)
    )
    for index, name in enumerate(FACTORS):
        decoder = MLPClassifier([128], learning_rate_init=5e-3, max_iter=40, random_state=0)
        assert decoder.fit(x_fit, y_fit[index]).score(x_test, y_test[index]) > 0.9, name
