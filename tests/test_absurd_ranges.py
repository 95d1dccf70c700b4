"""A huge range or an endless iterator is refused before it is listed."""

import itertools

import pytest

import factorlens as fl
from helpers import regression, tiny

TASK = regression()
CALLS = {
    "evaluate": lambda values: fl.evaluate(tiny("implicit"), TASK, context_lengths=values),
    "compare": lambda values: fl.compare(tiny("implicit"), TASK, context_lengths=values),
    "algorithms": lambda values: fl.compare(tiny("implicit"), TASK, algorithms=values),
    "sites": lambda values: fl.probe(tiny("implicit"), TASK, "w", sites=values),
    "joint": fl.Joint,
}
OF_SEQUENCES = {
    "n_context": lambda values: TASK.sample(1, n_context=values),
    "targets": lambda values: fl.probe(tiny("implicit"), TASK, values),
    "position": lambda values: fl.Site("hook_embed", values),
    "frequencies": lambda values: fl.make_task("sinusoid", frequencies=values),
    "scale": lambda values: fl.make_task("gaussian_process", scale=values),
    "transitions": lambda values: fl.make_task("hidden_markov", transitions=values),
}


@pytest.mark.parametrize("end", [10**9, 10**30])
@pytest.mark.parametrize("name", CALLS | OF_SEQUENCES)
def test_a_huge_range(name, end):
    with pytest.raises(ValueError, match=r"limit|range\(1, 1"):
        (CALLS | OF_SEQUENCES)[name](range(1, end))


@pytest.mark.parametrize("name", CALLS)
def test_an_endless_iterator(name):
    with pytest.raises(ValueError, match="limit"):
        CALLS[name](itertools.repeat(1))
