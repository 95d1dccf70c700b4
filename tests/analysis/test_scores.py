import pytest
import torch

import factorlens as fl
from helpers import Shift, classification, regression, tiny

ONE_HOT = classification(factor_sizes=(5, 5, 4), items="one_hot", n_context=12)


@pytest.mark.parametrize("mode", ["zero", "identity"])
@pytest.mark.parametrize("kind", ["gpt2", "lstm"])
def test_the_in_weights_score_is_the_mean_of_the_factors_probes(kind, mode):
    model = tiny(kind, ONE_HOT, d_model=6, n_layers=1)
    options = {"ablate_attention": mode, "n_episodes": 64, "controls": False}
    each = [fl.probe(model, ONE_HOT, name, **options).score for name in ONE_HOT.factors]
    result = fl.in_weights_score(model, ONE_HOT, **options)
    assert result.score == pytest.approx(sum(each) / 3)
    assert 0.3 < result.score < 0.95
    assert result.probe.ablate_attention == mode


def test_the_in_weights_score_ignores_what_attention_brings(tmp_path):
    model, site = fl.make_model("constructed", ONE_HOT), fl.Site("blocks.0.hook_resid_post", "y")
    options = {"n_episodes": 64, "controls": False}
    assert fl.probe(model, ONE_HOT, "factors", sites=site, **options).score == 1
    assert fl.in_weights_score(model, ONE_HOT, sites=site, **options).score < 0.4
    result = fl.in_weights_score(model, ONE_HOT, n_episodes=64)
    assert result.score == result.controls["raw_input"] == 1
    assert result.controls["shuffled_labels"] < 0.4
    result.save(tmp_path)
    assert fl.load(tmp_path).probe.score(model, ONE_HOT, n_episodes=32).score == 1


def test_the_in_context_score_finds_the_factor_where_the_construction_computes_it():
    result = fl.in_context_score(fl.make_model("constructed", ONE_HOT), ONE_HOT, n_episodes=256)
    first, second, third = result.to_frame().query("control == 'model'")["score"]
    assert (result.target, result.site.layer) == ("factor", 2)
    assert max(first, second) < 0.45
    assert third == pytest.approx(result.controls["bayes"], abs=0.02)


def test_the_icl_score_is_the_difference_of_two_accuracies(tmp_path):
    model = fl.make_model("constructed", ONE_HOT)
    result = fl.icl_score(model, ONE_HOT, n_episodes=1024)
    with_context = fl.evaluate(model, ONE_HOT, n_episodes=1024, context_lengths=[])
    assert result.to_frame()["raw"][0] == pytest.approx(with_context.score)
    chance = (1 / 5 + 1 / 5 + 1 / 4) / 3
    assert result.score == pytest.approx(with_context.score - chance, abs=0.04)
    assert result.interval[0] < result.score < result.controls["reference"]
    result.save(tmp_path)
    assert repr(fl.load(tmp_path)) == repr(result)


def test_in_a_regression_it_is_the_drop_in_error():
    task = regression(n_context=20)
    result = fl.icl_score(tiny("gpt2", task), task, n_episodes=4096)
    assert result.controls["reference"] == pytest.approx(2.0, abs=0.25)  # the variance of w·x
    assert abs(result.score) < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.icl_score(tiny("implicit"), regression()), "causal model"),
        (lambda: fl.in_weights_score(tiny("gpt2"), regression()), "item factors"),
        (
            lambda: fl.in_weights_score(tiny("gpt2", ONE_HOT), ONE_HOT, ablate_attention=False),
            "mode",
        ),
        (lambda: fl.evaluate(tiny("gpt2"), regression(), flip_labels=0.5), "class labels"),
        (lambda: fl.evaluate(tiny("gpt2", ONE_HOT), ONE_HOT, flip_labels=25), "share"),
        (lambda: fl.track_scores(every=0), "every"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("share", [0.25, 0.3, 1])
def test_flipping_changes_that_share_of_the_context_and_nothing_else(share):
    model, seen = tiny("gpt2", ONE_HOT), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    options = {"n_episodes": 256, "context_lengths": []}
    fl.evaluate(model, ONE_HOT, **options)
    result = fl.evaluate(model, ONE_HOT, flip_labels=share, **options)
    plain, flipped = seen
    changed = (plain.y_context != flipped.y_context).float()
    assert ((changed.sum(1) - 12 * share).abs() < 1).all()
    assert changed.mean().item() == pytest.approx(share, abs=0.01)
    assert (changed.mean(0) - share).abs().max() < 0.12
    assert torch.equal(plain.x, flipped.x)
    assert torch.equal(plain.y_query, flipped.y_query)
    assert result.reference is None
    assert f"{100 * share:g}%" in repr(result)


def test_the_callback_records_the_scores_and_leaves_training_as_it_was(tmp_path):
    options = {"steps": 5, "device": "cpu", "progress": False}
    tracker = fl.track_scores(every=3, n_episodes=128)
    run = fl.train(tiny("gpt2", ONE_HOT), ONE_HOT, callbacks=[tracker], out=tmp_path, **options)
    plain = fl.train(tiny("gpt2", ONE_HOT), ONE_HOT, **options)
    assert run.model.fingerprint() == plain.model.fingerprint()
    scored = run.history.dropna(subset="icl").set_index("step")
    assert scored.index.tolist() == [0, 3, 5]
    assert scored["icl"][5] == fl.icl_score(run.model, ONE_HOT, n_episodes=128).score
    direct = fl.in_context_score(run.model, ONE_HOT, n_episodes=128, controls=False)
    assert scored["in_context"][5] == direct.score
    assert scored["in_weights"][5] in scored.loc[5, ["in_weights/0", "in_weights/1"]].tolist()

    reloaded = fl.Run.load(tmp_path)
    over_time = [list(line.get_ydata()) for line in fl.plot_scores(reloaded).lines]
    assert over_time == [scored[name].tolist() for name in ("in_weights", "in_context", "icl")]
    by_layer = fl.plot_scores(reloaded, by="layer").lines[1]
    assert list(by_layer.get_ydata()) == direct.to_frame()["score"].tolist()
    with pytest.raises(ValueError, match=r"only at \[0, 3, 5\]"):
        fl.plot_scores(run, by="layer", step=4)
    with pytest.raises(ValueError, match="track_scores"):
        fl.plot_scores(plain)


def test_a_task_without_item_factors_goes_without_that_score():
    callbacks = [fl.track_scores(n_episodes=80)]
    run = fl.train(tiny("gpt2", Shift()), Shift(), steps=1, callbacks=callbacks, progress=False)
    assert {"icl", "in_context"} == {"icl", "in_context", "in_weights"} & set(run.history)
