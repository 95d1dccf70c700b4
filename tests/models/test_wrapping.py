"""`wrap` with the user's own functions."""

from dataclasses import replace

import pytest
import torch
from outsiders import HookedRootModule, HookPoint, Regressor, seeded, state_of

import factorlens as fl
from factorlens.models.wrapped.foreign import quick_checksum
from helpers import regression

TASK = regression(n_context=3)
EPISODES = TASK.sample(4, seed=0)
LAST = "blocks.1.hook_resid_post"


def positions(episodes):
    n = 2 * episodes.n_context
    queries = range(n, n + 2 * episodes.n_query, 2)
    return {"x": range(0, n, 2), "y": range(1, n, 2), "query": queries}


def wrapped(model=None, **options):
    defaults = {
        "to_tokens": lambda episodes: (episodes.x, episodes.y),
        "to_predictions": lambda output: output[:, ::2],
        "positions": positions,
    }
    return fl.wrap(model or seeded(Regressor).eval(), TASK, **{**defaults, **options})


def test_it_is_the_users_model_that_runs():
    own = seeded(Regressor).eval()
    model = wrapped(own)
    assert isinstance(model, fl.Model)
    assert model.model is own
    assert torch.equal(model(EPISODES), own(EPISODES.x, EPISODES.y)[:, ::2])
    assert torch.equal(model.predict(EPISODES), model(EPISODES)[:, -1:])
    by_name = wrapped(own, to_tokens=lambda episodes: {"y": episodes.y, "x": episodes.x})
    assert torch.equal(by_name(EPISODES), model(EPISODES))


def test_no_function_sees_a_querys_label():
    leaky = wrapped(to_predictions=lambda output: output[:, 1::2])
    assert torch.equal(leaky(EPISODES), leaky(replace(EPISODES, y_query=EPISODES.y_query + 1)))


def test_the_layout_is_fixed_unless_a_role_has_a_row_for_each_episode():
    assert wrapped().prepare(EPISODES).has_fixed_layout
    assert fl.make_model("implicit", TASK).prepare(EPISODES).has_fixed_layout
    moving = wrapped(positions=lambda episodes: {"query": torch.arange(len(episodes))[:, None]})
    assert not moving.prepare(EPISODES).has_fixed_layout
    with pytest.raises(ValueError, match="known to be a separator"):
        moving.locate(fl.Site(LAST, "separator"), EPISODES)


def test_roles_and_indices_are_located():
    model, episodes = wrapped(), TASK.sample(4, n_query=2, seed=0)
    expected = {None: ([6, 8], [3, 4]), "y": ([1, 3, 5], [0, 1, 2]), 2: ([2], [1]), 7: ([7], [-1])}
    for position, (tokens, items) in expected.items():
        found = model.locate(fl.Site(LAST, position), episodes)
        assert (found.positions.tolist(), found.items.tolist()) == ([tokens], items)
    with pytest.raises(RuntimeError, match="needs the episodes"):
        model.locate(fl.Site(LAST))
    with pytest.raises(ValueError, match="empty context"):
        model.locate(fl.Site(LAST, "x"), episodes.without_context())


def test_a_subspaces_hook_writes_each_episodes_own_position():
    rows = torch.tensor([[0], [2], [-2], [5]])
    model, source = wrapped(positions={"query": rows}), TASK.sample(4, seed=1)
    hook, seen = fl.Subspace(basis=torch.eye(8), site=fl.Site(LAST)).hook(model, source), []
    model.run_with_hooks(EPISODES, fwd_hooks=[hook, (LAST, lambda value, hook: seen.append(value))])
    expected, theirs = (model.run_with_cache(each)[1][LAST] for each in (EPISODES, source))
    expected[range(4), rows[:, 0]] = theirs[range(4), rows[:, 0]]
    torch.testing.assert_close(seen[0], expected)


def test_default_sites_are_found_or_given():
    assert [site.layer for site in wrapped().default_sites()] == [0, 1]
    assert wrapped(sites=LAST).default_sites() == [fl.Site(LAST)]
    with pytest.raises(ValueError, match="Did you mean"):
        wrapped(sites="blocks.1.hook_resid_pots")
    bare = seeded(Regressor)
    del bare.blocks[:]
    bare.setup()
    with pytest.raises(ValueError, match="Pass sites="):
        wrapped(bare).default_sites()


@pytest.mark.parametrize("mode", ["zero", "identity"])
def test_ablation_cuts_the_context_off_while_it_lasts(mode):
    model, other = wrapped(), replace(EPISODES, y_context=-EPISODES.y_context)
    with model.ablate_attention(mode):
        assert torch.equal(model.predict(EPISODES), model.predict(other))
    assert not torch.equal(model.predict(EPISODES), model.predict(other))


def test_ablation_refuses_what_it_cannot_cut():
    with (
        pytest.raises(ValueError, match=r"no blocks\.0\.hook_attn_out"),
        wrapped(seeded(Regressor, mixes=False)).ablate_attention(),
    ):
        pass
    model = wrapped()
    model.model.blocks[1].hook_attn_out = torch.nn.Identity()  # still in hook_dict
    with model.ablate_attention(), pytest.raises(ValueError, match="was not ablated"):
        model(EPISODES)


def test_the_untrained_control_is_opt_in():
    options = {"n_episodes": 64, "sites": LAST}
    assert "untrained" not in fl.probe(wrapped(), TASK, "w", **options).controls
    assert "untrained" not in fl.das(wrapped(), TASK, "w", steps=2, **options).controls
    model, state = wrapped(untrained=lambda seed: Regressor()), torch.get_rng_state()
    assert "untrained" in fl.probe(model, TASK, "w", **options).controls
    first, again, other = (model.untrained(seed).fingerprint() for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)
    with model.ablate_attention():
        fresh = model.untrained(1)
    assert not fresh.run_with_cache(EPISODES)[1]["blocks.0.hook_attn_out"].any()
    with pytest.raises(ValueError, match="own weights"):
        wrapped(model.model, untrained=lambda seed: model.model).untrained(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_checksum_notices_any_edit(dtype):
    weights = torch.randn(600, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = weights.clone()
    nudged[-1, -1] = nudged[-1, -1].nextafter(nudged.max())
    edits = [weights, nudged, -weights, weights.flip(0), weights.flip(1), weights.view(500, 600)]
    assert len({quick_checksum([each]) for each in edits}) == len(edits)
    assert quick_checksum([weights.T.contiguous().T]) == quick_checksum([weights])


def test_a_subspace_refuses_a_model_that_was_edited_since():
    model = wrapped()
    found = fl.das(model, TASK, "w", sites=LAST, n_episodes=32, steps=1, controls=False).subspace
    found.hook(wrapped(), EPISODES)
    model.model.out.weight.data *= 2
    with pytest.raises(ValueError, match="other weights"):
        found.hook(model, EPISODES)


def test_hooks_by_filter_and_hooks_that_never_run():
    model, names = wrapped(), []
    hook = (lambda name: "resid" in name, lambda value, hook: names.append(hook.name))
    model.run_with_hooks(EPISODES, fwd_hooks=[hook])
    assert names == ["blocks.0.hook_resid_post", LAST]
    with pytest.raises(ValueError, match="did not run"):
        model.run_with_hooks(EPISODES, fwd_hooks=[("blocks.0.hook_unused", hook[1])])
    with pytest.raises(ValueError, match="Unknown hook"):
        model.run_with_cache(EPISODES, names_filter="resid")


def test_the_users_state_survives_analyses_that_finish_or_raise():
    own, calls = seeded(Regressor).train(), []
    own.out.requires_grad_(False)
    own.blocks[0].eval()
    own.add_hook(LAST, lambda value, hook: calls.append(own.dropout.training))
    before, model, options = state_of(own), wrapped(own), {"n_episodes": 32, "controls": False}
    fl.evaluate(model, TASK, **options)
    fl.probe(model, TASK, "w", ablate_attention="identity", **options)
    fl.das(model, TASK, "w", steps=2, **options)
    with pytest.raises(ZeroDivisionError):
        fl.probe(wrapped(own, to_predictions=lambda _: 1 / 0), TASK, "w", ablate_attention=True)
    assert state_of(own) == before
    assert set(calls) == {False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to_tokens": None}, "both to_tokens= and to_predictions="),
        ({"to_tokens": "x"}, "must be a function"),
        ({"untrained": seeded(Regressor)}, "not a model"),
        ({"template": "{x} {y}\n"}, "takes the place of"),
        ({"labels": ["a"]}, "for a template"),
        ({"to_predictions": lambda output: output}, r"returned \[\d+, 8, 1\]"),
        ({"to_predictions": lambda output: output[:, -2]}, r"Return \[batch, n, d_out\]"),
        ({"positions": None}, "Tell wrap with positions="),
        ({"positions": [-1]}, "must be a dict"),
        ({"positions": {"querry": -1}}, "Did you mean 'query'"),
        ({"positions": {"query": slice(2)}}, "must be token indices"),
        ({"positions": {"query": 1.5}}, "must be token indices"),
        ({"positions": {"query": [1, 2]}}, "one token for each query"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.probe(wrapped(**options), TASK, "w", n_episodes=32)


def test_other_bad_input_is_named():
    with pytest.raises(TypeError, match=r"self\.setup"):
        wrapped(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="takes Episodes"):
        wrapped()(EPISODES.x)


@pytest.mark.parametrize("untrained", [None, lambda seed: Regressor().eval()])
def test_it_is_audited_with_untrained_copies_only_if_they_are_given(untrained):
    model = wrapped(untrained=untrained)
    before = state_of(model.model)
    verdict = fl.audit(model, TASK, "w[0]", n_episodes=256, steps=2, progress=False).verdicts[
        "w[0]"
    ]
    copies = [name for name in verdict.probe.controls if name.startswith("untrained")]
    assert len(copies) == (5 if untrained and verdict.decodable is not False else 0)
    assert not verdict.learned
    assert not verdict.used
    assert state_of(model.model) == before


def test_a_hook_that_runs_twice_or_has_no_position_axis_is_refused():
    task, model = regression(), seeded(Regressor)
    wrapped = fl.wrap(
        model,
        task,
        to_tokens=lambda episodes: (episodes.x[..., :1].repeat(1, 1, 2), episodes.y),
        to_predictions=lambda output: output[:, ::2],
        positions={"query": -2},
    )
    block = model.blocks[0]
    block.ln1.register_forward_hook(
        lambda *seen: block.hook_unused(seen[-1].flatten(0, 1)).view_as(seen[-1])
    )
    with pytest.raises(ValueError, match=r"not \[episode, pos"):
        fl.probe(wrapped, task, "w", sites="blocks.0.hook_unused", n_episodes=20)
    model.blocks[1] = block
    with pytest.raises(ValueError, match="ran twice"):
        fl.probe(wrapped, task, "w", sites="blocks.0.hook_resid_post", n_episodes=20)


@pytest.mark.parametrize("analyse", [fl.probe, fl.erase, fl.das])
def test_a_hook_whose_first_axis_is_not_the_batch_is_refused(analyse):
    class Recurrent(HookedRootModule):
        def __init__(self):
            super().__init__()
            self.gru, self.hook_state = torch.nn.GRU(2, 4, batch_first=True), HookPoint()
            self.setup()

        def forward(self, x):
            return self.hook_state(self.gru(x)[1])[0, :, None, :1]  # hooked as [1, batch, d]

    model = wrapped(Recurrent(), to_tokens=lambda e: e.x, positions={"readout": -1})
    with pytest.raises(ValueError, match=r"not \[episode, pos"):
        analyse(model, TASK, "w[0]", sites="hook_state", n_episodes=32)


def test_a_model_that_is_not_wrapped_is_sent_to_wrap():
    with pytest.raises(TypeError, match=r"fl\.wrap"):
        fl.evaluate(Regressor(), TASK)


@pytest.mark.parametrize("roles", [{"answer": -1}, lambda episodes: {"query": -1, "answer": -1}])
def test_an_unknown_role_is_refused_at_once(roles):
    with pytest.raises((KeyError, ValueError), match=r"role in positions.*'answer'"):
        wrapped(positions=roles)
