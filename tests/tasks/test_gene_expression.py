import itertools

import anndata
import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch

import factorlens as fl
from factorlens_tasks.genes.task import GeneExpression, LowRankGaussian
from helpers import KINDS, noise_like, same_episodes, tiny

SINGLES = list("ABCDE")
PAIRS = ["+".join(pair) for pair in itertools.combinations(SINGLES, 2)]


def small_gene_expression(folder):
    counts = np.random.default_rng(0).poisson(4.0, (330, 6))
    table = pd.DataFrame(counts, columns=[f"GENE{number}" for number in range(6)])
    table["perturbation"] = ["control", *(f"KO{number}" for number in range(10))] * 30
    table.to_csv(folder / "cells.csv", index=False)
    return {"data": folder / "cells.csv"}


def screen(sizes=None):
    """Gene G0 gives away a cell's row. The others have a mean for each condition."""
    sizes = sizes or dict.fromkeys(["control", *SINGLES, *PAIRS], 20)
    rng = np.random.default_rng(0)
    means = np.repeat(rng.uniform(1, 4, (len(sizes), 6)), list(sizes.values()), axis=0)
    values = (means + rng.normal(0, 0.2, means.shape)).clip(0)
    values[:, 0] = np.arange(len(values)) / 100
    labels = np.repeat(list(sizes), list(sizes.values()))
    obs = pd.DataFrame({"condition": labels}, index=list(map(str, range(len(labels)))))
    return anndata.AnnData(values, obs, pd.DataFrame(index=[f"G{gene}" for gene in range(6)]))


def rows(y):
    return (y[..., 0] * 100).round().long().numpy()


@pytest.fixture(scope="module")
def task():
    return GeneExpression(data=screen(), n_context=5)


@pytest.mark.parametrize("split", ["train", "validation", "test", "ood"])
def test_an_episode_holds_real_cells_of_its_condition(task, split):
    data, episodes = screen(), task.sample(400, n_query=3, split=split, seed=0)
    np.testing.assert_allclose(episodes.y, data.X[rows(episodes.y)], rtol=1e-6)
    names = np.array(task.conditions)[episodes.latents["condition"]]
    assert (data.obs["condition"].to_numpy()[rows(episodes.y)] == names[:, None]).all()
    expected = task.held_out_conditions if split in ("test", "ood") else task.training_conditions
    assert set(names) == set(expected)
    marked = [np.array(task.targets)[row == 1] for row in episodes.latents["targets"].numpy()]
    assert ["+".join(targets) or "control" for targets in marked] == list(names)
    assert all(len(set(cells)) == 8 for cells in rows(episodes.y))


def test_cells_are_equally_likely_as_queries_and_as_context(task):
    episodes = task.sample(12_000, split="test", seed=0)
    for y, expected in ((episodes.y_query, 200), (episodes.y_context, 1000)):
        counts = np.unique(rows(y), return_counts=True)[1]
        assert len(counts) == 60
        assert np.abs(counts - expected).max() < 4 * expected**0.5


def test_training_never_draws_a_validation_query(task):
    trained = set(rows(task.sample(2000, n_query=16, seed=0).y).flat)
    validation = task.replace(n_context=9).sample(2000, n_query=6, split="validation", seed=0)
    asked = set(rows(validation.y_query).flat)
    assert (len(trained), len(asked), trained & asked) == (13 * 16, 13 * 4, set())
    fits_in_reserve = task.sample(500, n_context=3, split="validation", seed=0)
    assert set(rows(fits_in_reserve.y).flat) == asked


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_a_query_is_never_in_its_context_even_when_cells_run_out(task, split):
    episodes = task.sample(200, n_context=15, n_query=30, split=split, seed=0)
    for context, queries in zip(rows(episodes.y_context), rows(episodes.y_query), strict=True):
        assert len(set(context)) == 15
        assert not set(context) & set(queries)


def test_small_conditions_are_left_out_with_a_warning():
    data = screen({"control": 30, "A": 4, "B": 12, "A+B": 8})
    with pytest.warns(UserWarning, match=r"1 of 4 conditions, such as \['A'\]"):
        task = GeneExpression(data=data, n_context=(2, 5))
    episodes = task.sample(200, n_context=2, seed=0)
    assert set(data.obs["condition"].to_numpy()[rows(episodes.y)].flat) == {"control", "B"}
    with pytest.raises(ValueError, match=r"only 10\. Use task.replace\(n_context=10\)"):
        task.sample(1, n_context=10)


def test_pairs_are_held_out_if_there_are_enough_and_never_the_control(task):
    assert task.held_out_conditions == ("A+B", "B+C", "B+E")  # saved models depend on this
    assert task.replace(split_seed=1).held_out_conditions != task.held_out_conditions
    few_pairs = screen(dict.fromkeys(["control", *SINGLES, "A+B"], 10))
    held_out = GeneExpression(data=few_pairs, n_context=2, held_out=0.5).held_out_conditions
    assert len(held_out) == 3
    assert set(held_out) < set(SINGLES)
    assert task.replace(held_out=0.99).training_conditions == ("control",)
    with pytest.raises(ValueError, match="cannot fill both"):
        GeneExpression(data=screen({"control": 9}))


def test_half_the_genes_are_hidden_and_only_those_count(task):
    episodes = task.sample(50, n_query=2, seed=0)
    shown, mask, y = episodes.x[:, :, 0].numpy(), episodes.x[:, :, 1].numpy(), episodes.y.numpy()
    assert (mask.sum(-1) == 3).all()
    assert len(np.unique(mask.reshape(-1, 6), axis=0)) == 20
    assert (shown == y * (1 - mask)).all()
    predictions = noise_like(episodes.y)
    errors = ((predictions.numpy() - y) ** 2 * mask).sum(-1) / 3
    for asked in (episodes, episodes.without_context()):
        np.testing.assert_allclose(task.score(predictions[:, 5:], asked), errors[:, 5:], rtol=1e-5)
    assert task.loss(predictions, episodes) == pytest.approx(errors.mean() / task.y.std**2)


def test_the_reference_is_the_context_mean(task):
    episodes = task.sample(20, n_query=2, seed=0)
    expected = screen().X[rows(episodes.y_context)].mean(1)
    np.testing.assert_allclose(task.reference(episodes), np.stack([expected] * 2, 1), rtol=1e-5)
    assert task.reference(episodes.without_context()) is None


def test_the_context_free_answer_is_least_squares_on_the_visible_genes(task):
    episodes = task.sample(6, split="test", seed=0)
    answers = task.context_free(episodes)
    assert torch.equal(answers, task.context_free(episodes.without_context()))
    cells = screen().X[np.unique(rows(task.sample(2000, seed=0).y))]
    for answer, (shown, mask) in zip(answers[:, 0], episodes.x_query[:, 0].numpy(), strict=True):
        inputs = np.column_stack([cells[:, mask == 0], np.ones(len(cells))])
        weights = np.linalg.lstsq(inputs, cells[:, mask == 1], rcond=None)[0]
        expected = np.append(shown[mask == 0], 1) @ weights
        np.testing.assert_allclose(answer[mask == 1], expected, atol=0.03)


def test_imputation_finds_shared_factors_among_many_genes():
    signal = noise_like(torch.empty(2200, 4), 1) @ noise_like(torch.empty(4, 200), 2)
    values, masked = signal + 0.5 * noise_like(signal, 3), noise_like(signal, 4)[2000:] > 0
    filled = LowRankGaussian(values[:2000]).impute(values[2000:] * ~masked, masked)
    assert (filled - values[2000:])[masked].square().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_every_model_takes_a_step(task, kind):
    model = tiny(kind, task)
    before = model.fingerprint()
    fl.train(model, task, steps=2, batch_size=4)
    assert model.fingerprint() != before
    assert np.isfinite(fl.evaluate(model, task, n_episodes=32).score)


def test_there_are_no_counterfactuals(task):
    with pytest.raises(ValueError, match="cells are measured"):
        task.counterfactuals(4, "condition")


def test_a_pickled_task_draws_the_same_and_leaves_global_state_alone(task):
    state = torch.get_rng_state()
    copy = cloudpickle.loads(cloudpickle.dumps(task))
    assert same_episodes(copy.sample(8, seed=1), task.sample(8, seed=1))
    assert torch.equal(state, torch.get_rng_state())


def test_data_too_large_to_save_is_found_again_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("factorlens_tasks.genes.cells.MOST_SAVED_BYTES", 0)
    data = screen()
    data.write_h5ad(tmp_path / "a.h5ad")
    monkeypatch.chdir(tmp_path)
    task = fl.make_task("gene_expression", data="a.h5ad", n_context=5, n_genes=4)
    tiny("implicit", task).save(tmp_path / "model")
    monkeypatch.chdir(tmp_path.parent)
    loaded = fl.load(tmp_path / "model").task
    assert (loaded.genes, loaded.held_out_conditions) == (task.genes, task.held_out_conditions)
    assert same_episodes(loaded.sample(8, seed=1), task.sample(8, seed=1))
    assert len(loaded.replace(n_genes=3).genes) == len(task.replace(n_genes=3).genes) == 3
    data.X[0] += 0.001
    data.write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(ValueError, match="differs from when the task was saved"):
        fl.load(tmp_path / "model")
    shorter = task.replace(n_context=4).replace(n_context=5)
    assert same_episodes(shorter.sample(8, seed=1), task.sample(8, seed=1))
    with pytest.raises(ValueError, match=r"Another n_genes needs the data.* has changed"):
        task.replace(n_genes=3)


def test_the_plot_shows_names_as_text():
    data = screen({"control": 9, r"$\b$": 9})
    data.var_names = [rf"$\bad{{{gene}$" for gene in range(6)]
    task = GeneExpression(data=data, n_context=3)
    episodes = task.sample(2, split="test", seed=0)
    ax = task.plot(episodes)
    ax.figure.canvas.draw()
    assert ax.get_title(loc="left") == r"$\b$"
    masked = episodes.y_query[0, 0][episodes.x_query[0, 0, 1] == 1]
    np.testing.assert_allclose(ax.collections[-1].get_offsets()[:, 1], masked)


@pytest.mark.parametrize(
    "options", [{"n_genes": 1}, {"held_out": 0}, {"held_out": 20}, {"scale": "raw"}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GeneExpression(data=screen(), **options)


@pytest.mark.gpu
def test_sampling_on_a_gpu_never_waits_for_it(task):
    task.sample(4, device="cuda", seed=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        episodes = task.sample(4, device="cuda", seed=0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_allclose(episodes.y.cpu(), screen().X[rows(episodes.y.cpu())], rtol=1e-6)
    assert task.context_free(episodes).is_cuda


def test_the_reference_h5ad_loads_and_says_why_it_is_too_small(reference_dir):
    path = reference_dir / "norman_50x50_gears_labels.h5ad"
    with pytest.warns(UserWarning, match="too few cells"):
        task = fl.make_task("gene_expression", data=path)
    assert len(task.held_out_conditions) == 8
    assert all("+" in name and "ctrl" not in name for name in task.held_out_conditions)
    with pytest.raises(ValueError, match="smaller n_context"):
        task.sample(4)
    with pytest.warns(UserWarning, match="too few cells"):
        episodes = task.replace(n_context=1).sample(16, seed=0)
    cells = anndata.read_h5ad(path)[:, list(task.genes)].X.toarray()
    assert all((cells == cell).all(1).any() for cell in episodes.y.flatten(0, 1).numpy())


@pytest.mark.slow
def test_a_model_learns_from_the_real_cells(reference_dir):
    task = fl.make_task("gene_expression", data=reference_dir / "norman_cells.tsv.gz")
    frame = pd.read_csv(reference_dir / "norman_cells.tsv.gz", sep="\t", index_col="arm")
    assert set(frame.columns) - set(task.genes) == {"gemgroup", "total_umi", "BCL11A"}
    assert (len(task.training_conditions), len(task.held_out_conditions)) == (85, 21)
    logs = np.log1p(1e4 * frame[list(task.genes)].div(frame["total_umi"], axis=0))
    # The mean of 40 other cells misses by a condition's variance, and a fortieth more.
    variance = logs.loc[list(task.held_out_conditions)].groupby("arm").var().mean(axis=None)

    model = tiny("explicit_mlp", task, d_model=32)
    fl.train(model, task, steps=300)
    result = fl.evaluate(model, task, context_lengths=[], n_query=8)
    assert result.reference == pytest.approx(variance * 41 / 40, rel=0.015)
    assert result.score < 1.03 * result.reference
