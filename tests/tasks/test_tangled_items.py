import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import factorlens as fl
from helpers import classification, tiny


def items(kind, split, **options):
    task = classification(items=kind, factor_sizes=(3, 4), **options)
    return task.sample(300, split=split, seed=0)


@pytest.mark.parametrize("factor", ["factor_0", "factor_1"])
def test_the_factors_are_there_but_only_untangled_ones_can_be_read_linearly(factor):
    def accuracy(kind, decoder):
        fit, test = (
            (each.x.flatten(0, 1), each.factors[factor].flatten())
            for each in (items(kind, "train"), items(kind, "test"))
        )
        return decoder.fit(*fit).score(*test)

    assert accuracy("tangled", LogisticRegression()) < 0.45
    assert accuracy("tangled", KNeighborsClassifier(1)) > 0.99
    assert accuracy("untangled", LogisticRegression()) == 1


def test_untangled_items_are_the_same_items_but_for_their_signs():
    tangled, untangled = items("tangled", "test"), items("untangled", "test")
    assert torch.equal(tangled.y, untangled.y)
    torch.testing.assert_close(tangled.x.norm(dim=-1), untangled.x.norm(dim=-1))
    assert tangled.x.square().mean() == pytest.approx(1, abs=0.05)
    # Both factors point the same way in a quarter of the styles.
    assert (tangled.x == untangled.x).all(-1).float().mean() == pytest.approx(0.25, abs=0.04)


def test_test_items_are_new_unless_none_is_held_out():
    def shared(**options):
        train, test = (items("tangled", split, **options).x for split in ("train", "test"))
        return {*map(tuple, train.flatten(0, 1).tolist())} & {
            *map(tuple, test.flatten(0, 1).tolist())
        }

    assert not shared()
    assert shared(held_out=0)


def test_the_items_never_change_and_a_saved_model_finds_them(tmp_path):
    tiny("gpt2", classification(items="tangled")).save(tmp_path)
    x = fl.load(tmp_path).task.render(torch.tensor([[[2, 1, 0, 5]]]), None)
    assert x[0, 0, :3].tolist() == pytest.approx([-1.8330, -0.1675, 0.5793], abs=1e-4)


@pytest.mark.slow
def test_the_in_weights_score_starts_low_and_rises_on_the_fixed_mapping():
    task = classification(items="tangled", factor_sizes=(3, 3), fixed_fraction=1)
    model = fl.make_model("gpt2", task, n_layers=1, d_model=32, d_mlp=64)
    options = {"ablate_attention": "identity", "n_episodes": 256, "controls": False}
    assert fl.in_weights_score(model, task, **options).score < 0.8
    fl.train(model, task, steps=120, lr=1e-2, progress=False)
    assert fl.in_weights_score(model, task, **options).score > 0.95
