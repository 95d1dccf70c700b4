"""A task keeps the data that it was made with, whatever becomes of its files."""

import pickle
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest

import factorlens as fl
from factorlens_tasks.text.relations import TextRelations
from helpers import same_episodes, tiny

WORDS = [f"w{number}" for number in range(30)]
PAIRS = pd.DataFrame({"input": WORDS, "output": [word.upper() for word in WORDS]})
TEXTS = pd.DataFrame({"text": WORDS, "label": [0, 1] * 15})
RANDOM = np.random.default_rng(0)
CELLS = pd.DataFrame(RANDOM.poisson(9, (120, 4)), columns=list("WUYZ"))
LABELS = ["ctrl", "A", "B", "C", "A+B", "B+C"] * 20
VECTORS = RANDOM.normal(size=(60, 4))
FACTORS = pd.DataFrame({"colour": ["red", "green", "blue"] * 20, "size": [10, 9] * 30})


def written(frame, path):
    frame.to_csv(path, index=False)
    return path


def saved(array, path):
    np.save(path, array)
    return path


def treebank(folder):
    for split in ("train", "dev", "test"):
        trees = (f"({n % 5} (2 {split}) (2 w{n}))\n" for n in range(20))
        (folder / f"{split}.txt").write_text("".join(trees))
    return folder


def annotated(labels=LABELS):
    obs = pd.DataFrame({"arm": labels}, index=list(map(str, range(120))))
    return anndata.AnnData(CELLS.to_numpy(copy=True), obs, pd.DataFrame(index=CELLS.columns))


CASES = {
    "pairs file": lambda at: ("text_relations", {"relations": written(PAIRS, at / "a.csv")}),
    "pairs frame": lambda at: ("text_relations", {"relations": {"a": PAIRS}}),
    "pairs dict": lambda at: ("text_relations", {"relations": {"a": dict(PAIRS.to_numpy())}}),
    "pairs generator": lambda at: ("text_relations", {"relations": ((w, w) for w in WORDS)}),
    "verbs": lambda at: ("word_relation", {"verbs": ((w, w + "ed", w + "ing") for w in WORDS)}),
    "gene table": lambda at: (
        "gene_expression",
        {"data": written(CELLS.assign(arm=LABELS, total_umi=99), at / "a.csv")},
    ),
    "anndata": lambda at: ("gene_expression", {"data": annotated(), "relabel": lambda own: own}),
    "treebank": lambda at: ("sst", {"data": treebank(at)}),
    "labelled file": lambda at: ("text_classification", {"data": written(TEXTS, at / "a.csv")}),
    "labelled frame": lambda at: (
        "text_classification",
        {"data": TEXTS, "labels": {0: "foo", 1: "bar"}},
    ),
    "item files": lambda at: (
        "hidden_factor",
        {"items": saved(VECTORS, at / "a.npy"), "factor_table": written(FACTORS, at / "a.csv")},
    ),
    "item arrays": lambda at: ("hidden_factor", {"items": VECTORS, "factor_table": FACTORS}),
}
CHANGES = {
    "text_relations": {"split_seed": 1},
    "word_relation": {"relations": ["past"]},
    "gene_expression": {"n_genes": 3, "held_out": 0.4},
    "sst": {"n_words": 5},
    "text_classification": {"split_seed": 1},
    "hidden_factor": {"item_seed": 1},
}


def make(case, folder, **changes):
    folder.mkdir(exist_ok=True)
    name, options = CASES[case](folder)
    return fl.make_task(name, n_context=3, **options, **changes), name


def are_alike(task, other):
    texts = ("inputs", "labels", "genes", "conditions", "vocabulary", "factor_values")
    return all(getattr(task, n, None) == getattr(other, n, None) for n in texts) and all(
        same_episodes(task.sample(8, split=split, seed=0), other.sample(8, split=split, seed=0))
        for split in ("train", "test")
    )


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_and_a_changed_task_need_no_file(tmp_path, case):
    task, name = make(case, tmp_path / "data")
    changed, _ = make(case, tmp_path / "data", **CHANGES[name])
    assert not are_alike(task, changed)
    shutil.rmtree(tmp_path / "data")
    tiny("implicit", task).save(tmp_path / "first")
    fl.load(tmp_path / "first").save(tmp_path / "second")
    loaded = fl.load(tmp_path / "second").task
    for each in (task, loaded, pickle.loads(pickle.dumps(loaded))):
        assert are_alike(each, task)
        assert are_alike(each.replace(**CHANGES[name]), changed)


def test_an_edited_list_reaches_only_a_new_task(tmp_path):
    task = make("pairs file", tmp_path)[0].with_latent_pool(1)
    tiny("implicit", task).save(tmp_path / "model")
    path = written(PAIRS.replace("w0", "z"), tmp_path / "a.csv")
    for each in (fl.load(tmp_path / "model").task, task.replace(n_context=2)):
        assert each.inputs == tuple(sorted(WORDS))
    assert "z" in task.replace(relations=path).inputs


def test_a_sweep_knows_data_by_its_contents(tmp_path):
    calls = tmp_path / "calls"

    def run(name, **options):
        grid = {"task": fl.make_task(name, n_context=3, **options), "seed": [0]}
        swept = fl.sweep(lambda task, seed: 1, grid, out=calls, workers=0, progress=False)
        assert swept.failures.empty
        return len(list(calls.rglob("factorlens.json")))

    assert run("text_relations", relations={"a": PAIRS}) == 1
    assert run("text_relations", relations=written(PAIRS[::-1], tmp_path / "a.csv")) == 1
    assert run("text_relations", relations={"a": PAIRS.replace("W0", "Z")}) == 2
    assert run("gene_expression", data=annotated()) == 3
    assert run("gene_expression", data=annotated()[::-1]) == 3
    assert run("gene_expression", data=annotated(LABELS[1:] + LABELS[:1])) == 4


def test_another_column_is_read_only_from_the_file_as_it_was(tmp_path):
    task, _ = make("gene table", tmp_path)
    assert task.replace(not_genes=["W"]).genes == ("U", "Y", "Z")
    written(CELLS.assign(arm=LABELS[::-1], total_umi=99), tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"Another not_genes .* has changed"):
        task.replace(not_genes=["W"])


def test_embeddings_too_large_to_save_are_found_again_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("factorlens_tasks.hidden_factor.own_items.MOST_SAVED_BYTES", 0)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    task = fl.make_task("hidden_factor", items=saved(VECTORS, "a.npy"), factor_table=FACTORS)
    tiny("implicit", task).save("model")
    tiny("implicit", task.replace(items=VECTORS)).save("from memory")
    monkeypatch.chdir("elsewhere")
    assert are_alike(fl.load("../model").task, task)
    saved(VECTORS[::-1], "../a.npy")
    with pytest.raises(ValueError, match="differs from when the task was saved"):
        fl.load("../model")
    with pytest.raises(ValueError, match=r"too large to save.*task="):
        fl.load("../from memory")
    assert fl.load("../from memory", task=task).task is task


def test_a_subclass_may_have_other_options():
    class Upper(TextRelations):
        def __init__(self, size):
            super().__init__(relations=PAIRS[:size])

    assert Upper(20).replace(size=25).options == {"size": 25}
