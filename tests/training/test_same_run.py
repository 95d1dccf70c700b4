"""A folder's run is taken only by the call that made it."""

from contextlib import suppress
from pathlib import Path

import pytest
import torch
from outsiders import Regressor, language_model, relation

import factorlens as fl
from helpers import Shift, regression, tiny

POINT = "blocks.0.hook_attn_out"


def train(model, out, stop_at=None, **options):
    def stop(progress):
        if progress.step == stop_at:
            raise KeyboardInterrupt

    options = {"steps": 3, "batch_size": 4, "progress": False, "callbacks": [stop], **options}
    fl.train(model, model.task, out=out, checkpoint_every=1, **options)
    return model.fingerprint()


def with_loss(power):
    class Mine(Shift):
        def loss(self, predictions, episodes):
            return (predictions - episodes.y_query).abs().pow(power).mean()

    return tiny("implicit", Mine())


def with_private_setting(weight):
    class Mine(Shift):
        def loss(self, predictions, episodes):
            return super().loss(predictions, episodes) ** self._weight

    task = Mine()
    task._weight = weight
    return tiny("implicit", task)


def changed_by(change):
    def make(n):
        change(model := tiny("implicit"), n)
        return model

    return make


def wrapped(n):
    torch.manual_seed(0)
    return fl.wrap(
        Regressor(),
        regression(dim=2),
        to_tokens=lambda episodes: (episodes.x * n, episodes.y),
        to_predictions=lambda outputs: outputs[:, ::2],
    )


MAKERS = {
    "loss": with_loss,
    "private setting": with_private_setting,
    "to_tokens": wrapped,
    "permanent hook": changed_by(lambda m, n: m.add_perma_hook(POINT, lambda x, hook: x * n)),
    "hook or none": changed_by(lambda m, n: n > 1 or m.add_hook(POINT, lambda x, hook: x * 0)),
    "place of a hook": changed_by(
        lambda m, n: m.add_hook(f"blocks.{n - 1}.hook_attn_out", lambda x, hook: x * 0)
    ),
    "hook that reads the model": changed_by(
        lambda m, n: m.add_hook(POINT, lambda x, hook: x * n + m.embed.W_E.mean())
    ),
    "backward hook": changed_by(lambda m, n: m.add_hook(POINT, lambda g, hook: g * n, dir="bwd")),
    "torch hook": changed_by(lambda m, n: m.ln_final.register_forward_hook(lambda *a: a[2] * n)),
    "hook on a weight": changed_by(lambda m, n: m.embed.W_E.register_hook(lambda g: g + n)),
    "spliced part": changed_by(lambda m, n: setattr(m, "ln_final", torch.nn.LeakyReLU(n / 4))),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_only_the_same_code_gets_the_run(make, tmp_path):
    with suppress(KeyboardInterrupt):
        train(model := make(1), tmp_path, stop_at=2)
    with pytest.raises(FileExistsError, match="accept_old=True"):
        train(make(2), tmp_path)
    own, other = train(make(1), None), train(make(2), None)
    assert train(model, tmp_path, stop_at=1) == own != other
    assert train(make(1), tmp_path, stop_at=3) == own
    assert train(make(2), tmp_path, accept_old=True) == own
    assert train(make(2), tmp_path, overwrite=True) == other


def test_a_run_that_two_codes_trained_belongs_to_neither(tmp_path):
    with suppress(KeyboardInterrupt):
        train(with_loss(1), tmp_path, stop_at=2)
    train(with_loss(2), tmp_path, accept_old=True)
    for power in (1, 2):
        with pytest.raises(FileExistsError, match="resumed with accept_old"):
            train(with_loss(power), tmp_path)


def test_a_method_that_is_replaced_on_our_class_counts(tmp_path, monkeypatch):
    train(tiny("implicit"), tmp_path)
    monkeypatch.setattr(type(regression()), "loss", lambda self, answers, episodes: answers.sum())
    with pytest.raises(FileExistsError, match="the task has changed"):
        train(tiny("implicit"), tmp_path)


def test_a_callback_that_measures_something_else_does_not_get_the_old_history(tmp_path):
    def first(progress):
        return {"score": 1}

    train(tiny("implicit"), tmp_path, callbacks=[first])
    train(tiny("implicit"), tmp_path, callbacks=[first, lambda progress: None])
    with pytest.raises(FileExistsError, match="another callback"):
        train(tiny("implicit"), tmp_path, callbacks=[lambda progress: {"score": 2}])


def measuring(n):
    return lambda progress: {"score": n}


def test_a_callbacks_settings_count_but_not_its_counter_or_another_callbacks(tmp_path):
    seen = {"calls": 0}

    def count(progress):
        seen["calls"] += 1
        return seen

    def stop_at(step):
        def stop(progress):
            if progress.step == step:
                raise KeyboardInterrupt

        return stop

    with pytest.raises(KeyboardInterrupt):
        train(tiny("implicit"), tmp_path, callbacks=[measuring(1), count, stop_at(2)])
    train(tiny("implicit"), tmp_path, callbacks=[measuring(1), count, stop_at(None)])
    with pytest.raises(FileExistsError, match="another callback"):
        train(tiny("implicit"), tmp_path, callbacks=[measuring(2), count])


def shrinking(factor):
    def shrink(progress):
        next(progress.model.parameters()).data.mul_(factor)

    return shrink


def assigning(factor):
    @torch.no_grad()
    def shrink(progress):
        for weight in progress.model.parameters():
            weight *= factor

    return shrink


def freezing(factor):
    def freeze(progress):
        next(progress.model.parameters()).requires_grad = factor < 0.7

    return freeze


@pytest.mark.parametrize("make", [shrinking, assigning, freezing])
def test_a_callback_that_changes_the_model_is_part_of_the_run(tmp_path, make):
    first = train(tiny("implicit"), tmp_path / "with", callbacks=[make(0.9)])
    assert first != train(tiny("implicit"), tmp_path / "without")
    assert first == train(tiny("implicit"), tmp_path / "with", callbacks=[make(0.9), measuring(1)])
    for folder, callbacks in (("with", [make(0.5)]), ("with", []), ("without", [make(0.9)])):
        with pytest.raises(FileExistsError, match="a callback that may change the model"):
            train(tiny("implicit"), tmp_path / folder, callbacks=callbacks)


def test_a_file_that_the_loss_opens_counts_and_one_that_a_callback_opens_does_not(tmp_path):
    class Mine(Shift):
        def loss(self, predictions, episodes):
            return super().loss(predictions, episodes) ** int((tmp_path / "power").read_text())

    def look(progress):
        (tmp_path / "notes").read_text()

    (tmp_path / "power").write_text("1")
    for text in "ab":
        (tmp_path / "notes").write_text(text)
        train(tiny("implicit", Mine()), tmp_path / "run", callbacks=[look])
    (tmp_path / "power").write_text("2")
    with pytest.raises(FileExistsError, match="power has changed"):
        train(tiny("implicit", Mine()), tmp_path / "run")


class FromFile(Shift):
    def __init__(self, path, noise=0.0):
        self._power = float(Path(path).read_text())

    def loss(self, predictions, episodes):
        return super().loss(predictions, episodes) ** self._power


def test_a_run_and_its_model_follow_a_tasks_file_and_not_its_path(tmp_path):
    (file := tmp_path / "power.txt").write_text("1")
    own = train(tiny("implicit", FromFile(file)), out := tmp_path / "run")
    task = FromFile(file := file.rename(tmp_path / "moved.txt"))
    assert train(tiny("implicit", task), out, stop_at=3) == own
    assert fl.load(out, task=task).fingerprint() == own
    with pytest.raises(ValueError, match=r"noise was 0\.0.*accept_old=True"):
        fl.load(out, task=FromFile(file, noise=1))
    file.write_text("2")
    with pytest.raises(FileExistsError, match="FromFile's path has changed"):
        train(tiny("implicit", FromFile(file)), out)
    with pytest.raises(ValueError, match="other data"):
        fl.load(out, task=FromFile(file))
    assert fl.load(out, task=FromFile(file), accept_old=True).fingerprint() == own


@pytest.mark.slow
def test_a_language_models_run_is_that_of_its_prompts(tmp_path):
    def wrapped(**options):
        return fl.wrap(language_model("gpt2", tmp_path / "model"), relation(), **options)

    own = train(wrapped(), tmp_path / "run")
    fl.evaluate(used := wrapped(), used.task, n_episodes=4, context_lengths=[], controls=False)
    assert train(used, tmp_path / "run", stop_at=3) == own
    for options in ({"template": "{x} is {y}\n"}, {"prefix": "Go on.\n"}):
        with pytest.raises(FileExistsError, match="what wrap was given"):
            train(wrapped(**options), tmp_path / "run")


def test_other_settings_are_not_accepted(tmp_path):
    train(tiny("implicit"), tmp_path)
    with pytest.raises(FileExistsError, match="seed was 0"):
        train(tiny("implicit"), tmp_path, seed=1, accept_old=True)


def test_a_hook_may_keep_what_it_sees(tmp_path):
    model, seen = tiny("implicit"), []
    model.add_hook(POINT, lambda x, hook: seen.append(x.detach()))
    with suppress(KeyboardInterrupt):
        train(model, tmp_path, stop_at=2)
    assert train(model, tmp_path, stop_at=1) == train(model, tmp_path, stop_at=3)


def test_weights_that_were_edited_after_an_interruption_are_not_rolled_back(tmp_path):
    with suppress(KeyboardInterrupt):
        train(model := tiny("implicit"), tmp_path, stop_at=2)
    model.embed.W_E.data += 1
    with pytest.raises(FileExistsError, match="other weights"):
        train(model, tmp_path)


def test_given_episodes_count_with_their_latents(tmp_path):
    episodes = regression().sample(8, seed=0)
    train(tiny("explicit_mlp", auxiliary_weight=1.0), tmp_path, episodes=episodes)
    episodes.latents["w"] += 1
    with pytest.raises(FileExistsError, match="set of episodes"):
        train(tiny("explicit_mlp", auxiliary_weight=1.0), tmp_path, episodes=episodes)
