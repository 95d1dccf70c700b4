from dataclasses import replace

import pytest
import torch

import factorlens as fl
from helpers import classification, noise_like, regression, scrambled, tiny


@pytest.fixture
def model():
    return scrambled(tiny("lstm"))


@pytest.fixture
def episodes():
    return regression().sample(3, n_query=3, seed=0)


@pytest.mark.parametrize("observed", [False, True])
def test_it_equals_a_stacked_torch_lstm_on_each_query_alone(model, episodes, observed):
    stacked = torch.nn.LSTM(16, 16, num_layers=2, batch_first=True)
    stacked.load_state_dict(
        {
            f"{name[:-1]}{layer}": weight
            for layer, block in enumerate(model.blocks)
            for name, weight in block.lstm.named_parameters()
        }
    )
    ours = model.run_with_cache(episodes)[0] if observed else model(episodes)
    embedded = model.to_tokens(episodes).mT @ model.W_E
    for query in range(3):
        hidden, _ = stacked(embedded[:, [*range(12), 12 + query]])
        theirs = model.unembed(model.ln_final(hidden))[:, ::2]
        torch.testing.assert_close(ours[:, [*range(6), 6 + query]], theirs)


def test_the_cell_is_torchs_and_a_hook_on_it_reaches_the_output(model, episodes):
    answers, cache = model.run_with_cache(episodes)
    _, (hidden, cell) = model.blocks[0].lstm(cache["hook_embed"][:, :12])
    torch.testing.assert_close(cache["blocks.0.hook_cell"][:, 11], cell[0])
    torch.testing.assert_close(cache["blocks.0.hook_hidden"][:, 11], hidden[0])
    for name in ("blocks.0.hook_cell", "blocks.1.hook_hidden"):
        changed = model.run_with_hooks(episodes, fwd_hooks=[(name, lambda x, hook: x * 0)])
        assert not torch.allclose(changed, answers)
        torch.testing.assert_close(changed[0], changed[1])


@pytest.mark.parametrize("mode", ["zero", "identity"])
def test_ablated_it_has_no_memory(model, episodes, mode):
    other = replace(episodes, y_context=noise_like(episodes.y_context))
    assert not torch.allclose(model(episodes), model(other))
    with model.ablate_attention(mode):
        assert torch.equal(model(episodes), model(other))
        ablated = model.predict(episodes)
    torch.testing.assert_close(ablated, model(episodes.without_context()))


def test_the_seed_fixes_it_and_it_is_saved_and_analysed(tmp_path):
    before, task = torch.get_rng_state(), classification()
    model = tiny("lstm", task)
    assert torch.equal(before, torch.get_rng_state())
    assert (
        model.untrained(0).fingerprint() == model.fingerprint() != model.untrained(1).fingerprint()
    )
    model.save(tmp_path)
    assert fl.load(tmp_path).fingerprint() == model.fingerprint()
    swept = fl.das(model, task, "factor", rank=2, steps=2, n_episodes=32, controls=False).to_frame()
    assert {"blocks.0.hook_hidden", "blocks.1.hook_hidden"} <= set(swept["hook"])


def test_it_learns_a_regression_in_context():
    task = regression(dim=1)
    model = fl.make_model("lstm", task, n_layers=1, d_model=32)
    fl.train(model, task, steps=300, lr=1e-2, progress=False)
    result = fl.evaluate(model, task, context_lengths=[])
    assert result.score < 0.3 * result.context_free


def test_it_trains_in_bfloat16():
    task = classification()
    losses = [
        fl.train(tiny("lstm", task), task, steps=2, precision=each, progress=False).history["loss"]
        for each in ("bf16", "fp32")
    ]
    assert losses[0].tolist() == pytest.approx(losses[1].tolist(), rel=0.02)


def test_a_transformers_options_are_refused():
    with pytest.raises(ValueError, match="lstm option 'n_heads'"):
        fl.make_model("lstm", regression(), n_heads=2)
