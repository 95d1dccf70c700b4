"""Many interventions in one pass give what each gives in a pass of its own."""

import letters
import pytest
import torch

import factorlens as fl
from factorlens.analysis.engine.edits import Edit, editing
from factorlens.analysis.engine.hooks import borrowed, heads_of
from factorlens.analysis.engine.runner import Runner, collect
from factorlens.core.batch import Grades
from helpers import noise_like, scrambled, tiny


def native():
    model = scrambled(tiny("gpt2"))
    return model, model.task, model.blocks


def language():
    task = letters.task_of("one", "long", "capital")
    model = fl.wrap(letters.boot(), task, template=letters.TEMPLATE)
    return model, task, model.model.blocks


@pytest.mark.parametrize("position", ["query", "y"])
@pytest.mark.parametrize("subject", [native, pytest.param(language, marks=pytest.mark.slow)])
def test_edits_that_start_at_one_block_share_a_pass(subject, position):
    model, task, blocks = subject()
    episodes, calls = task.sample(6, seed=0), []
    with borrowed(model):
        sites = [fl.Site(each.hook, position, head=each.head) for each in heads_of(model, episodes)]
        values = collect(model, episodes, sites)
        edits = {s: [Edit(s, 5 * noise_like(values[s], n))] for n, s in enumerate(sites)}
        runner = Runner(model, task, model.prepare(episodes), edit=sites)
        with blocks[1].mlp.register_forward_hook(lambda *_: calls.append(None)):
            found = dict(runner.run(edits))
        assert len(calls) == (1 if position == "query" else 2) < len(sites)
        for site, own in edits.items():
            with editing(model, own):
                torch.testing.assert_close(
                    found[site], model.predict(episodes), atol=1e-4, rtol=1e-4
                )
    assert not torch.allclose(found[sites[0]], found[sites[1]], atol=1e-3)


@pytest.mark.slow
def test_whole_answers_are_settled_under_their_own_edit():
    model, task, _ = language()
    episodes, site = task.sample(24, seed=0), fl.Site("blocks.0.hook_resid_post", "readout")
    with borrowed(model):
        own = collect(model, episodes, [site])[site]
        edits = {shift: [Edit(site, own.roll(shift, 0))] for shift in range(4)}
        batch = model.prepare(episodes).graded(episodes.y_query, episodes.y_query)
        for shift, found in Runner(model, task, batch, edit=[site]).run(edits):
            [(_, alone)] = Runner(model, task, batch).run({shift: edits[shift]})
            torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)
            assert (Grades.of(found).is_right.mean() > 0.8) == (shift == 0)
