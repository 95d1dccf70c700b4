"""The shapes and types that probes and erasure take."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import factorlens as fl
from helpers import Planted, PlantedRotate, Shift, noise_like, regression, tiny

TASK = regression(dim=2, n_context=6)
EXAMPLES = fl.Site("hook_embed", "y")
QUICK = {"n_episodes": 64, "controls": False}
FEATURES = noise_like(torch.empty(300, 3))


def own_x(episodes):
    return episodes.x_context


@pytest.mark.parametrize("analysis", [fl.probe, fl.erase])
@pytest.mark.parametrize("target", [own_x, lambda episodes: episodes.x[..., 0] > 0])
def test_a_function_that_may_be_per_position_must_be_declared(analysis, target):
    with pytest.raises(ValueError, match=r"per_position=True .* or per_position=False"):
        analysis(tiny("implicit", TASK), TASK, target, sites=EXAMPLES, **QUICK)


@pytest.mark.parametrize(
    ("position", "target"),
    [("y", own_x), ("y", lambda e: e.x), ("query", lambda e: e.x), ("last_example", own_x)],
)
def test_each_position_gets_its_own_label(position, target, tmp_path):
    model, site = tiny("implicit", TASK), fl.Site("hook_embed", position)
    result = fl.probe(model, TASK, target, sites=site, per_position=True, **QUICK)
    assert result.score > 0.999  # the embedding is linear in x
    result.probe.save(tmp_path / "probe")
    again = fl.load(tmp_path / "probe").score(
        model, TASK, target=target, n_context=3, n_episodes=20
    )
    assert again.score > 0.999


def test_positions_may_share_a_whole_context():
    model = tiny("implicit", TASK)
    result = fl.probe(model, TASK, own_x, sites=EXAMPLES, per_position=False, **QUICK)
    assert result.probe.weight.shape[1] == 6 * 2
    assert result.score < 0.2


def test_erasure_takes_a_label_for_each_position():
    model = tiny("implicit", TASK)
    result = fl.erase(model, TASK, own_x, sites=EXAMPLES, per_position=True, **QUICK)
    assert result.rank == 2
    assert result.probe_after.score < 0.05 < 0.999 < result.probe_after.controls["no_intervention"]


@pytest.mark.parametrize(
    ("target", "site", "message"),
    [
        ("w", EXAMPLES, "named target"),
        (lambda e: e.latents["w"], EXAMPLES, "6 positions"),
        (lambda e: e.latents["w"][:, 0], EXAMPLES, r"\[episodes, positions"),
        (own_x, fl.Site("hook_embed", "query"), "a label for each"),
    ],
)
def test_labels_that_cannot_be_per_position_are_refused(target, site, message):
    with pytest.raises(ValueError, match=message):
        fl.probe(tiny("implicit", TASK), TASK, target, sites=site, per_position=True, **QUICK)


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
@pytest.mark.parametrize(
    ("ids", "dtype"),
    [((0, 1, 2), np.uint32), ((3, 100, 255), np.uint8), ((7, 900, 50256), np.uint16)],
)
def test_class_ids_are_only_names(ids, dtype, estimator, tmp_path):
    labels = np.array(ids, dtype=dtype)[FEATURES.argmax(1)]
    plain, named = (
        fl.probe_tensors(FEATURES, each, estimator=estimator)
        for each in (FEATURES.argmax(1), labels)
    )
    assert (named.score, named.controls) == (plain.score, plain.controls)
    named.save(tmp_path / "result")
    probe, expected = fl.load(tmp_path / "result").probe, plain.probe(FEATURES[:9]).argmax(-1)
    for scores in (probe(FEATURES[:9]), FEATURES[:9] @ probe.weight + probe.bias):
        assert scores.argmax(-1).equal(torch.tensor(ids)[expected])


def test_ids_beyond_any_vocabulary_have_a_column_each_in_their_order():
    result = fl.probe_tensors(FEATURES, 10**15 * (1 + FEATURES.argmax(1)))
    assert (result.probe(FEATURES).argmax(-1) == FEATURES.argmax(1)).float().mean() > 0.95


def test_a_function_may_give_token_ids():
    def token(episodes):
        return np.array([50256, 11, 2043], dtype=np.uint16)[episodes.latents["k"]]

    model = PlantedRotate()
    by_id, by_name = (fl.erase(model, model.task, each, **QUICK) for each in (token, "k"))
    assert by_id.rank == 2
    assert by_id.score == by_name.score < by_id.controls["no_intervention"] == 1
    assert by_id.probe_after.controls["no_intervention"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint16])
def test_a_compact_cache_scores_as_its_values_do(dtype):
    cached = (1000 * FEATURES + 9000).to(dtype)  # squares of these overflow in float16
    labels = (1000 * FEATURES[:, 0] + 300 * noise_like(FEATURES[:, 0], 1)).half()
    found, expected = (
        fl.probe_tensors(*each, metric="mse")
        for each in [(cached, labels), (cached.float(), labels.float())]
    )
    assert found.score == pytest.approx(expected.score, rel=1e-5)
    assert found.controls == pytest.approx(expected.controls, rel=1e-5)


def test_a_model_from_inference_mode_is_probed_as_any_other():
    with torch.inference_mode():
        frozen = tiny("explicit_mlp", TASK)
    found, expected = (
        fl.probe(m, TASK, "w", **QUICK) for m in (frozen, tiny("explicit_mlp", TASK))
    )
    assert found.score == expected.score
    assert all(each.requires_grad for each in frozen.parameters())


def test_dropout_in_train_mode_is_off_while_probing_and_erasing():
    model, dropout = Planted(Shift(), ["a", "b"]), torch.nn.Dropout(0.5)
    model.dropout = dropout
    model.hook_bottleneck.register_forward_pre_hook(lambda _, args: dropout(args[0]))
    result = fl.erase(model.train(), model.task, "a", **QUICK)
    assert result.probe_after.controls["no_intervention"] > 0.999
    assert dropout.training


def test_on_a_short_list_the_interval_resamples_the_queries_inputs():
    words = [f"word {number}" for number in range(20)]
    lists = {name: [(word, f"{name} {word}") for word in words] for name in ("a", "b")}
    task = fl.make_task("text_relations", relations=lists, n_context=2)
    model, options = tiny("gpt2", task), {"sites": "hook_embed", "controls": False}
    few, many = (
        fl.probe(model, task, lambda each: each.x_query[:, 0] % 2, n_episodes=n, **options).interval
        for n in (128, 2048)
    )
    assert min(few[1] - few[0], many[1] - many[0]) > 0.4
