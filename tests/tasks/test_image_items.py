import colorsys
import pickle

import pytest
import torch

import factorlens as fl
from factorlens_tasks.hidden_factor import vae
from factorlens_tasks.hidden_factor.images import Embedder
from factorlens_tasks.hidden_factor.shapes_scene import FACTORS
from helpers import same_episodes, tiny


@pytest.fixture(autouse=True)
def _embed_on_demand(monkeypatch):
    """The table of all 480,000 embeddings takes a minute to fill."""

    def embed(self, numbers):
        rows = vae.load_encoder(self.weights()).embed(self.images(numbers.flatten()))
        return rows.unflatten(0, numbers.shape)

    monkeypatch.setattr(Embedder, "embed", embed)


def images(**options):
    return fl.make_task("hidden_factor", **{"vae_steps": 2, "n_context": 3, **options})


def drawn(task, split, n=2000):
    """Items before they are embedded."""
    return task.sample_inputs((n, 10), {}, fl.Draw(torch.Generator().manual_seed(0), split))


def test_the_default_is_rendered_images_with_six_factors_and_is_made_without_training(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path))
    task = fl.make_task("hidden_factor")
    assert task.options["items"] == "rendered"
    assert {name: each.n_classes for name, each in task.factors.items()} == FACTORS
    assert not list(tmp_path.iterdir())


def test_the_factors_are_those_of_the_pictures_and_x_is_their_embedding():
    task = images(factor_sizes={"wall_hue": 5, "floor_hue": 2})
    episodes = task.sample(6, split="test", seed=0)
    pictures = task.images(episodes).flatten(0, 1)
    hues = [colorsys.rgb_to_hsv(*(each[63, 0] / 255).tolist())[0] for each in pictures]
    floors = episodes.factors["floor_hue"].flatten().tolist()
    assert [round(10 * hue) % 10 for hue in hues] == [5 * value for value in floors]
    assert task.factor_values == {"wall_hue": (0, 2, 4, 6, 8), "floor_hue": (0, 5)}
    encoder = vae.load_encoder(task.fitted_tensors())
    torch.testing.assert_close(episodes.x.flatten(0, 1), encoder.embed(pictures))
    assert torch.equal(task.images(episodes.without_context())[:, 0], pictures[3::4])
    assert len(task.plot(episodes).images) == 4


def test_no_test_image_is_seen_by_the_model_or_by_the_vae(monkeypatch, tmp_path):
    given = []
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("factorlens_tasks.hidden_factor.images._MOST_TRAINING_IMAGES", 10**6)
    monkeypatch.setattr(Embedder, "images", lambda self, numbers: given.append(numbers))
    monkeypatch.setattr(vae, "train_encoder", lambda *_: {"mean": torch.zeros(1)})
    task = images(factor_sizes=(5, 5, 5), vae_steps=10**6)
    task.fitted_tensors()
    train, validation, test = (
        drawn(task, each)[..., -1] for each in ("train", "validation", "test")
    )
    assert len(given[0].unique()) == 384_000
    assert torch.isin(torch.cat([train, validation]), given[0]).all()
    assert not torch.isin(test, given[0]).any()
    assert len(test.unique()) > 9000  # of 12,000, since scale, shape and orientation vary freely


def test_a_saved_model_keeps_its_vae_on_a_machine_that_would_train_another(tmp_path, monkeypatch):
    task = images(item_seed=1)
    model, options = tiny("gpt2", task), {"split": "test", "seed": 0}
    fl.train(model, task, steps=1, batch_size=1, out=tmp_path / "run", device="cpu", progress=False)
    model.save(tmp_path / "model")
    before = task.sample(4, **options)
    assert same_episodes(before, fl.load(tmp_path / "model").task.sample(4, **options))

    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(vae, "_LR", 1e-4)  # as other hardware would differ
    for folder in ("model", "run"):
        with pytest.warns(UserWarning, match="model.task has that VAE"):
            loaded = fl.load(tmp_path / folder)
        for each in (loaded.task, loaded.task.replace(fixed_fraction=0)):
            assert same_episodes(before, each.sample(4, **options))
        assert same_episodes(before, pickle.loads(pickle.dumps(loaded.task)).sample(4, **options))
    assert not (tmp_path / "elsewhere").exists()
    other = images(item_seed=1)
    assert not torch.allclose(before.x, other.sample(4, **options).x)
    with pytest.warns(UserWarning, match="model.task has that VAE"):
        loaded = fl.load(tmp_path / "model", task=other)
    assert same_episodes(before, loaded.task.sample(4, **options))
    assert not torch.allclose(before.x, other.sample(4, **options).x)


def test_a_missing_real_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.h5"):
        images(items="shapes3d", data=tmp_path / "absent.h5").sample(1)
