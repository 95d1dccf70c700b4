import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import factorlens as fl
from helpers import noise_like

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


@given(shapes, st.integers(2, 5))
def test_categorical_agrees_with_torch(shape, n_classes):
    variable = fl.Categorical(n_classes, shape)
    labels = noise_like(torch.empty(4, 3, *shape, n_classes)).argmax(-1)
    logits = noise_like(torch.empty(4, 3, variable.width), seed=1)
    one_hots = variable.encode(labels)
    assert torch.equal(variable.unflatten(one_hots), F.one_hot(labels, n_classes).float())
    assert (variable.score(one_hots, labels) == 1).all()
    expected = F.cross_entropy(variable.unflatten(logits).movedim(-1, 1), labels)
    torch.testing.assert_close(variable.loss(logits, labels).mean(), expected)


@given(shapes)
def test_continuous_agrees_with_torch(shape):
    variable, values = fl.Continuous(shape), noise_like(torch.empty(4, 3, *shape))
    predictions = noise_like(torch.empty(4, 3, variable.width), seed=1)
    assert torch.equal(variable.unflatten(variable.encode(values)), values)
    expected = F.mse_loss(variable.unflatten(predictions), values)
    torch.testing.assert_close(variable.loss(predictions, values).mean(), expected)


def test_a_loss_never_broadcasts():
    with pytest.raises(ValueError, match="has shape"):
        fl.Continuous(1).loss(torch.zeros(4, 3, 1), torch.zeros(4, 1, 1))
