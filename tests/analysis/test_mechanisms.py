"""The audit's mechanisms, `trace` and `write`, on learners whose mechanism is known."""

from dataclasses import replace
from types import SimpleNamespace

import outsiders
import pytest
import torch

import blind_designs
import calibration
import factorlens as fl
from factorlens.models.hand_built import designs
from factorlens.models.hand_built.learner import Design, Learner
from helpers import regression

SMALL = {"n_episodes": 256, "steps": 12}
BLOCK = "blocks.{}.hook_resid_post".format


def verdict_on(known, model=None, **options):
    options = {**calibration.QUIET, **SMALL, **options}
    return fl.audit(model or known.model, known.task, known.latent, **options).verdicts[
        known.latent
    ]


@pytest.mark.parametrize("name", fl.list_hand_built())
def test_a_hand_built_learner_gets_its_mechanism_and_sites(name):
    known = fl.hand_built(name)
    verdict = verdict_on(known)
    assert verdict.mechanism == known.mechanism
    assert verdict.used is bool(known.sites) is bool(verdict.sites)
    assert all(map(known.accepts, verdict.sites))
    if verdict.used:
        assert verdict.site == verdict.sites[0]
        assert verdict.subspace is not None
    if name == "masked_shares":
        assert len(verdict.sites) == 4


@pytest.mark.parametrize("name", ["secret_shares", "rotating_ballots", "relayed_answer"])
def test_a_design_that_was_written_blind_gets_its_mechanism_and_sites(name):
    case = blind_designs.DESIGNS[name](0)
    assert calibration.is_right_on_blind(case, verdict_on(case))


@pytest.mark.parametrize("name", ["running_estimate", "offset_smoother_without_embed"])
def test_unnamed_roles_and_a_read_only_hook_change_no_verdict(name):
    known, seen = fl.hand_built(name), []
    inner, feed = known.model.model, known.model._make_feed
    bare = fl.wrap(inner, known.task, to_tokens=feed.to_tokens, to_predictions=feed.to_predictions)
    with inner.hooks([(BLOCK(0), lambda value, hook: seen.append(value.shape[1]))]):
        verdict = verdict_on(known, bare)
    assert verdict.mechanism == known.mechanism
    assert all(map(known.accepts, verdict.sites))
    assert set(seen) == {17}


@pytest.mark.parametrize("sites", [fl.Site("hook_embed", "y"), "hook_embed"])
def test_nothing_is_used_at_the_embedding(sites):
    verdict = verdict_on(fl.hand_built("offset_smoother"), sites=sites)
    assert min(verdict.write.effect, verdict.das.effect) > 0.8
    assert (verdict.mechanism, verdict.used, verdict.sites) == ("examples", False, ())


def test_a_finished_answer_is_no_summary_though_writing_shifts_it():
    known = fl.hand_built("offset_smoother")
    assert fl.write(known.model, known.task, "b", sites=fl.Site(BLOCK(1), "query")).effect > 0.9
    assert verdict_on(known, sites=fl.Site(BLOCK(1), "query")).used is False


def test_the_text_stops_where_the_model_does_not_do_the_task():
    known = fl.hand_built("ridge_at_separator")
    with known.model.model.hooks([(BLOCK(1), lambda value, hook: 4 * value)]):
        verdict = verdict_on(known)
    assert (verdict.mechanism, verdict.used, verdict.decodable) == (None, None, True)
    assert verdict.text.startswith("The model does not do the task")
    assert verdict.text.count(". ") == 0
    assert verdict_on(known).text.startswith("The model does the task")


@pytest.mark.parametrize("error", [ValueError, RuntimeError])
def test_an_error_at_a_shorter_context_is_not_swallowed(error):
    known = fl.hand_built("other_weight_only")

    def refuse(value, hook):
        if value.shape[1] < 10:
            raise error("too short")

    reported = pytest.warns(UserWarning, match="too short")
    with (
        known.model.model.hooks([(BLOCK(0), refuse)]),
        reported if error is ValueError else pytest.raises(error, match="too short"),
    ):
        verdict_on(known, maps=True)


def built(design, positions=True):
    options = {"to_tokens": design.to_tokens, "to_predictions": lambda answers: answers}
    positions = design.positions if positions is True else positions
    learner = Learner(design, torch.Generator().manual_seed(0))
    model = fl.wrap(learner, design.task, positions=positions, **options)
    return SimpleNamespace(model=model, task=design.task, latent=design.latent)


def test_shares_are_found_where_dividing_by_their_sum_overshoots():
    def share(s):
        x, y = s.examples()
        s["y", "xy"], s["y", "xx"] = x * y, (x[..., None] * x[..., None, :]).flatten(2)

    def answer(s):
        gram = designs.total(s["y", "xx"]).unflatten(-1, (2, 2))
        s["query", "answer"] = designs.dot(
            s["query", "x"], designs.solve(gram, designs.total(s["y", "xy"]))
        )

    design = Design(regression(n_context=6), "w", [share, answer], {"xy": 2, "xx": 4})
    verdict = verdict_on(built(design), n_episodes=512)
    assert verdict.write.effect < 0.5 < 0.7 < verdict.write.controls["halfway"]
    assert (verdict.mechanism, verdict.sites) == ("evidence", (fl.Site(BLOCK(0), "y"),))


@pytest.mark.parametrize(("is_causal", "advice"), [(True, "LSTM"), (False, "positions=")])
def test_unnamed_tokens_that_mix_the_examples_are_no_evidence(is_causal, advice):
    def mix(s):
        values = torch.cat(s.examples(), -1).cumsum(1)
        waves = torch.cat([(values * (1 + index)).sin() for index in range(12)], -1)
        s["y", "unread"] = waves if is_causal else (waves + 5 * designs.total(waves)).sin()

    smoother = designs.offset_smoother_without_embed()
    design = replace(smoother, blocks=[mix, *smoother.blocks[1:]], slots={"unread": 24})
    verdict = verdict_on(built(design, positions=None))
    assert verdict.mechanism is None
    assert advice in verdict.text


def test_a_row_of_positions_for_each_episode_changes_no_verdict():
    design = designs.ridge_at_separator()

    def rows(episodes):
        return {
            r: torch.tensor([[*at]] * len(episodes)) for r, at in design.positions(episodes).items()
        }

    assert verdict_on(built(design, rows)).sites == (fl.Site(BLOCK(0), -2),)


def test_prompts_of_unequal_lengths_are_traced(tmp_path):
    task = outsiders.relation()
    model = fl.wrap(outsiders.language_model("gpt2", tmp_path), task, template=outsiders.TEMPLATE)
    for seed in range(3):
        found = fl.trace(model, task, "relation", sites=BLOCK(1), n_episodes=16, seed=seed).to_map()
        assert found.iloc[0].to_dict() == pytest.approx(
            dict.fromkeys(["x", "y", "last example", "no role", "query"], 0) | {"readout": 1},
            abs=1e-3,
        )


def test_the_trace_of_equal_shares_has_its_closed_form():
    known = fl.hand_built("masked_shares")
    shares = [fl.Site(BLOCK(0), tuple(range(-1 - n, -1))) for n in (1, 2, 3, 4)]
    found = fl.trace(known.model, known.task, "w", sites=shares, n_episodes=32).to_frame()
    assert found["score"][:4].tolist() == pytest.approx([7 / 16, 12 / 16, 15 / 16, 1], abs=1e-3)


def test_the_trace_follows_the_latent_from_token_to_token_and_passes_an_unread_copy():
    relay, unread = (
        fl.trace(known.model, known.task, known.latent, n_episodes=64)
        for known in map(fl.hand_built, ("hard_relay", "smoother_with_unread_copy"))
    )
    assert relay.to_map().idxmax(axis=1).tolist() == ["y", "y", "no role", "readout", "readout"]
    assert (relay.site, relay.effect) == (fl.Site(BLOCK(1), -2), 1)
    assert relay.controls["null"] < 0.5
    assert unread.to_map()["no role"].abs().max() < 1e-3


@pytest.mark.parametrize(
    ("name", "effect", "beyond"),
    [
        ("ridge_at_separator", 1, None),
        ("product_shares", 1, 1),
        ("offset_smoother", 1, 0),
        ("offset_smoother_without_embed", 1, 0),
        ("kernel_smoother", 0, 0),
        ("scrambled_sign", 0, None),
    ],
)
def test_writing_works_where_the_mean_holds_the_latent(name, effect, beyond):
    known = fl.hand_built(name)
    site = fl.Site(BLOCK(0), -2 if beyond is None else "y")
    found = fl.write(known.model, known.task, known.latent, sites=site)
    assert found.effect == pytest.approx(effect, abs=0.15)
    assert found.controls.get("beyond_embedding") == pytest.approx(beyond, abs=0.15)
    assert found.controls["null"] < 0.4


def test_a_write_has_no_effect_to_report_where_a_true_change_gains_nothing():
    known = fl.hand_built("unread_votes")
    assert fl.write(known.model, known.task, "shift", n_episodes=64).to_map().isna().all(axis=None)


@pytest.mark.parametrize("analysis", [fl.trace, fl.write])
def test_a_map_is_the_same_in_any_basis_and_is_saved_and_drawn(analysis, tmp_path):
    first, second = (
        analysis(known.model, known.task, "w", n_episodes=64, seed=3)
        for known in (fl.hand_built("boundary_on_start_token", seed=seed) for seed in (0, 1))
    )
    assert (first.to_map() - second.to_map()).abs().max(axis=None) < 1e-3
    assert first.site == second.site == fl.Site(BLOCK(0), 0)
    first.save(tmp_path / "map")
    loaded = fl.load(tmp_path / "map")
    assert (repr(loaded), loaded.origin["Seed"]) == (repr(first), "3")
    assert torch.__version__.split("+")[0] in loaded.origin["Versions"]
    assert len(loaded.plot().patches) == 1


def test_a_joint_holds_what_none_of_its_sites_does():
    known = fl.hand_built("masked_shares")
    shares = [fl.Site(BLOCK(0), index) for index in range(-5, -1)]
    sites, options = [shares[0], fl.Joint(shares)], {"n_episodes": 256, "controls": False}
    probed = fl.probe(known.model, known.task, "w", sites=sites, **options)
    swapped = fl.das(known.model, known.task, "w", sites=sites, rank=2, steps=10, **options)
    for found in (probed, swapped):
        alone, together = found.to_frame()["score"][:2]
        assert found.site == sites[1]
        assert alone < 0.5 < 0.95 < together
    base, source, target = known.task.counterfactuals(32, "w", seed=0)
    patched = known.model.run_with_hooks(
        base, fwd_hooks=[swapped.subspace.hook(known.model, source)]
    )
    assert (patched - target.y_query).square().mean() < 0.1
