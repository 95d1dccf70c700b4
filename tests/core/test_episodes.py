from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from helpers import classification


@pytest.fixture
def episodes():
    drawn = classification().sample(4, n_query=2, seed=0)
    return replace(drawn, extras={"text": list("abcd"), "mask": torch.arange(4)})


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (2, [2]),
        (-1, [3]),
        (slice(1, 3), [1, 2]),
        ([3, 0], [3, 0]),
        (torch.tensor(1), [1]),
        (torch.tensor([True, False, False, True]), [0, 3]),
    ],
)
def test_indexing_takes_the_same_rows_of_every_field(episodes, index, rows):
    part = episodes[index]
    assert torch.equal(part.x, episodes.x[rows])
    assert torch.equal(part.y, episodes.y[rows])
    assert torch.equal(part.latents["mapping"], episodes.latents["mapping"][rows])
    assert torch.equal(part.factors["factor_1"], episodes.factors["factor_1"][rows])
    assert part.extras["text"] == ["abcd"[row] for row in rows]
    assert part.extras["mask"].tolist() == rows


def test_moving_moves_every_tensor(episodes):
    moved = episodes.to("meta")
    tensors = [moved.x, moved.y, *moved.latents.values(), *moved.factors.values()]
    assert all(tensor.is_meta for tensor in [*tensors, moved.extras["mask"]])
    assert moved.extras["text"] == list("abcd")


def test_episodes_are_frozen(episodes):
    with pytest.raises(FrozenInstanceError):
        episodes.x_query = None


@pytest.mark.parametrize("field", ["y_context", "x_query", "y_query"])
def test_a_field_of_the_wrong_shape_is_named(episodes, field):
    with pytest.raises(ValueError, match=f"{field} has shape"):
        replace(episodes, **{field: getattr(episodes, field)[:3]})
