"""Many edits in one pass: the same episodes several times over, at sites that share a start."""

from contextlib import nullcontext

import pytest
import torch
from outsiders import language_model

import factorlens as fl
from factorlens.core.batch import UNSETTLED, Grades
from helpers import regression, scrambled, tiny

ROWS = torch.tensor([4, 0, 2] * 3)
HOOKS = ("blocks.0.hook_resid_post", "blocks.1.hook_mlp_out")
WORDS = ["go", "be", "understand", "quiz", "zigzag", "hop"]


def edits(model, sites, rows=slice(None)):
    """Each copy of an episode gets another shift, and at one site only."""
    shifts = torch.linspace(1, 3, len(ROWS)) * (
        torch.arange(len(ROWS)) % 2 == torch.arange(2)[:, None]
    )

    def hook_at(site, shift):
        def add(value, hook):
            value, at = value.clone(), model.locate(site).positions
            direction = torch.linspace(-1, 1, value.shape[-1])
            value[torch.arange(len(value))[:, None], at] += shift[rows, None, None] * direction
            return value

        return site.hook, add

    return getattr(model, "model", model).hooks(list(map(hook_at, sites, shifts)))


def recorded(batch, sites):
    shortcut = batch.shortcut(sites)
    shortcut.verify(shortcut.record(batch.episodes, torch.arange(len(batch.episodes)))[:2])
    assert shortcut.start(sites[0]) == shortcut.start(sites[1]) == shortcut.start(fl.Joint(sites))
    assert shortcut.skips_context(fl.Joint(sites))
    return shortcut


@torch.no_grad()
@pytest.mark.parametrize("kind", ["implicit", "gpt2"])
def test_our_models_resume_them_as_whole_passes_would(kind):
    model, episodes = scrambled(tiny(kind)), regression().sample(5, seed=0)
    sites = [fl.Site(hook, "query") for hook in HOOKS]
    shortcut = recorded(model.prepare(episodes), sites)
    with edits(model, sites):
        found = shortcut.resume(fl.Joint(sites), ROWS)
        torch.testing.assert_close(found, model.predict(episodes[ROWS]), atol=1e-4, rtol=0)
    assert len(found.unique()) == len(ROWS)


@torch.no_grad()
@pytest.mark.slow
def test_whole_answers_are_graded_as_if_each_copy_ran_alone(tmp_path):
    pairs = [(x, x.upper()) for x in WORDS]
    task = fl.make_task("text_relations", relations=pairs, n_context=2, held_out=0)
    model, episodes = fl.wrap(language_model("llama", tmp_path), task), task.sample(5, seed=0)
    batch = model.prepare(episodes).graded(episodes.y_query, episodes.y_query.roll(1, 0))
    sites = [fl.Site(hook, "readout") for hook in HOOKS]
    shortcut, joint, alone = recorded(batch, sites), fl.Joint(sites), []
    for copy in torch.arange(len(ROWS))[:, None]:
        with edits(model, sites, copy):
            answers = batch.answers(ROWS[copy])
            alone.append(batch.settled(answers, ROWS[copy], lambda _: nullcontext(), None, None))

    found, parts = torch.zeros_like(expected := torch.cat(alone)), batch.of_like_answers(ROWS, 4)
    assert sorted(torch.cat(parts).tolist()) == list(range(len(ROWS)))
    for part in parts:
        with edits(model, sites, part):
            found[part] = shortcut.resume(joint, ROWS[part])
    Grades.of(found).is_right.fill_(UNSETTLED)  # so that every copy has to go on
    found = batch.settled(found, ROWS, lambda part: edits(model, sites, part), shortcut, joint)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(Grades.of(found).log_prob.unique()) == len(ROWS)
