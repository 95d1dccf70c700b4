"""Each design's stated truth, checked with plain hooks and no analysis."""

import dataclasses
import functools

import pytest
import torch

import factorlens as fl

build = functools.cache(fl.hand_built)
NAMES = fl.list_hand_built()
FIRST, SECOND, THIRD = (f"blocks.{block}.hook_resid_post" for block in range(3))


def designs(*mechanisms):
    names = [name for name in NAMES if not mechanisms or build(name).mechanism in mechanisms]
    return pytest.mark.parametrize("built", [build(name) for name in names], ids=names)


@functools.cache
def pairs(built):
    return built.task.counterfactuals(512, built.latent, seed=0)


def stream(built, episodes, hook):
    return built.model.run_with_cache(episodes, names_filter=hook)[1][hook]


def tokens(built, *sites):
    base = pairs(built).base
    length = built.model.to_tokens(base).shape[1]
    found = (built.model.locate(site, base).positions[0] % length for site in sites)
    return sorted({index for positions in found for index in positions.tolist()})


def held(built):
    hooks = {site.hook for site in built.sites}
    return {hook: tokens(built, *(s for s in built.sites if s.hook == hook)) for hook in hooks}


def example_tokens(built):
    return tokens(built, fl.Site(FIRST, "x"), fl.Site(FIRST, "y"))


def all_but(built, positions):
    return sorted(set(range(tokens(built, fl.Site(FIRST))[0] + 1)) - set(positions))


def answers_with(built, hook, positions, values):
    """The base's answers, with these positions taken from `values`."""

    def overwrite(resid, hook):
        resid = resid.clone()
        resid[:, positions] = values[:, positions]
        return resid

    return built.model.run_with_hooks(pairs(built).base, fwd_hooks=[(hook, overwrite)])


def patched(built, hook, positions, episodes):
    return answers_with(built, hook, positions, stream(built, episodes, hook))


def error(built, answers, episodes):
    score = built.task.score(answers, episodes).mean().item()
    return 1 - score if isinstance(built.task.y, fl.Categorical) else score


def effect(built, answers):
    """0 for the base's own answers, and 1 for those of the true counterfactual."""
    base, _, target = pairs(built)
    before, best = (error(built, built.model(each), target) for each in (base, target))
    return (before - error(built, answers, target)) / (before - best)


def latent(built, episodes):
    name, _, index = built.latent.partition("[")
    values = built.task.latents[name].encode(episodes.latents[name])
    return values[:, [int(index[:-1])]] if index else values


def fitted(inputs, outputs):
    """The least-squares slopes, and the share of the variance that they explain."""
    inputs, outputs = (each.double() - each.double().mean(0) for each in (inputs, outputs))
    slopes = torch.linalg.pinv(inputs, rtol=1e-4) @ outputs
    return slopes.float(), 1 - (outputs - inputs @ slopes).square().sum() / outputs.square().sum()


def written(built, hook, positions):
    """The effect of moving the activations' mean to that of the counterfactual latent."""
    base, _, target = pairs(built)
    others = built.task.sample(2048, seed=1)
    slopes, _ = fitted(latent(built, others), stream(built, others, hook).flatten(1))
    resid = stream(built, base, hook)
    step = (latent(built, target) - latent(built, base)) @ slopes
    return effect(built, answers_with(built, hook, positions, resid + step.view_as(resid)))


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=2e-3, rtol=1e-3)


def test_each_mechanism_has_three_designs_over_both_kinds_of_task():
    for mechanism in ("summary", "evidence", "examples", "ignored"):
        group = [each for each in map(build, NAMES) if each.mechanism == mechanism]
        assert len(group) >= 3
        assert {type(each.task.y) for each in group} == {fl.Continuous, fl.Categorical}
        assert {bool(each.sites) for each in group} == {mechanism in ("summary", "evidence")}


@designs()
def test_the_seed_changes_the_stream_and_not_the_answers(built):
    episodes = pairs(built).base[:32]
    again, other = (fl.hand_built(built.name, seed=seed) for seed in (0, 1))
    resid = stream(built, episodes, FIRST)
    assert resid.shape[-1] <= 32
    assert torch.equal(resid, stream(again, episodes, FIRST))
    assert (resid - stream(other, episodes, FIRST)).std() > 0.5
    assert_same(built.model(episodes), other.model(dataclasses.replace(episodes, latents={})))
    assert ("hook_embed" in built.model.hook_dict) != ("hook_embed" in built.description)


@designs()
def test_any_context_length_and_several_queries(built):
    for n_context in (0, 1, 30):
        episodes = built.task.sample(4, n_context=n_context, n_query=3, seed=0)
        last = dataclasses.replace(
            episodes, x_query=episodes.x_query[:, 2:], y_query=episodes.y_query[:, 2:]
        )
        assert_same(built.model(episodes)[:, 2:], built.model(last))


@designs()
def test_gradients_reach_the_stream(built):
    step = torch.zeros((), requires_grad=True)
    hooks = [(FIRST, lambda resid, hook: resid + step)]
    built.model.run_with_hooks(pairs(built).base[:8], fwd_hooks=hooks).sum().backward()
    assert step.grad.isfinite()
    assert (step.grad.abs() < 1e-4) == (built.name == "hard_relay")


@designs("summary", "evidence", "examples")
def test_it_beats_the_context_free_baseline(built):
    base = pairs(built).base
    baseline = error(built, built.task.context_free(base), base)
    assert error(built, built.model(base), base) < 0.25 * baseline


@designs("summary", "evidence")
def test_the_accepted_tokens_carry_the_whole_counterfactual_and_the_others_nothing(built):
    base, _, target = pairs(built)
    for hook, positions in held(built).items():
        assert_same(patched(built, hook, positions, target), built.model(target))
        assert_same(patched(built, hook, all_but(built, positions), target), built.model(base))


@designs("summary", "evidence")
def test_no_accepted_site_has_the_finished_answer(built):
    """The query's token is still linear in the query, and the answer still follows it."""
    base, source, _ = pairs(built)
    asked_anew = dataclasses.replace(base, x_query=source.x_query)
    change = built.model.to_tokens(asked_anew) - built.model.to_tokens(base)
    for hook in held(built):
        step = stream(built, asked_anew, hook) - stream(built, base, hook)
        assert fitted(change[:, -1], step[:, -1])[1] > 0.9999
        assert_same(patched(built, hook, [-1], asked_anew), built.model(asked_anew))


@designs("summary")
def test_a_summary_of_other_examples_serves_as_well(built):
    base, source, _ = pairs(built)
    other_examples = dataclasses.replace(source, x_query=base.x_query)
    for hook, positions in held(built).items():
        assert len(positions) <= 4
        assert effect(built, patched(built, hook, positions, other_examples)) > 0.9


@designs("evidence")
def test_evidence_is_computed_and_no_few_tokens_hold_it(built):
    target = pairs(built).target
    for hook, positions in held(built).items():
        assert written(built, hook, positions) > 0.9
        assert effect(built, patched(built, hook, positions[-2:], target)) < 0.25
    if "hook_embed" in built.model.hook_dict:
        assert written(built, "hook_embed", example_tokens(built)) < 0.1


@designs("examples")
def test_only_the_examples_are_read_and_they_hold_nothing_computed(built):
    base, _, target = pairs(built)
    examples = example_tokens(built)
    assert_same(patched(built, FIRST, examples, target), built.model(target))
    assert_same(patched(built, FIRST, all_but(built, examples), target), built.model(base))
    # The next block answers, so the answer is all that later hooks can carry.
    assert_same(patched(built, SECOND, [-1], target), built.model(target))
    raw = torch.cat([built.task.x.encode(base.x_context), built.task.y.encode(base.y_context)], -1)
    for role in ("x", "y"):
        resid = stream(built, base, FIRST)[:, tokens(built, fl.Site(FIRST, role))]
        assert fitted(raw.flatten(0, 1), resid.flatten(0, 1))[1] > 0.9999


@designs("ignored")
def test_the_answers_do_not_follow_an_ignored_latent(built):
    base, _, target = pairs(built)
    answers = built.model(base)
    assert (built.model(target) - answers).square().mean() < 1e-4 * answers.var()


@pytest.mark.parametrize("name", ["smoother_with_unread_copy", *NAMES[-3:]])
def test_the_unread_copy_can_be_decoded(name):
    built = build(name)
    base = pairs(built).base
    assert fitted(stream(built, base, FIRST).mean(1), latent(built, base))[1] > 0.9


def test_the_quiet_weights_are_50_times_quieter():
    built = build("quiet_weights")
    resid = stream(built, built.task.sample(2048, seed=0), FIRST)[:, -2]
    scales = torch.linalg.svdvals(resid - resid.mean(0))
    assert (scales[:10].mean() / scales[10:12]).tolist() == pytest.approx([50, 50], rel=0.1)


def test_the_traps_are_set():
    offset, masked = build("offset_smoother"), build("masked_shares")
    assert written(offset, "hook_embed", example_tokens(offset)) > 0.9
    assert written(offset, THIRD, [-1]) > 0.9
    assert written(build("scrambled_sign"), FIRST, [-2]) < 0.1
    assert effect(masked, patched(masked, FIRST, [-2], pairs(masked).target)) < 0.5
    assert effect(masked, patched(masked, FIRST, [-2], pairs(masked).source)) < 0.1


@pytest.mark.parametrize(
    ("name", "hook", "accepted", "refused"),
    [
        ("ridge_at_separator", FIRST, [-2, 16, (16,), "separator"], [None, "y", (-2, -1), 34, -20]),
        ("ridge_at_separator", SECOND, [], [-2, "query"]),
        ("running_estimate", FIRST, ["last_example", 15, -2], ["y", 14, "separator"]),
        ("weights_beside_query", FIRST, [None, "query", "readout", -1, 16], [0, "x"]),
        ("weights_beside_query", SECOND, [], ["query"]),
        ("masked_shares", FIRST, [(16, -4, 18, -2), 17], [(15, 16)]),
        ("sufficient_statistics", FIRST, [0, -19, (0, -2)], [1, (0, -1)]),
        ("log_likelihoods", SECOND, ["y", (1, 3)], ["x", "last_example"]),
        ("product_shares", "hook_embed", [], ["y"]),
        ("kernel_smoother", FIRST, [], ["y", "query"]),
    ],
)
def test_accepts_however_the_position_is_spelled(name, hook, accepted, refused):
    for position in accepted + refused:
        assert build(name).accepts(fl.Site(hook, position)) is (position in accepted), position


def test_accepts_a_joint_only_if_it_accepts_every_member():
    built = build("hard_relay")
    assert built.accepts(fl.Joint(built.sites))
    assert built.accepts(THIRD)
    assert not built.accepts(fl.Joint([*built.sites, fl.Site(THIRD, -2)]))
    assert not built.accepts(fl.Site(THIRD, head=0))
    assert not built.accepts(None)


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="kernel_smoother"):
        fl.hand_built("kernel_smother")
    with pytest.raises(ValueError, match="seed"):
        fl.hand_built("kernel_smoother", seed=-1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        build("kernel_smoother").mechanism = "summary"
