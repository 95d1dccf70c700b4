"""Hooks in training, and what becomes of them in snapshots, saved models and resumed runs."""

import copy
import pickle
from contextlib import suppress

import cloudpickle
import letters
import pytest
import torch
from outsiders import Regressor

import factorlens as fl
from helpers import regression, tiny

POINT = "blocks.0.hook_attn_out"
EPISODES = regression().sample(4, seed=1)


def negate(value, hook):
    return -3 * value


def supply(value, hook):
    return value + hook.episodes.latents["w"].flatten(1).sum(1)[:, None, None]


HOOKS = [(POINT, negate, range(2, 4)), ("hook_embed", supply)]


def train(model=None, stop_at=None, callbacks=(), **options):
    def stop(progress):
        if progress.step == stop_at:
            raise KeyboardInterrupt

    model = model or tiny("implicit")
    options = {"steps": 6, "batch_size": 4, "progress": False, "device": "cpu", **options}
    return fl.train(model, model.task, callbacks=[*callbacks, stop], **options)


def same(first, second):
    return torch.equal(first.predict(EPISODES), second.predict(EPISODES))


def test_a_hook_trains_as_one_on_the_model_does_and_none_changes_nothing():
    (own := tiny("implicit")).add_hook(POINT, negate)
    hooked, plain = train(hooks=[(POINT, negate)]).model, train().model
    assert hooked.fingerprint() == train(own).model.fingerprint() != plain.fingerprint()
    assert train(hooks=[]).model.fingerprint() == plain.fingerprint()
    hooked.reset_hooks()  # as notebooks do all the time
    assert same(hooked, own)


def test_a_range_counts_updates_from_0():
    hooked, plain = train(hooks=HOOKS[:1]), train()
    assert (hooked.history["loss"] == plain.history["loss"]).tolist()[:3] == [True, True, False]
    calls = []
    train(hooks=[(POINT, lambda value, hook: calls.append(1), range(1, 100, 2))])
    assert len(calls) == 3


@pytest.mark.parametrize("on_disk", [False, True])
def test_every_snapshot_answers_as_the_model_did_at_its_step(on_disk, tmp_path):
    then = {}

    def note(progress):
        then[progress.step] = progress.model.predict(EPISODES)

    runs = [train(hooks=HOOKS, keep=1, callbacks=[note], out=tmp_path if on_disk else None)]
    runs += [fl.Run.load(tmp_path, hooks=HOOKS)] if on_disk else [runs[0].with_hooks(HOOKS)]
    for run in runs:
        assert torch.equal(run.model.predict(EPISODES), then[6])
        for step, model in run.snapshots.items():
            assert torch.equal(model.predict(EPISODES), then[step])
            assert model.hook_dict[POINT].has_hooks() == (step in (3, 4))
    bare = runs[0].with_hooks([])
    assert not same(bare.model, runs[0].model)
    assert same(bare.model, bare.snapshots[6])


def test_a_saved_run_gives_no_model_until_the_user_chooses(tmp_path):
    trained = train(hooks=HOOKS, keep=3, out=tmp_path / "run").model
    trained.save(tmp_path / "model")
    run = fl.Run.load(tmp_path / "run")
    assert (run.steps_done, 3 in run.snapshots, "6 of 6" in repr(run)) == (6, True, True)
    for get in (lambda: run.model, lambda: run.snapshots[3]):
        with pytest.raises(ValueError, match=r"had hooks at .*hook_embed"):
            get()
    for folder, hooks in {"run": HOOKS, "model": HOOKS[1:]}.items():
        for wrong in (None, [(POINT, negate)], [(POINT, negate), HOOKS[1]]):
            with pytest.raises(ValueError, match="had hooks at"):
                fl.load(tmp_path / folder, hooks=wrong)
        assert same(fl.load(tmp_path / folder, hooks=hooks), trained)
        assert not same(fl.load(tmp_path / folder, hooks=[]), trained)


OWN = {
    "add_hook": lambda model: model.add_hook(POINT, negate),
    "add_perma_hook": lambda model: model.add_perma_hook(POINT, negate),
    "torch": lambda model: model.ln_final.register_forward_hook(lambda *a: -a[2]),
    "torch, before": lambda model: model.ln_final.register_forward_pre_hook(lambda _, a: -a[0]),
    "torch, on the whole": lambda model: model.register_forward_hook(lambda *a: -a[2]),
    "forward": lambda model: setattr(model.ln_final, "forward", torch.tanh),
    "ablation": lambda model: model._set_ablation("zero"),
}


@pytest.mark.parametrize("add", OWN.values(), ids=OWN)
def test_the_users_own_hooks_are_never_dropped_in_silence(add, tmp_path):
    add(model := tiny("implicit"))
    run = train(model, keep=3, out=tmp_path)
    assert run.model is model
    for get in (lambda: run.snapshots[6], lambda: fl.load(tmp_path)):
        with pytest.raises(ValueError, match="had hooks at"):
            get()
    add(loaded := fl.load(tmp_path, hooks=[]))
    assert same(loaded, model)


def test_hooks_that_ended_with_a_block_can_be_given_again():
    with (model := tiny("implicit")).hooks([(POINT, negate)]):
        run, answers = train(model, keep=3), model.predict(EPISODES)
    with pytest.raises(ValueError, match="had hooks"):
        _ = run.model
    again = run.with_hooks([(POINT, negate)])
    assert torch.equal(again.model.predict(EPISODES), answers)
    assert same(again.snapshots[6], again.model)


def test_a_hook_on_gradients_is_not_asked_for(tmp_path):
    (model := tiny("implicit")).add_hook(POINT, lambda gradient, hook: None, dir="bwd")
    train(model, out=tmp_path)
    assert same(fl.load(tmp_path), model)


def test_a_run_resumes_only_with_the_same_hooks(tmp_path):
    options = {"out": tmp_path, "checkpoint_every": 1}
    with suppress(KeyboardInterrupt):
        train(model := tiny("implicit"), stop_at=4, hooks=HOOKS, **options)
    for other in (None, HOOKS[:1], [(POINT, negate, range(2, 5)), HOOKS[1]]):
        with pytest.raises(FileExistsError, match="hooks was"):
            train(hooks=other, accept_old=True, **options)
    with pytest.raises(FileExistsError, match="a hook has changed"):
        train(hooks=[HOOKS[0], ("hook_embed", negate)], **options)
    whole = train(hooks=HOOKS).model
    assert same(train(model, hooks=HOOKS, **options).model, whole)
    assert same(train(hooks=HOOKS, **options).model, whole)  # only loaded


def test_a_hook_that_a_callback_added_is_not_lost_on_resuming(tmp_path):
    def add(progress):
        if progress.step == 1:
            progress.model.add_hook(POINT, negate)

    options = {"out": tmp_path, "checkpoint_every": 1, "callbacks": [add]}
    with suppress(KeyboardInterrupt):
        train(stop_at=4, **options)
    with pytest.raises(FileExistsError, match="when it stopped"):
        train(**options)


@pytest.mark.parametrize("stop_at", [4, None])
def test_a_hook_that_a_callback_removed_does_not_come_back(stop_at, tmp_path):
    def remove(progress):
        if progress.step == 1:
            progress.model.reset_hooks()

    def hooked():
        (model := tiny("implicit")).add_hook(POINT, negate)
        return model

    options = {"out": tmp_path, "checkpoint_every": 1, "callbacks": [remove]}
    with suppress(KeyboardInterrupt):
        train(hooked(), stop_at=stop_at, **options)
    with pytest.raises(FileExistsError, match="had no hook at"):
        train(hooked(), **options)


def test_an_interrupted_update_does_not_leave_its_hooks(tmp_path):
    def interrupt(value, hook):
        if hook.episodes.x.shape != EPISODES.x.shape:  # in training, which has more queries
            raise KeyboardInterrupt
        return -value

    hooks = [(POINT, negate, range(3)), ("hook_embed", interrupt, range(3, 6))]
    with suppress(KeyboardInterrupt):
        train(model := tiny("implicit"), hooks=hooks, out=tmp_path)
    expected = train(hooks=hooks[:1], keep=3).snapshots[3]
    assert same(model, expected)
    assert same(fl.Run.load(tmp_path, hooks=hooks).model, expected)


def test_a_saved_model_takes_the_hooks_of_its_run_though_some_had_ended(tmp_path):
    (trained := train(hooks=HOOKS).model).save(tmp_path)
    assert same(fl.load(tmp_path, hooks=HOOKS), trained)


def test_a_copy_runs_its_own_hooks():
    model = train(hooks=HOOKS).model
    assert same(copy.deepcopy(model), model)
    assert same(pickle.loads(cloudpickle.dumps(model)), model)


def test_what_a_hook_supplies_does_not_count_as_learned():
    def write(value, hook):
        value[:, :, 0] = hook.episodes.latents["w"].flatten(1)[:, :1]

    model = train(hooks=[(site := "blocks.0.hook_resid_post", write)]).model
    found = fl.probe(model, model.task, "w[0]", sites=site, n_episodes=256, controls=["untrained"])
    assert found.score > 0.99
    assert found.to_frame().set_index("control")["score"]["untrained"] > 0.99


def test_the_control_goes_without_a_hook_that_only_suits_the_model():
    def silence(value, hook):
        value[:, model.locate(fl.Site(POINT)).positions[0]] = 0

    model = tiny("implicit")
    train(model, hooks=[(POINT, silence)])
    assert same(model.untrained(1), tiny("implicit").untrained(1))


def test_a_bridge_resumes_with_a_hook_under_any_of_its_names(tmp_path):
    def wrapped():
        return fl.wrap(letters.boot(), letters.task_of("one"), template=letters.TEMPLATE)

    def halve(value, hook):
        return value / 2

    options = {"hooks": [("blocks.0.hook_resid_post", halve)], "batch_size": 2, "steps": 3}
    with suppress(KeyboardInterrupt):
        train(wrapped(), stop_at=2, out=tmp_path, checkpoint_every=1, **options)
    resumed = train(wrapped(), out=tmp_path, **options).model
    assert resumed.fingerprint() == train(wrapped(), **options).model.fingerprint()
    assert resumed.untrained(0).hook_dict["blocks.0.hook_resid_post"].has_hooks()


def test_training_further_needs_a_choice():
    model = train(hooks=HOOKS).model
    with pytest.raises(ValueError, match="hooks of an earlier run"):
        train(model)
    assert train(model, hooks=[]).model._is_as_built()


def test_analyses_give_a_hook_the_episodes_of_each_pass():
    def check(value, hook):
        with torch.no_grad():
            torch.testing.assert_close(value, hook.model.embed(hook.model.to_tokens(hook.episodes)))
        return supply(value, hook)

    model = train(hooks=[("hook_embed", check)], keep=3).snapshots[3]
    fl.evaluate(model, model.task, n_episodes=300, context_lengths=[], controls=False)
    fl.patch(model, model.task, n_episodes=16)
    with pytest.raises(RuntimeError, match="needs the episodes"):
        model(model.to_tokens(EPISODES))


def test_a_wrapped_model_and_its_snapshots_have_them():
    def make(seed=0):
        torch.manual_seed(seed)
        return Regressor()

    task = regression(dim=2)
    feed = {"to_tokens": lambda e: (e.x, e.y), "to_predictions": lambda outputs: outputs[:, ::2]}
    model, episodes = fl.wrap(make(), task, untrained=make, **feed), task.sample(3, seed=0)
    run = train(model, hooks=[(model.default_sites()[0].hook, supply)], keep=3)
    assert torch.equal(run.snapshots[6].predict(episodes), model.predict(episodes))
    assert not torch.equal(run.with_hooks([]).model.predict(episodes), model.predict(episodes))
    model._ablation = "zero"
    assert run.snapshots[6]._ablation is None


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ((POINT, negate), "takes a list"),
        ([(POINT, negate, 3)], "takes a list"),
        ([("blocks.0.hook_attn", negate)], POINT),
        ([(lambda name: False, negate)], "Unknown hook"),
        ([(POINT, negate, range(6, 9))], "rising range"),
    ],
)
def test_bad_hooks_are_refused(hooks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(hooks=hooks)


def test_hooks_that_would_not_do_what_they_seem_to_are_refused():
    model = tiny("implicit")
    with pytest.raises(ValueError, match=r"Use hook\.model"):
        train(model, hooks=[(POINT, lambda value, hook: value + model.b_O[0])], keep=3)
    with pytest.raises(ValueError, match=r"Use hook\.model"):
        train(model, keep=3).with_hooks([(POINT, lambda value, hook: value + model.b_O[0])])
    with model.ablate_attention(), pytest.raises(ValueError, match="did not run"):
        train(model, hooks=[("blocks.0.attn.hook_z", negate)])
