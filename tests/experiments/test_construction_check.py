import math

import pytest

import factorlens as fl
from factorlens.experiments.construction_check import printed_formulas
from helpers import classification, tiny

# Six factors of ten values, from 40,000 simulated episodes and from the paper's formulas.
SEEN = [1, 3, 5, 10, 20, 40]
TABLE = {
    "factor_formula": [0.275, 0.439, 0.613, 0.960, 1, 1],
    "factor": [0.167, 0.392, 0.783, 1, 1, 1],
    "accuracy_formula": [0.100, 0.175, 0.290, 0.629, 0.878, 0.985],
    "accuracy": [0.152, 0.253, 0.414, 0.684, 0.889, 0.987],
    "accuracy_bayes": [0.159, 0.262, 0.444, 0.750, 0.957, 0.999],
}
TASK = classification(n_context=20)


def heads_with_weights():
    used = fl.make_model("constructed", TASK).W_O.flatten(2).any(-1)
    return used.nonzero().tolist()


@pytest.mark.slow
def test_the_curves_match_an_independent_simulation_within_sampling_error():
    task = classification(factor_sizes=[10] * 6, items="one_hot", n_context=40)
    check = fl.check_construction(fl.make_model("constructed", task), task, n_episodes=2048)
    assert check.passed
    for name, column in TABLE.items():
        for n, expected in zip(SEEN, column, strict=True):
            error = 3 * math.sqrt(expected * (1 - expected) * (1 / 2048 + 1 / 40_000))
            tolerance = 6e-4 if name.endswith("formula") else error + 1e-3
            assert check.curves[name][n] == pytest.approx(expected, abs=tolerance), (name, n)


def test_the_formulas_equal_the_printed_sums():
    def s(i, n_factors=4, v=3):
        return 1 - sum(
            math.comb(i, j)
            * math.comb(n_factors, k)
            * (k - 1)
            / k
            * p**k
            * (1 - p) ** (n_factors - k)
            for j in range(i + 1)
            for p in [(v - 1) ** (i - j) / v**i]
            for k in range(2, n_factors + 1)
        )

    curves, srs = printed_formulas([3] * 4, 12), s(0)
    for i in range(1, 13):
        srs += (1 - srs) * s(i)
        cls = 2 * (3 ** (i - 1) - 2 ** (i - 1)) / 3**i * srs
        assert (curves["factor"][i], curves["accuracy"][i]) == pytest.approx((srs, cls + 1 / 3))
    assert printed_formulas([3, 4], 5) == {}


@pytest.mark.parametrize(("layer", "head"), heads_with_weights())
def test_ablating_any_head_with_weights_fails_at_its_layer(layer, head):
    def ablate(z, hook):
        z[:, :, head] = 0

    model = fl.make_model("constructed", TASK)
    with model.hooks([(f"blocks.{layer}.attn.hook_z", ablate)]):
        check = fl.check_construction(model, TASK, n_episodes=32)
    assert not check
    assert check.failed_layer == layer
    assert f"FAILED at layer {layer}" in repr(check)
    assert fl.check_construction(model, TASK, n_episodes=32).failed_layer is None


def test_the_ablations_cover_every_head_that_the_algorithm_needs():
    assert len(heads_with_weights()) == 3 + 3 + 4


@pytest.mark.parametrize(
    ("weight", "layer"), [("blocks.1.mlp.W_out", 1), ("blocks.2.mlp.W_in", 2), ("unembed.W_U", 2)]
)
def test_a_changed_weight_fails_at_its_layer(weight, layer):
    model = fl.make_model("constructed", TASK)
    model.get_parameter(weight).data.zero_()
    assert fl.check_construction(model, TASK, n_episodes=32).failed_layer == layer


def test_accuracy_falls_with_the_in_weights_component():
    checks = []
    task = classification(factor_sizes=(5, 5, 5, 5), items="one_hot", n_context=20)
    for width in (32, 12, 4):  # a narrow stream cannot keep twenty values apart
        learned = tiny("gpt2", task, d_model=width, n_layers=1)
        in_weights = fl.in_weights_score(learned, task, n_episodes=128, controls=False)
        model = fl.make_model("constructed", task, reader=in_weights.probe.reader(learned))
        checks.append(fl.check_construction(model, task, n_episodes=128))
        assert checks[-1].passed
        assert checks[-1].factors_read == pytest.approx(in_weights.score, abs=0.04)
    best, middle, worst = (check.curves["accuracy"][20] for check in checks)
    assert best > 0.9 > middle
    assert worst < 0.3
    assert checks[0].factors_read > checks[1].factors_read > checks[2].factors_read


def test_a_reader_ignores_the_batch_and_refuses_a_model_that_has_changed():
    learned, episodes = tiny("gpt2", TASK, d_model=4), TASK.sample(5, n_query=2, seed=0)
    read = fl.in_weights_score(learned, TASK, n_episodes=32, controls=False).probe.reader(learned)
    assert read(episodes).tolist() == [read(one)[0].tolist() for one in episodes]
    fl.train(learned, TASK, steps=1, progress=False)
    with pytest.raises(ValueError, match="other weights"):
        read(episodes)


def test_it_is_plotted_and_refuses_other_models():
    check = fl.check_construction(fl.make_model("constructed", TASK), TASK, n_episodes=32)
    assert check.curves["accuracy_formula"].isna().all()
    for measure in ("accuracy", "factor"):
        line, _ = check.plot(measure=measure).lines
        assert list(line.get_ydata()) == check.curves[measure].tolist()
    assert "Passed" in check._repr_html_()
    with pytest.raises(TypeError, match="needs make_model"):
        fl.check_construction(tiny("gpt2", TASK), TASK)
