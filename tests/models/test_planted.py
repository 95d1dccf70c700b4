import pytest
import torch

import factorlens as fl
from helpers import regression

TASK = regression(dim=6, n_context=24, noise=0)


def test_it_answers_with_what_each_role_allows(tmp_path):
    model, episodes = fl.make_model("planted", TASK), TASK.sample(16, n_query=3, seed=0)
    w, x = episodes.latents["w"][:, None], episodes.x_query
    expected = w[..., 0] * x[..., 0] + w[..., 1:3].mean(-1) * x[..., 1:3].sum(-1)
    answers, cache = model.run_with_cache(episodes)
    torch.testing.assert_close(answers[..., 0], expected, atol=0.02, rtol=0)
    assert list(model.hook_dict) == list(cache) == ["hook_bottleneck"]
    for index in (0, 3, 4):
        kept = cache["hook_bottleneck"] @ model.directions(f"w[{index}]")
        torch.testing.assert_close(kept[..., 0], w[..., index], atol=0.01, rtol=0)
    assert model.directions("w[0]").abs().max() < 0.9  # hidden by the rotation
    model.save(tmp_path)
    assert torch.equal(fl.load(tmp_path)(episodes), answers)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.make_model("planted", regression()), "dim=6"),
        (lambda: fl.make_model("planted", regression(), roles=["used", "entangled"]), "alone"),
        (lambda: fl.make_model("planted", regression(), roles=["used", "usd"]), "Did you mean"),
        (lambda: fl.make_model("planted", TASK).directions("w[5]"), "absent"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
