"""One of our models reads numbers, which mean nothing under a task that codes them otherwise."""

import pytest
import torch

import factorlens as fl
from helpers import regression, tiny

PAIRS = [(x, x.upper()) for x in "abcdefghijklmnopqrst"]
FEW = {"n_episodes": 16, "context_lengths": [], "controls": False}


def test_an_edited_list_is_refused_and_the_same_texts_are_not():
    task = fl.make_task("text_relations", relations=PAIRS)
    model = tiny("implicit", task)
    with pytest.raises(ValueError, match="numbers its texts differently"):
        fl.evaluate(model, task.replace(relations=[("z", "A"), *PAIRS[1:]]), **FEW)
    same = fl.evaluate(model, task.replace(relations=PAIRS[::-1]), **FEW)
    assert same.score == fl.evaluate(model, task, **FEW).score


def test_another_fit_of_the_task_is_refused():
    class Encoded(type(regression())):
        scale = 1.0

        def fitted_tensors(self):
            return {"scale": torch.tensor(self.scale)}

    model, other = tiny("implicit", Encoded()), Encoded()
    assert fl.evaluate(model, other, **FEW).score == fl.evaluate(model, model.task, **FEW).score
    vars(other)["scale"] = 2.0
    with pytest.raises(ValueError, match="encodes its items differently"):
        fl.evaluate(model, other, **FEW)
