import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier

import factorlens as fl


def steps(first, second):
    return lambda a, b, c: (b - a, c - b) == (first, second)


# The seven that puzzles use come first, in the latent's order.
RULES = [
    steps(0, 0),
    lambda a, b, c: c == a + b,
    steps(-1, -2),
    lambda a, b, c: c == a - b,
    steps(2, 2),
    lambda a, b, c: a != b and c == min(a, b),
    lambda a, b, c: a != b and c == max(a, b),
    *(steps(*pair) for pair in [(1, 1), (-1, -1), (-2, -2), (1, 2), (2, 1), (-2, -1)]),
]
BOTH = pytest.mark.parametrize("distractors", ["paired", "authors"])


@BOTH
def test_every_row_fits_its_rule_and_no_other(distractors):
    episodes = fl.make_task("raven", distractors=distractors).sample(500, n_query=2, seed=0)
    rows = torch.cat([episodes.x, episodes.y[:, :, None]], dim=2).long()
    assert (rows.min(), rows.max()) == (1, 39)
    rules = episodes.latents["rules"][:, None].expand(-1, 4, -1)
    for row, rule in zip(rows.mT.reshape(-1, 3).tolist(), rules.flatten().tolist(), strict=True):
        assert [number for number, fits in enumerate(RULES) if fits(*row)] == [rule]


@BOTH
@pytest.mark.parametrize("split", ["train", "ood"])
def test_every_puzzle_has_exactly_one_right_candidate(distractors, split):
    episodes = fl.make_task("raven", distractors=distractors).sample(2000, split=split, seed=0)
    puzzles = zip(
        episodes.latents["rules"].tolist(),
        episodes.x_query[:, 0].tolist(),
        episodes.extras["candidates"][:, 0].tolist(),
        episodes.extras["answer"][:, 0].tolist(),
        strict=True,
    )
    for rules, (a, b), candidates, answer in puzzles:
        assert len(set(map(tuple, candidates))) == 8
        right = [
            number
            for number, c in enumerate(candidates)
            if all(RULES[rule](a[k], b[k], c[k]) for k, rule in enumerate(rules))
        ]
        assert right == [answer]


def test_300_of_2401_combinations_are_held_out_and_each_rule_is_on_both_sides():
    task = fl.make_task("raven")
    every = torch.cartesian_prod(*[torch.arange(7)] * 4)
    held_out = task.in_split({"rules": every}, "ood")
    assert held_out.sum() == 300
    for side in (every[held_out], every[~held_out]):
        assert all(len(column.unique()) == 7 for column in side.T)


def accuracy_without_context(distractors, fit_split, test_split):
    """Trees score each candidate from itself, the last row, and the other candidates."""
    task = fl.make_task("raven", distractors=distractors)

    def features(split, n, seed):
        episodes = task.sample(n, split=split, seed=seed)
        c = episodes.extras["candidates"][:, 0].float()
        a, b = (each.expand_as(c) for each in episodes.x_query.unbind(2))
        shared = (c[:, :, None] == c[:, None]).sum(2)
        columns = [c, a, b, b - a, c - a, c - b, c - a - b, c - a + b, shared]
        columns += [c - c.mean(1, keepdim=True), shared.sum(-1, keepdim=True)]
        return torch.cat(columns, dim=-1).flatten(0, 1).numpy(), episodes.extras["answer"][:, 0]

    x, answer = features(fit_split, 8000, 0)
    is_answer = torch.nn.functional.one_hot(answer, 8).flatten().numpy()
    trees = HistGradientBoostingClassifier(random_state=0, early_stopping=False).fit(x, is_answer)
    x, answer = features(test_split, 4000, 1)
    chosen = torch.from_numpy(trees.decision_function(x)).reshape(-1, 8).argmax(-1)
    return float((chosen == answer).float().mean())


@pytest.mark.parametrize("splits", [("train", "validation"), ("train", "ood"), ("ood", "ood")])
def test_paired_distractors_give_nothing_away(splits):
    assert accuracy_without_context("paired", *splits) == pytest.approx(1 / 8, abs=0.03)


def test_the_same_trees_do_find_the_leak_in_the_authors_distractors():
    assert accuracy_without_context("authors", "train", "validation") > 0.4


@BOTH
def test_the_reference_solves_every_puzzle_from_one_row(distractors):
    task = fl.make_task("raven", distractors=distractors)
    episodes = task.sample(500, n_context=1, n_query=3, split="test", seed=0)
    assert torch.equal(task.posterior(episodes)["rules"].argmax(-1), episodes.latents["rules"])
    assert task.score(task.reference(episodes), episodes).all()


def test_the_nearest_candidate_is_the_one_chosen():
    task = fl.make_task("raven")
    episodes = task.sample(100, seed=0)
    for number in range(8):
        score = task.score(episodes.extras["candidates"][:, :, number] + 0.2, episodes)
        assert torch.equal(score.bool(), episodes.extras["answer"] == number)


def test_the_context_free_answer_is_as_good_as_the_commonest_third_cell():
    task = fl.make_task("raven", distractors="authors")
    seen, episodes = task.sample(100_000, n_context=0, seed=0), task.sample(4000, seed=1)
    cells = (*seen.x_query.long().unbind(2), seen.y_query.long())
    counts = torch.zeros(40, 40, 40).index_put_(cells, torch.tensor(1.0), accumulate=True)
    commonest = counts.argmax(-1)[episodes.x_query.long().unbind(2)].float()
    ours, counted = (
        task.score(a, episodes).mean() for a in (task.context_free(episodes), commonest)
    )
    assert ours > counted - 0.02 > 0.25
