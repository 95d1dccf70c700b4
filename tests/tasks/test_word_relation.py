from dataclasses import replace

import pytest
import torch

import factorlens as fl
from helpers import same_episodes, tiny

TASK = fl.make_task("word_relation")
FORMS = {
    "walk": (0, "walk", "walked", "walking"),
    "move": (1, "move", "moved", "moving"),
    "run": (2, "run", "ran", "running"),
}


def test_labels_and_factors_follow_the_verb_and_the_relation():
    episodes, seen = TASK.sample(500, n_query=2, seed=0), set()
    for row, verbs in enumerate(TASK.texts(episodes)):
        assert len(set(verbs)) == 7
        relation = int(episodes.latents["relation"][row])
        for item, verb in enumerate(verbs):
            if verb in FORMS:
                assert episodes.factors["conjugation"][row, item] == FORMS[verb][0]
                assert TASK.labels[episodes.y[row, item]] == FORMS[verb][1 + relation]
                seen.add((verb, relation))
    assert len(seen) == 9


def test_one_example_settles_the_relation():
    episodes = TASK.sample(64, n_context=1, seed=0)
    assert TASK.score(TASK.reference(episodes), episodes).all()
    answers = TASK.context_free(episodes).exp().gather(-1, episodes.y_query[..., None])
    torch.testing.assert_close(answers, torch.full_like(answers, 1 / 3))
    with pytest.raises(ValueError, match="No one relation"):
        TASK.posterior(replace(episodes, y_context=episodes.y_query))


def test_relations_can_be_left_out():
    task = TASK.replace(relations=["ing", "past"])
    episodes = task.sample(64, n_context=0, seed=0)
    assert episodes.latents["relation"].unique().tolist() == [1, 2]
    assert task.posterior(episodes)["relation"][0].tolist() == [0, 0.5, 0.5]
    for relations in ("past", [], ["plural"]):
        with pytest.raises(ValueError, match="copy"):
            TASK.replace(relations=relations)


def test_a_counterfactual_asks_about_a_verb_that_is_not_in_its_context():
    base, _, target = TASK.counterfactuals(256, "relation", seed=0)
    assert TASK.texts(base) == TASK.texts(target)
    assert all(len(set(verbs)) == 6 for verbs in TASK.texts(base))


def test_the_item_factor_can_be_read_from_our_own_models():
    score = fl.in_weights_score(tiny("gpt2", TASK, d_model=64), TASK, n_episodes=256)
    assert score.controls["raw_input"] > score.controls["constant"] + 0.2
    assert score.score > score.controls["constant"]


def test_own_verbs_are_saved_with_a_model(tmp_path):
    verbs = [("gå", "gick", "gående"), ("se", "såg", "seende")]
    task = fl.make_task("word_relation", verbs=verbs, n_context=1)
    tiny("gpt2", task).save(tmp_path)
    assert same_episodes(fl.load(tmp_path).task.sample(8, seed=0), task.sample(8, seed=0))
    with pytest.raises(ValueError, match="as many different verbs"):
        task.sample(1, n_context=2)
    with pytest.raises(ValueError, match="shape"):
        task.texts(TASK.sample(1))


@pytest.mark.parametrize(
    ("verbs", "message"),
    [
        (["run", "eat"], "three forms"),
        ([("go", "went")], "three forms"),
        ([("go", "went", "going")], "at least two"),
        ([("go", "went", "going"), ("put", "put", "putting")], "'put' is among"),
    ],
)
def test_bad_verbs_are_named(verbs, message):
    with pytest.raises(ValueError, match=message):
        fl.make_task("word_relation", verbs=verbs)
