"""Lists of pairs as a task."""

import itertools
import json
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import factorlens as fl
from factorlens_tasks.text import pair_lists

SPLITS = ("train", "validation", "test")


def small_text_relations(folder):
    return {"relations": {n: [(f"w{x}", f"{n}{x}") for x in range(40)] for n in "ab"}}


def pairs(name, numbers):
    return [(f"w{number}", f"{name} {number}") for number in numbers]


def make(quiet=True, **lists):
    options = {n: lists.pop(n) for n in ("n_context", "held_out", "split_seed") if n in lists}
    relations = {name: pairs(name, numbers) for name, numbers in lists.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if quiet else "error")
        return fl.make_task("text_relations", relations=relations, **options)


def written(task, episodes):
    answers = [[task.labels[label] for label in row] for row in episodes.y.tolist()]
    return [list(zip(*row, strict=True)) for row in zip(task.texts(episodes), answers, strict=True)]


@given(st.integers(10, 120), st.integers(0, 100), st.integers(10, 120), st.integers(0, 9))
def test_queries_are_held_out_and_every_pair_is_from_the_episodes_list(n, start, m, seed):
    task = make(a=range(n), b=range(start, start + m), split_seed=seed, n_context=3)
    own = {s: {x for name in "ab" for x, _ in task.pairs(name, s)} for s in SPLITS}
    assert sum(map(len, own.values())) == len(task.inputs)
    for split in SPLITS:
        episodes = task.sample(40, split=split, seed=seed)
        for row, relation in zip(
            written(task, episodes), episodes.latents["relation"], strict=True
        ):
            assert set(row) <= set(task.pairs("ab"[relation]))
            assert len(set(row)) == 4
            assert {x for x, _ in row[:-1]} <= own["train"]
            assert row[-1][0] in own[split]


def test_every_ordered_context_is_as_likely():
    task = make(a=range(4), held_out=0, n_context=2)
    counts = Counter(map(tuple, task.sample(12_000, seed=0).x.tolist()))
    assert set(counts) == set(itertools.permutations(range(4), 3))
    assert max(abs(count - 500) for count in counts.values()) < 85


def test_another_long_list_moves_no_pair_to_another_split():
    alone, beside = make(a=range(200)), make(b=range(100, 400), a=range(200))
    assert alone.pairs("a", "test") == beside.pairs("a", "test")
    assert 25 < len(alone.pairs("a", "test")) < 55
    assert alone.pairs("a", "test") != make(a=range(200), split_seed=1).pairs("a", "test")


def test_counterfactuals_pair_only_relations_that_share_inputs():
    task = make(a=range(100), b=range(40, 160), c=range(500, 600), d=range(157, 260))
    base, source, target = task.counterfactuals(300, "relation", seed=0)
    found = zip(*(each.latents["relation"].tolist() for each in (base, target)), strict=True)
    assert set(found) == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert torch.equal(base.x, target.x)
    assert not torch.equal(source.x, target.x)
    for episodes in (base, source, target):
        for row, relation in zip(
            written(task, episodes), episodes.latents["relation"], strict=True
        ):
            assert set(row) <= set(task.pairs("ab"[relation]))
    with pytest.raises(ValueError, match="too few inputs for 50 examples"):
        make(a=range(200), b=range(150, 350)).counterfactuals(8, "relation", n_context=50)


def test_queries_repeat_once_the_shared_inputs_run_out():
    task = make(a=range(30), b=range(24, 60), held_out=0, n_context=4)
    base, _, target = task.counterfactuals(50, "relation", n_query=5, seed=0)
    assert torch.equal(base.x, target.x)
    changed = base.latents["relation"] != target.latents["relation"]
    assert changed.any()
    for row in task.texts(base[changed]):
        assert set(row) == {f"w{number}" for number in range(24, 30)}
        assert not set(row[:4]) & set(row[4:])


@pytest.mark.parametrize("step", [0, 100])
def test_memory_grows_only_with_the_number_of_pairs(step):
    task = make(**{f"r{n}": range(step * n, step * n + 100) for n in range(64)})
    assert sum(table.nbytes for table in vars(task._pools).values()) < 24 * 6400


def test_too_many_pairs_in_all_are_refused(monkeypatch):
    monkeypatch.setattr(pair_lists, "_MOST_PAIRS_IN_ALL", 50)
    with pytest.raises(ValueError, match="With 'b', the relations have over 50 pairs"):
        make(a=range(30), b=range(30))


@pytest.mark.parametrize(
    ("lists", "reason"),
    [
        ({"a": range(30)}, "only one relation"),
        ({"a": range(30), "b": range(30, 60)}, "share no input"),
        ({"a": range(30), "b": range(27, 60)}, "more than 3 inputs"),
    ],
)
def test_without_shared_inputs_there_are_no_counterfactuals(lists, reason):
    with pytest.raises(ValueError, match=reason):
        make(**lists).counterfactuals(4, "relation")


def test_it_says_when_the_query_gives_the_relation_away():
    assert make(quiet=False, a=range(60), b=range(60)).giveaway is None
    # Half of the queries settle it, and the rest are a toss-up.
    with pytest.raises(UserWarning, match="in 75% of episodes, where chance is 50%"):
        make(quiet=False, a=range(60), b=range(30, 90))


def test_the_posterior_is_the_share_of_episodes_that_each_relation_gives():
    lists = {"a": [(x, x) for x in "pqr"], "b": [*((x, x) for x in "pqst"), ("r", "s")]}
    with pytest.warns(UserWarning, match="gives the relation away"):
        task = fl.make_task("text_relations", relations=lists, n_context=1, held_out=0)
    episodes = task.sample(20_000, seed=0)
    kinds = torch.cat([episodes.x, episodes.y_context], 1).unique(dim=0, return_inverse=True)[1]
    posterior = task.posterior(episodes)["relation"][:, 1]
    assert ((posterior > 0.1) & (posterior < 0.9)).any()
    for kind in kinds.unique():
        share = episodes.latents["relation"][kinds == kind].float().mean().item()
        assert posterior[kinds == kind][0] == pytest.approx(share, abs=0.03)
    # A toss-up between two answers is not scored as both.
    even = make(a=range(60), b=range(60))
    episodes = even.sample(2000, seed=0)
    assert even.score(even.context_free(episodes), episodes).mean() == pytest.approx(0.5, abs=0.04)
    assert not even.score(torch.zeros(2000, 1, even.y.width), episodes).any()


def test_relations_come_by_name_as_paths_or_alone(tmp_path):
    (tmp_path / "first.json").write_text(json.dumps(pairs("a", range(20))))
    rows = "".join(f"{x};{y}\n" for x, y in pairs("b", range(20)))
    (tmp_path / "second.csv").write_text(f"Input;Output\n{rows}")
    paths = [tmp_path / "first.json", tmp_path / "second.csv"]
    task = fl.make_task("text_relations", relations=paths)
    assert task.class_names == {"relation": ("first", "second")}
    assert sorted(task.pairs("second")) == sorted(pairs("b", range(20)))
    assert len(repr(make(a=range(500)).with_latent_pool(1))) < 150
    short = fl.make_task("text_relations", relations=pairs("a", range(6)))
    assert (short.n_context, len(short.pairs("relation", "test"))) == (3, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relations": {"a": pairs("a", range(2))}}, "Add pairs"),
        ({"relations": {"a": pairs("a", range(10))}, "n_context": 8}, "need 9 for training"),
        ({"relations": {}}, "0 relations"),
        ({"relations": {"a": pairs("a", range(10))}, "held_out": 1}, "leaves no pairs"),
        ({"relations": ["x/a.json", "y/a.json"]}, "one name"),
        ({"relations": {"cat": "cats", "dog": "dogs"}}, "For one list from inputs to answers"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        fl.make_task("text_relations", **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_todd_et_als_ten_lists_load_together(reference_dir):
    paths = sorted((reference_dir / "relations").glob("*.json"))
    task = fl.make_task("text_relations", relations=paths)
    for path in paths:
        listed = {(each["input"], each["output"]) for each in json.loads(path.read_text())}
        assert set(task.pairs(path.stem)) <= listed
        assert len(task.pairs(path.stem)) >= 0.9 * len(listed)
    base, _, target = task.counterfactuals(200, "relation", seed=0)
    assert len(base.latents["relation"].unique()) == 10
    assert max(base.y.max(), target.y.max()) < len(task.labels)
