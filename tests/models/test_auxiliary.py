import pytest
import torch
import torch.nn.functional as F

import factorlens as fl
from helpers import classification, regression, scrambled, tiny


@pytest.mark.parametrize("kind", ["gpt2", "lstm"])
def test_the_loss_adds_cross_entropies_at_every_x_token(kind):
    task = classification()
    targets = ["factor_1", "factor", "factor_2"]
    model = scrambled(tiny(kind, task, auxiliary_weight=0.1, auxiliary_targets=targets))
    episodes = task.sample(8, seed=0)
    answers, cache = model.run_with_cache(episodes)
    final = cache["ln_final.hook_normalized"] * model.ln_final.w + model.ln_final.b
    first, hidden, second = model.auxiliary(final[:, ::2]).mT.split([4, 3, 3], dim=1)
    of_items = F.cross_entropy(first, episodes.factors["factor_1"])
    of_items += F.cross_entropy(second, episodes.factors["factor_2"])
    of_latent = F.cross_entropy(hidden, episodes.latents["factor"][:, None].expand(-1, 6))
    expected = F.cross_entropy(answers.mT, episodes.y) + 0.1 * (of_items / 2 + of_latent)
    run = fl.train(
        model, task, episodes=episodes, steps=1, device="cpu", precision="fp32", progress=False
    )
    assert run.history["loss"][0] == pytest.approx(expected.item(), rel=1e-5)


def test_it_changes_no_other_weight_and_is_saved(tmp_path):
    plain, model = tiny("gpt2"), tiny("gpt2", auxiliary_weight=1.0, auxiliary_targets="w")
    episodes = regression().sample(2, seed=0)
    assert torch.equal(plain(episodes), model(episodes))
    model.save(tmp_path)
    assert fl.load(tmp_path).cfg == model.cfg


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (classification(), {"auxiliary_targets": ["factor"]}, "auxiliary_weight above 0"),
        (classification(), {"auxiliary_weight": 1, "auxiliary_targets": "factr"}, "Did you mean"),
        (fl.make_task("mlp_regression"), {"auxiliary_weight": 1}, "has neither"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(ValueError, match=message):
        tiny("gpt2", task, **options)


def test_a_task_with_other_targets_is_refused():
    model = tiny("gpt2", classification(), auxiliary_weight=0.1)
    with pytest.raises(ValueError, match="Make the model for this task"):
        fl.train(model, classification(factor_sizes=(4, 3, 3)), steps=1, progress=False)
