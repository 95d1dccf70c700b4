"""The analyses on sequences, with hand-built observers and the models of Shai et al."""

import json
import warnings
from functools import partial

import pytest
import torch
from scipy.stats import entropy
from sequence_models import Urn, observer
from sklearn.neighbors import KNeighborsRegressor
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

import factorlens as fl
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.scorers import Scorer
from factorlens.analysis.evaluate import episodes_seed
from helpers import GOLDEN_MEAN, regression, tiny

MESS3, RRXOR = fl.make_task("mess3", n_context=5), fl.make_task("rrxor", n_context=6)
FIRST = "blocks.0.hook_resid_post"
KEPT = fl.Site(FIRST, "last_example")
LAYERS = [f"blocks.{layer}.hook_resid_post" for layer in range(4)]
SHARED = {"hold_out_prefixes": False, "n_episodes": 256}


def test_the_scores_are_scipys_divergence_and_expectations():
    model, options = tiny("next_token", RRXOR), {"n_episodes": 64, "context_lengths": []}
    episodes = RRXOR.sample(64, split="test", seed=episodes_seed(0, 6))
    exact, said = RRXOR.predictive(episodes.x)[:, -1], model(episodes)[:, -1].softmax(-1).detach()
    divergence = entropy(exact, said, axis=1).mean()
    for metric, expected in {
        "kl": divergence,
        "cross_entropy": divergence + entropy(exact, axis=1).mean(),
        "accuracy": exact[range(64), said.argmax(-1)].mean(),
    }.items():
        found = fl.evaluate(model, RRXOR, metric=metric, **options)
        assert found.score == pytest.approx(float(expected), abs=1e-5)
    assert fl.evaluate(model, RRXOR, **options).reference == 0
    with pytest.raises(ValueError, match="no labels"):
        fl.evaluate(model, RRXOR, flip_labels=0.5)
    with pytest.raises(ValueError, match="'kl'"):
        fl.evaluate(tiny("gpt2"), regression(), metric="kl")


def test_a_fitted_context_free_answer_is_the_best_one():
    """After a ball of one colour, the urn gives that colour with probability 2/3."""
    task = Urn(n_context=3)
    episodes = task.sample(2048, split="test", seed=episodes_seed(0, 3))
    best = task.score((1 + task.x.encode(episodes.x_query)).log(), episodes).mean()
    found = fl.evaluate(tiny("next_token", task), task, context_lengths=[])
    assert found.context_free == pytest.approx(float(best), abs=0.003)


def test_blurring_the_answers_does_not_pass_for_a_full_effect():
    base, _, target = RRXOR.counterfactuals(512, "belief", seed=0)
    before, after = RRXOR.reference(base), RRXOR.reference(target)
    blurred, exact = (Scorer(RRXOR, None).outcome(e, target, before) for e in (0 * before, after))
    assert Metric("error_removed").score(blurred) > 0.95
    assert Metric("kl_removed").score(blurred) < 0.55  # a constant removes half of a squared error
    assert Metric("kl_removed").score(exact) == 1


def test_a_probe_finds_the_belief_only_where_it_is_kept(tmp_path):
    kept, not_kept = (
        fl.probe(observer(RRXOR, design), RRXOR, "belief", sites=FIRST, **SHARED)
        for design in ("filter", "rereads")
    )
    assert kept.site == fl.Site(FIRST, "all")
    assert kept.score > 0.999
    assert kept.controls["next_token"] < 0.3
    assert not_kept.score == pytest.approx(not_kept.controls["raw_input"], abs=0.01)
    assert not_kept.score < 0.3
    longer = kept.probe.score(observer(RRXOR, "filter"), RRXOR, n_context=20, n_episodes=32)
    assert longer.score > 0.999
    kept.save(tmp_path)
    exact, decoded = (each.get_offsets() for each in fl.load(tmp_path).plot().collections)
    assert (decoded - exact).std(0).max() < 0.01
    exact, decoded = (each.get_offsets() for each in not_kept.plot().collections)
    assert (decoded - exact).std(0).min() > 0.1


def test_in_mess3_the_next_token_gives_the_belief_away():
    model = observer(MESS3, "last_token")
    found = fl.probe(model, MESS3, "belief", sites=fl.Joint(["hook_embed", FIRST]), **SHARED)
    assert found.controls["next_token"] > 0.999 > 0.9 > found.score


@pytest.mark.parametrize(
    ("task", "target"),
    [
        (fl.make_task("hidden_markov", transitions=GOLDEN_MEAN), "belief"),
        (fl.make_task("markov_chain", n_context=6), "belief"),
        (MESS3, "belief[0]"),
        (Urn(), "belief"),
    ],
)
def test_any_belief_can_be_drawn(task, target):
    model, options = tiny("next_token", task), {**SHARED, "n_episodes": 32, "controls": False}
    found = fl.probe(model, task, target, **options)
    assert found.plot().collections[0].get_offsets().shape == (16 * (task.n_context + 1), 2)
    assert len(found.plot(bars=True).patches) == 2


def test_held_out_prefixes_expose_a_model_that_only_tells_them_apart():
    def hashed(activation, hook):
        codes = (activation @ torch.arange(16.0)).mul(3 ** torch.arange(7.0)).cumsum(1)
        return (codes[..., None] * torch.arange(1, 17)).sin()

    model = observer(RRXOR, "last_token")
    options = {"sites": "hook_embed", "controls": False, "n_episodes": 512}
    with model.model.hooks([("hook_embed", hashed)]):
        options["estimator"] = KNeighborsRegressor(1)
        assert fl.probe(model, RRXOR, "belief", hold_out_prefixes=False, **options).score > 0.9
        held_out = fl.probe(model, RRXOR, "belief", **options)
        assert held_out.score < 0
        assert held_out.probe.score(model, RRXOR, n_episodes=256, seed=1).score < 0
    real = fl.probe(observer(RRXOR, "filter"), RRXOR, "belief", sites=FIRST)
    assert real.score > 0.999
    with pytest.raises(ValueError, match="of these prefixes are held out"):
        real.probe.score(observer(RRXOR, "filter"), RRXOR, n_context=2)


def test_copies_of_a_prefix_do_not_narrow_the_interval():
    model, options = tiny("next_token", RRXOR), {"sites": FIRST, "controls": False}
    few, many = (
        fl.probe(model, RRXOR, "belief", n_episodes=n, **options).interval for n in (512, 8192)
    )
    assert many[1] - many[0] > (few[1] - few[0]) / 2


def test_prefixes_are_no_concern_where_none_repeats():
    task = fl.make_task("markov_chain", concentration=5, n_context=32)
    model, options = tiny("next_token", task), {"n_episodes": 64, "controls": "bayes"}
    usual = fl.probe(model, task, "transitions", hold_out_prefixes=False, **options)
    held_out = fl.probe(model, task, "transitions", **options)
    assert (held_out.score, held_out.controls) == (usual.score, usual.controls)
    with pytest.raises(ValueError, match="distinct prefixes"):
        fl.probe(model, task, "belief", n_context=1, **options)
    with pytest.raises(ValueError, match="no sequence task"):
        fl.probe(tiny("gpt2"), regression(), "w", hold_out_prefixes=True)


@pytest.mark.parametrize(("design", "is_used"), [("filter", True), ("unused", False)])
def test_interventions_work_only_on_a_belief_that_is_used(design, is_used):
    model, options = observer(RRXOR, design), {"sites": KEPT, "n_episodes": 128}
    swapped = fl.das(model, RRXOR, "belief", steps=5, controls=False, **options)
    assert (swapped.metric, swapped.score) == (
        "kl_removed",
        pytest.approx(float(is_used), abs=0.02),
    )
    steered = fl.steer(model, RRXOR, "belief", [0, 0, 1, 0, 0], **options)
    # Once the first bit is known, the second gives the third away. A guess has a KL of log 2.
    for score in (steered.score, steered.controls["ceiling"]):
        assert score == pytest.approx(0 if is_used else 0.693, abs=0.01)
    assert steered.controls["null"] > 0.69


@pytest.mark.parametrize(("design", "low", "high"), [("filter", 0.98, 1.02), ("rereads", 0, 0.75)])
def test_trace_and_write_find_the_token_with_the_belief(design, low, high):
    for analysis in (fl.trace, fl.write):
        found = analysis(observer(RRXOR, design), RRXOR, "belief", sites=KEPT, n_episodes=256)
        assert low < found.score < high
        assert found.controls["null"] < 0.45


@pytest.mark.parametrize("task", [pytest.param(MESS3, marks=pytest.mark.long), RRXOR])
@pytest.mark.parametrize(
    ("design", "mechanism"),
    [
        ("filter", "summary"),
        ("rereads", None),  # its filter runs inside one layer, where no hook shows it
        ("unused", "ignored"),
        ("last_token", "ignored"),
    ],
)
def test_the_audit_names_each_mechanism(task, design, mechanism):
    options = {"n_episodes": 256, "steps": 10, "maps": False, "progress": False}
    verdict = fl.audit(observer(task, design), task, **options).verdicts["belief"]
    assert verdict.mechanism == mechanism
    assert verdict.sites == ((fl.Site(FIRST, -2),) if design == "filter" else ())
    assert ("does not do the task" in verdict.text) == (mechanism == "ignored")
    assert verdict.response[0] == pytest.approx(float(mechanism != "ignored"), abs=0.01)
    assert "next_token" in verdict.probe.controls
    if design in ("filter", "unused"):
        assert verdict.decodable


@pytest.mark.slow
def test_the_audit_does_not_credit_random_weights_with_a_belief():
    model, options = fl.make_model("next_token", RRXOR), {"steps": 2, "progress": False}
    verdict = fl.audit(model, RRXOR, n_episodes=256, **options).verdicts["belief"]
    assert verdict.probe.score < 0.7
    model = observer(RRXOR, "filter")
    short = fl.audit(model, RRXOR, n_context=2, n_episodes=64, **options).verdicts["belief"]
    assert short.probe is None
    assert "too few distinct prefixes" in short.text


def published(reference_dir, name):
    folder, task = reference_dir / "belief_models", fl.make_task(name)
    old = json.loads((folder / f"{name}.json").read_text())
    names = ("n_layers", "d_model", "n_heads", "d_head", "n_ctx", "d_vocab", "act_fn")
    cfg = TransformerBridgeConfig(**{each: old[each] for each in names}, d_mlp=4 * old["d_model"])
    bridge = TransformerBridge.boot_native(cfg)
    weights = torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=True)
    bridge.load_state_dict(convert_tl_checkpoint(weights, cfg))
    return fl.wrap(bridge, task), task


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("mess3", [0.995, 0.997, 0.998, 0.999, 1.0]), ("rrxor", [0.49, 0.61, 0.69, 0.71, 0.93])],
)
def test_the_published_models_have_the_known_probe_scores(reference_dir, name, expected):
    model, task = published(reference_dir, name)
    options = {"sites": [*LAYERS, fl.Joint(LAYERS)], "hold_out_prefixes": False}
    found = fl.probe(model, task, "belief", controls=name == "mess3" and "untrained", **options)
    assert found.to_frame()["score"][:5].tolist() == pytest.approx(expected, abs=0.02)
    if name == "mess3":
        assert found.controls["untrained"] == pytest.approx(0.976, abs=0.02)


def test_rrxors_next_token_explains_a_quarter_of_the_beliefs_variance():
    """The known 0.25 pools the states' variances. Our R² is their mean, which is 0.27."""
    task, options = fl.make_task("rrxor"), {"metric": "mse", "hold_out_prefixes": False}
    model = observer(task, "last_token")
    found = fl.probe(model, task, "belief", sites=FIRST, n_episodes=1024, **options).controls
    assert 1 - found["next_token"] / found["constant"] == pytest.approx(0.25, abs=0.02)


@pytest.mark.long
@pytest.mark.slow
def test_the_known_rrxor_scores_that_hang_on_a_seed_are_among_ours(reference_dir):
    model, task = published(reference_dir, "rrxor")
    cfg = model.model.cfg

    def as_hooked_transformer_starts(seed):
        fresh = TransformerBridge.boot_native(cfg)
        for weight in (each for each in fresh.parameters() if each.ndim > 1):
            torch.nn.init.normal_(weight, std=0.8 / cfg.d_model**0.5)
        return fresh

    model = fl.wrap(model.model, task, untrained=as_hooked_transformer_starts)
    probe = partial(fl.probe, model, task, "belief", sites=fl.Joint(LAYERS))
    untrained = [
        probe(seed=seed, hold_out_prefixes=False, controls="untrained").controls["untrained"]
        for seed in range(4)
    ]
    held_out = [probe(seed=seed, hold_out_prefixes=True, controls=False).score for seed in range(4)]
    assert min(untrained) - 0.02 < 0.78 < max(untrained) + 0.02
    assert min(held_out) - 0.02 < 0.48 < max(held_out) + 0.02


def test_erase_holds_prefixes_out_as_probe_does():
    model = fl.make_model("next_token", RRXOR)
    erase = partial(fl.erase, model, RRXOR, "belief", sites=LAYERS[1], n_context=4, n_episodes=256)
    held_out, memorised = (
        erase(controls=False, **each).probe_after.controls["no_intervention"]
        for each in ({}, {"hold_out_prefixes": False})
    )
    assert held_out < 0.7 < 0.9 < memorised
    erased = fl.erase(tiny("next_token", MESS3), MESS3, "belief", sites=FIRST, n_episodes=256)
    assert erased.probe_after.score < 0.1 < erased.probe_after.controls["no_intervention"]


def test_a_belief_that_changes_no_answer_is_judged_by_the_models_own_answers():
    task = fl.make_task("hidden_markov", transitions=GOLDEN_MEAN, n_context=4)
    model = tiny("next_token", task)
    for analysis in (fl.write, partial(fl.das, steps=1, controls=False)):
        with pytest.warns(UserWarning, match="changes no right answer"):
            analysis(model, task, "belief", n_episodes=32)
    with warnings.catch_warnings(action="error", category=UserWarning):
        fl.write(tiny("next_token", MESS3), MESS3, "belief", n_episodes=32)
    verdict = fl.audit(model, task, n_episodes=64, maps=False, progress=False).verdicts["belief"]
    assert (verdict.mechanism, verdict.spurious) == ("ignored", False)
    assert "does not do" not in verdict.text
