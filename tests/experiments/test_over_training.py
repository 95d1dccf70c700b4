import gc
import math
import weakref
from dataclasses import replace
from functools import cache, partial

import lookup
import numpy as np
import pytest
import torch
from scipy import stats

import factorlens as fl
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.result import Row
from helpers import regression, tiny

TASK = regression()
MODEL = tiny("implicit", TASK)
QUICK = {"n_episodes": 64, "context_lengths": []}
STEPS = np.arange(0, 201, 10)


@cache
def evaluation():
    return fl.evaluate(MODEL, TASK, controls=False, **QUICK)


def curve_of(*runs, margin=None, steps=None, metric=None):
    """Of an analysis that gives these numbers, one run after the other."""
    values = iter(np.concatenate(runs).tolist())

    def analysis(model, task):
        value = next(values)
        if metric:
            rows = (Row("model", value, value - margin, value + margin),)
            return replace(evaluation(), metric=metric, _rows=rows)
        return value if margin is None else Estimate(value, value - margin, value + margin)

    steps = steps or [range(0, 10 * len(each), 10) for each in runs]
    return fl.over_training([dict.fromkeys(e, MODEL) for e in steps], analysis, progress=False)


def rise(at, width=8):
    return 1 / (1 + np.exp((at - STEPS) / width))


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def trained(seed=0, **options):
    model, options = tiny("implicit", TASK, seed=seed), {"steps": 4, "keep": 2, **options}
    return fl.train(model, TASK, seed=seed, progress=False, **options)


@pytest.fixture(scope="module")
def run():
    return trained()


@pytest.mark.parametrize("margin", [None, 0.04])
@pytest.mark.parametrize("scale", [1, -1, 1e-6])
def test_the_onset_is_where_a_rise_or_a_fall_is_halfway(scale, margin):
    values = scale * (0.2 + rise(84) + 0.02 * noise(len(STEPS)))
    onset = curve_of(values, margin=margin and margin * abs(scale)).onset
    assert onset.step == pytest.approx(84, abs=2)
    assert (onset.low, onset.high) == (80, 90)


def test_the_interval_ends_at_snapshots_that_are_surely_on_each_side():
    assert curve_of([0, 0.1, 0.45, 0.55, 1], margin=0.08).onset == pytest.approx((25, 10, 40))


@pytest.mark.slow
def test_the_interval_covers_the_onset_of_many_noisy_snapshots():
    steps = np.arange(0, 200, 3)
    onsets = []
    for values in 1 / (1 + np.exp((84 - steps) / 15)) + 0.1 * noise((100, len(steps))):
        rows = (
            (0, n, "", None, "r2", v, v - 0.196, v + 0.196, None)
            for n, v in zip(steps, values, strict=True)
        )
        onsets.append(fl.Curve(results={}, _rows=tuple(rows)).onset)
    assert sum(each.low <= 84 <= each.high for each in onsets) >= 95


def test_a_change_for_the_worse_is_no_onset():
    def onset(values, metric):
        return curve_of(values, margin=0.005, metric=metric).onset

    assert onset(1 - rise(84), "accuracy") is onset(rise(84), "mse") is None
    assert onset(0.9 + 0.05 * rise(20) - 0.8 * rise(100), "r2") is None
    assert (
        onset(rise(84), "accuracy")
        == onset(1 - rise(84), "mse")
        == pytest.approx((84, 80, 90), 0.01)
    )
    spiking = 1 + 5 * (STEPS == 10) - rise(84)
    assert onset(spiking, "mse").step == pytest.approx(84, abs=1)


def test_a_seed_that_drifts_the_other_way_leaves_the_others_their_onsets():
    curve = curve_of(rise(75), rise(95), -0.1 * rise(50), margin=0.01)
    assert [each and round(each.step) for each in curve.onsets] == [75, 95, None]


def test_a_skewed_interval_counts_by_its_own_ends():
    errors = iter(Estimate(each, 0.7 * each, 2.5 * each) for each in (1, 0.8, 0.3, 0.1, 0.02))
    curve = fl.over_training(dict.fromkeys(range(5), MODEL), lambda m, t: next(errors))
    assert curve.onset == pytest.approx((1.58, 1, 3))  # 0.3 may be 0.75, so it is not surely past


@pytest.mark.parametrize("n_steps", [7, 8, 9, 10])
def test_what_fades_has_an_onset_with_any_number_of_snapshots(n_steps):
    values = [0.01, 0, 0.9, 1, 0.8, 0.3, 0.1, 0.11, 0.1, 0.1][:n_steps]
    assert curve_of(values, margin=0.02).onset == pytest.approx((15.6, 10, 20), abs=0.1)


def test_an_attention_score_that_creeps_up_has_no_onset():
    def onset(values):
        rows = (
            (0, n, "induction", None, "induction", v, None, None, None)
            for n, v in enumerate(values)
        )
        return fl.Curve(results={}, _rows=tuple(rows)).onset

    assert onset(np.linspace(0.01, 0.05, 20)) is None
    assert onset([0.01, 0.02, 0.9]) == pytest.approx((1.49, 1, 2), abs=0.01)


def test_lambdas_that_all_see_the_last_step_are_refused():
    models = {0: MODEL, 1: tiny("implicit", TASK, seed=1)}
    with pytest.raises(ValueError, match="step=step"):
        fl.over_training({step: lambda: models[step] for step in models}, scaled)  # noqa: B023
    fl.over_training({step: lambda step=step: models[step] for step in models}, scaled)


def test_what_forms_and_fades_has_its_onset_on_the_way_up():
    assert curve_of(rise(50) - rise(150), margin=0.02).onset.step == pytest.approx(50, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("n_steps", [3, 6, 8, 21])
@pytest.mark.parametrize("margin", [None, 1.96])
def test_flat_noise_has_no_onset(n_steps, margin):
    onsets = [curve_of(each, margin=margin).onset for each in noise((60, n_steps), seed=1)]
    assert sum(each is not None for each in onsets) <= 2


def test_jitter_beyond_the_intervals_is_no_onset_and_nor_is_a_slight_drift():
    assert curve_of(*noise((5, 20)), margin=0.01).onset is None
    assert curve_of(np.linspace(0.5, 0.51, 20)).onset is None
    assert curve_of(np.linspace(0.5, 0.51, 20), margin=0.02).onset is None
    assert curve_of([1.0] * 10).onset is curve_of([math.nan] * 3).onset is None


def test_a_run_that_learns_nothing_has_no_onset():
    model = lookup.untrained()
    idle = fl.train(model, model.task, steps=8, keep=1, lr=1e-6, batch_size=8, progress=False)
    curve = fl.over_training(idle, fl.evaluate, progress=False, **QUICK)
    assert curve.onset is None
    assert repr(curve).endswith("None")


def test_seeds_give_a_student_interval_that_is_no_finer_than_the_snapshots():
    curve = curve_of(rise(75), rise(95), rise(115), margin=0.01)
    assert [each.step for each in curve.onsets] == pytest.approx([75, 95, 115], abs=0.1)
    ends = stats.t.interval(0.95, 2, 95, 20 / 3**0.5)
    assert curve.onset == pytest.approx((95, *ends), abs=0.1)
    assert curve_of(rise(95), rise(95), margin=0.01).onset == pytest.approx((95, 90, 100), abs=0.1)


def test_a_seed_without_an_onset_leaves_the_interval_without_an_end():
    curve = curve_of(rise(95), 0 * STEPS, margin=0.01)
    assert curve.onsets[1] is None
    assert curve.onset == pytest.approx((95, 90, math.inf), abs=0.1)


def test_a_seed_that_stalls_on_a_plateau_has_no_onset_beside_one_that_goes_on():
    stalled = 0.2 * rise(30)
    assert curve_of(stalled + rise(150), stalled, margin=0.01).onsets[1] is None
    assert all(curve_of(5 - 5 * rise(50), 1 - rise(50), margin=0.01).onsets)  # losses start apart


def test_each_point_is_the_analysis_of_that_snapshot(run):
    runs = [run, trained(seed=1)]
    curve = fl.over_training(runs, fl.probe, "w", n_episodes=64, progress=False)
    table = curve.to_frame().set_index(["run", "step", "measure"])
    assert list(curve.results) == [(number, step) for number in (0, 1) for step in (0, 2, 4)]
    own = fl.probe(runs[1].snapshots[2], TASK, "w", n_episodes=64)
    assert tuple(table.loc[(1, 2, "score"), ["score", "low", "high"]]) == (own.score, *own.interval)
    assert table.loc[(1, 2, "untrained"), "score"] == own.controls["untrained"]
    assert curve.measures == ["score"]
    assert curve["untrained"].measures == ["untrained"]
    with pytest.raises(ValueError, match="score"):
        curve["scor"]


def test_another_task_can_be_given(run):
    other, tasks = regression(n_context=3), []
    fl.over_training(run, lambda model, task: tasks.append(task) or 0, task=other, progress=False)
    fl.over_training(run, lambda model, task: tasks.append(task) or 0, other, progress=False)
    assert tasks == [other] * 6


@pytest.mark.slow
def test_a_circuit_forms_between_an_untrained_and_a_trained_model():
    models = {0: lookup.untrained(), 500: lookup.trained()}
    curve = fl.over_training(models, fl.circuit, "table", n_edges=0, n_episodes=64, progress=False)
    assert math.isnan(curve.results[0, 0].score)
    assert curve.onset == pytest.approx((250, 0, 500))
    before, after = curve["induction"].to_frame()["score"]
    assert before < 0.3 < 0.6 < after
    assert curve["induction"].onset == pytest.approx((250, 0, 500))
    routed = fl.over_training(models, fl.routes, "table", n_episodes=32, progress=False)
    assert routed.to_frame().query("measure == 'score'")["score"].iloc[-1] > 0.9


@pytest.mark.slow
def test_an_audit_gives_its_findings_and_is_saved_whole(tmp_path, capsys):
    model = fl.load("linear-regression-explicit")
    models, options = {0: model.untrained(0), 9: model}, {"n_episodes": 128, "steps": 10}
    curve = fl.over_training(models, fl.audit, "w[0]", maps=False, progress=False, **options)
    assert not capsys.readouterr().err
    assert curve["w[0]_used"].to_frame()["score"].tolist() == [0, 1]
    assert curve["w[0]_mechanism"].to_frame()["text"].iloc[-1] == "summary"
    assert curve["w[0]_response"].onset
    assert curve["w[0]_used"].onset == (4.5, 0, 9)
    curve.save(tmp_path)
    loaded = fl.load(tmp_path)
    assert repr(loaded) == repr(curve)
    assert repr(loaded.results[0, 9]) == repr(curve.results[0, 9])


def test_a_dict_of_results_numbers_and_texts_is_saved_and_loaded(run, tmp_path):
    def analysis(model, task):
        norm = next(model.parameters()).norm()
        return {"loss": fl.evaluate(model, task, **QUICK), "norm": norm, "note": "a", "gap": None}

    curve = fl.over_training(run, analysis, progress=False)
    assert curve.measures == ["loss", "norm"]
    curve.save(tmp_path)
    assert fl.load(tmp_path).to_frame().equals(curve.to_frame())


def test_checkpoints_are_made_one_at_a_time_and_in_order():
    alive, made = weakref.WeakSet(), []

    def make(seed):
        assert not alive
        alive.add(model := tiny("implicit", TASK, seed=seed))
        made.append(seed)
        model.cycle = [model]
        return model

    gc.disable()
    try:
        fl.over_training({s: partial(make, s) for s in (8, 1)}, lambda m, t: 0, progress=False)
    finally:
        gc.enable()
    assert made == [1, 8]


def norm_of(model, task, calls, stop):
    """`stop` names a file. While it is there, the second call is interrupted."""
    with calls.open("a") as file:
        file.write("x")
    if stop.exists() and calls.stat().st_size == 2:
        raise KeyboardInterrupt
    return sum(each.norm() for each in model.parameters())


def test_it_resumes_after_an_interruption(run, tmp_path):
    calls, stop = tmp_path / "calls", tmp_path / "stop"
    follow = partial(fl.over_training, run, norm_of, calls, stop, progress=False)
    stop.touch()
    with pytest.raises(KeyboardInterrupt):
        follow(out=tmp_path / "out")
    stop.unlink()
    resumed = follow(out=tmp_path / "out")
    assert calls.stat().st_size == 4  # the first snapshot once, and the interrupted one twice
    assert follow(out=tmp_path / "out").to_frame().equals(resumed.to_frame())
    assert calls.stat().st_size == 4
    assert follow().to_frame().equals(resumed.to_frame())


def test_other_weights_hooks_or_options_never_get_a_kept_result(run, tmp_path):
    def halved(activation, hook):
        return activation / 2

    hooked = trained(hooks=[("hook_embed", halved)])
    cases = [(run, 0), (run, 1), (trained(seed=1), 0), (hooked, 0), (hooked.with_hooks([]), 0)]
    scores = set()
    for own, seed in cases:
        follow = partial(fl.over_training, own, fl.evaluate, seed=seed, progress=False, **QUICK)
        kept = follow(out=tmp_path)
        assert kept.to_frame().equals(follow().to_frame())
        scores.add(kept.results[0, 4].score)
    assert len(scores) == len(cases)


SCALE = 1.0


def scaled(model, task):
    return SCALE


def test_results_of_other_code_are_refused_until_they_are_accepted(run, tmp_path, monkeypatch):
    follow = partial(fl.over_training, run, scaled, out=tmp_path, progress=False)
    follow()
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    with pytest.raises(FileExistsError, match="SCALE has changed"):
        follow()
    assert follow(accept_old=True).to_frame()["score"].tolist() == [1, 1, 1]


def test_a_finished_checkpoint_is_not_made_again_unless_its_file_changed(tmp_path):
    def make(path):
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return fl.load(path)

    MODEL.save(path := tmp_path / "model")
    follow = partial(fl.over_training, {0: partial(make, path)}, scaled, progress=False)
    follow(out=tmp_path / "out"), follow(out=tmp_path / "out")
    assert (tmp_path / "calls").read_text() == "x"
    tiny("implicit", TASK, seed=1).save(path, overwrite=True)
    with pytest.raises(FileExistsError, match="model"):
        follow(out=tmp_path / "out")


def test_curves_share_a_plot_in_their_own_colours():
    ax = curve_of(rise(75), rise(95), margin=0.01).plot(label="_plain $x$")
    curve_of(rise(40), margin=0.01).plot(ax, label="early")
    lines = {each.get_label(): each for each in ax.lines}
    assert lines[r"_plain \$x\$"].get_color() != lines["early"].get_color()
    assert lines[r"_plain \$x\$"].get_ydata() == pytest.approx((rise(75) + rise(95)) / 2)
    assert len(ax.collections) == 2


def test_the_mean_of_runs_with_other_steps_does_not_jump():
    ax = curve_of([0, 0, 0], [1, 1], steps=[[0, 5, 10], [0, 10]]).plot(label="mean")
    assert {each.get_label(): each for each in ax.lines}["mean"].get_ydata().tolist() == [0.5] * 3


def test_a_short_or_undefined_run_hides_no_other():
    curve = curve_of([0, 1], [0, 1, 2, 3])
    assert "from step 0 to 10 or 30" in repr(curve)
    for each in (curve, curve_of([math.nan] * 4, [0, 1, 2, 3])):
        assert each.plot().lines[1].get_ydata().tolist() == [0, 1, 2, 3]


def test_an_axis_fits_errors_of_any_size_and_cuts_no_earlier_curve():
    small = curve_of([0.01, 0.001], margin=1e-4, metric="mse")
    assert small.plot().get_ylim()[1] < 0.02
    flat = curve_of([0.5, 0.51], margin=0.01, metric="accuracy")
    assert flat.plot().get_ylim() == pytest.approx((0, 1), abs=0.06)
    assert flat.plot(curve_of([5, 0]).plot()).get_ylim()[1] > 5


def test_a_report_plots_each_measure_that_forms(tmp_path):
    values = iter(rise(84))

    def analysis(model, task):
        return {"flat": 1, "idle": 2, "forms": next(values)}

    page = tmp_path / "page.html"
    fl.over_training(dict.fromkeys(STEPS, MODEL), analysis).save(page)
    assert page.read_text(encoding="utf-8").count("<img") == 2
    fl.over_training({0: MODEL}, lambda m, t: "only text").save(page, overwrite=True)


@pytest.mark.parametrize(
    ("runs", "analysis", "error", "words"),
    [
        (MODEL, scaled, TypeError, "dict from steps"),
        ([MODEL, MODEL], scaled, TypeError, "dict from steps"),
        ("runs/a", scaled, TypeError, "Run.load"),
        ([], scaled, TypeError, "dict from steps"),
        ({}, scaled, ValueError, "keep="),
        ({"step1": MODEL}, scaled, TypeError, "step"),
        ({0: torch.nn.Linear(1, 1)}, scaled, TypeError, "wrap"),
        ({0: MODEL}, lambda model, task: None, ValueError, "must return"),
        ({0: MODEL}, lambda model, task: [1, 2], TypeError, "Return a number"),
        ({0: MODEL}, lambda model, task: {"a": {"b": 1}, "a_b": 2}, ValueError, "own name"),
    ],
)
def test_bad_input_is_refused(runs, analysis, error, words):
    with pytest.raises(error, match=words):
        fl.over_training(runs, analysis, progress=False)


@pytest.mark.parametrize(
    "name",
    [
        "evaluate",
        "icl_score",
        "patch",
        "audit",
        "in_weights_score",
        "in_context_score",
        "probe",
        "das",
        "trace",
        "write",
        "routes",
        "circuit",
        "erase",
        "steer",
    ],
)
def test_an_analysis_of_a_run_names_over_training(run, name):
    needs = {"steer": ("w[0]", 1.0)} | dict.fromkeys(
        ("probe", "das", "trace", "write", "routes", "circuit", "erase"), ("w[0]",)
    )
    for given in (run, [run]):
        with pytest.raises(TypeError, match="over_training"):
            getattr(fl, name)(given, TASK, *needs.get(name, ()))
