"""The readers, through the task: other spellings of one data set must give the same episodes."""

import gzip
import sys
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from factorlens_tasks.genes import cells as perturb_matrix
from factorlens_tasks.genes import screens as perturb_table
from factorlens_tasks.genes.task import GeneExpression
from helpers import same_episodes

GENES = ["KLF1", "GATA1", "TAL1", "HBB", "MYB", "SPI1", "AHSP"]
LABELS = ["ctrl", "A", "B", "C", "A+B", "B+C"] * 10
COUNTS = np.random.default_rng(0).poisson([0.3, 9, 1, 4, 2, 0.6, 6], (60, 7))
FORMATS = {"dense": np.asarray, "csr": sparse.csr_matrix, "csc": sparse.csc_matrix}


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(perturb_matrix, "_VALUES_A_BLOCK", 130)
    monkeypatch.setattr(perturb_table, "_VALUES_A_BLOCK", 130)


def annotated(values=COUNTS, labels=LABELS, column="condition"):
    obs = pd.DataFrame({column: labels}, index=[f"cell{row}" for row in range(len(labels))])
    return anndata.AnnData(values, obs, pd.DataFrame(index=GENES))


def table(**columns):
    return pd.DataFrame({"arm": LABELS, **columns, **dict(zip(GENES, COUNTS.T, strict=True))})


def load(data, **options):
    return GeneExpression(data=data, **{"n_context": 3, "n_genes": 5, **options})


def load_text(folder, text, **options):
    (folder / "cells.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(folder / "cells.csv", **options)


def assert_same(task, other):
    assert task.options["fingerprint"] == other.options["fingerprint"]
    for split in ("train", "validation", "test"):
        assert same_episodes(*(each.sample(8, split=split, seed=0) for each in (task, other)))


def assert_holds(task, logs):
    """The genes and the held-out cells are those that pandas finds in these values."""
    frame = pd.DataFrame(logs, index=LABELS, columns=GENES)
    (held_out,) = task.held_out_conditions
    assert list(task.genes) == sorted(frame.drop(held_out).var().nlargest(5).index)
    cells = task.sample(1, n_context=9, split="test", seed=0).y[0].numpy()
    expected = frame.loc[held_out, list(task.genes)].to_numpy()
    np.testing.assert_allclose(sorted(cells.tolist()), sorted(expected.tolist()), rtol=1e-6)


@pytest.mark.parametrize("where", ["memory", "file", "backed"])
@pytest.mark.parametrize("form", FORMATS)
def test_counts_in_any_storage_are_normalised_and_logged(tmp_path, form, where):
    data = annotated(FORMATS[form](COUNTS.astype(np.float32)))
    data.write_h5ad(path := tmp_path / "a.h5ad")
    given = {"memory": data, "file": path}.get(where)
    task = load(anndata.read_h5ad(path, backed="r") if given is None else given)
    assert_holds(task, np.log1p(1e4 * COUNTS / COUNTS.sum(1, keepdims=True)))
    assert_same(task, load(annotated()))
    assert (sparse.csr_matrix(data.X).toarray() == COUNTS).all()


def test_logs_are_kept_and_the_scale_can_be_overridden():
    assert_holds(load(annotated(np.log1p(COUNTS))), np.log1p(COUNTS))
    assert_holds(load(annotated(), scale="log"), COUNTS)
    assert_holds(load(annotated(COUNTS - 2.5), scale="log"), COUNTS - 2.5)
    normalised = np.log1p(1e4 * COUNTS / COUNTS.sum(1, keepdims=True))
    assert_holds(load(annotated(COUNTS * 7.5), scale="counts"), normalised)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (COUNTS - 2.5, "negative values"),
        (COUNTS * 7.5, "too large for a logarithm"),
        (COUNTS + np.eye(7)[3] / 2, r"\['HBB'\] hold fractions"),
        (
            np.where(np.eye(60, 7, -3)[:, ::-1] * np.eye(7)[4], np.nan, COUNTS),
            "'MYB' has a missing",
        ),
        (np.ones((60, 7)), "Fewer than two genes vary"),
    ],
)
def test_doubtful_values_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        load(annotated(values))


def test_held_out_cells_do_not_affect_the_genes_or_the_baseline():
    logs = np.log1p(COUNTS)
    task, changed = load(annotated(logs)), logs.copy()
    changed[np.isin(LABELS, task.held_out_conditions), GENES.index("KLF1")] = 19.5
    other = load(annotated(changed))
    assert "KLF1" not in other.genes
    assert (other.genes, other.y) == (task.genes, task.y)
    episodes = task.sample(4, split="test", seed=0)
    changed = np.where(np.isin(LABELS, task.held_out_conditions)[:, None], 3.5, logs)
    assert torch.equal(load(annotated(changed)).context_free(episodes), task.context_free(episodes))


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("guide_ids", ["", "A", "B", "C", "A,B", "B,C"], [None, "A", "B", "C", "B,A", "C, B"]),
        (
            "condition",
            ["ctrl", "A+ctrl", "ctrl+B", "C+ctrl", "B+A", "B+C"],
            ["ctrl+ctrl", "ctrl+A", "B", "c+CTRL", "a+b", "C+B"],
        ),
        (
            "Perturbation",
            ["control", "A", "B", "C", "A_B", "C_B"],
            ["non_targeting", "A_A", " B ", "C_NegCtrl0", "B_A", "B_C"],
        ),
    ],
)
def test_label_conventions_agree(column, first, second):
    task = load(annotated(labels=pd.Categorical((first + second) * 5), column=column))
    assert task.conditions == ("control", "A", "A+B", "B", "B+C", "C")
    assert_same(task, load(annotated()))


def test_the_order_of_cells_and_genes_does_not_matter():
    rng = np.random.default_rng(1)
    assert_same(load(annotated()[rng.permutation(60), rng.permutation(7)]), load(annotated()))


def test_unlabelled_cells_are_not_controls():
    extra = annotated(np.vstack([COUNTS, 50 * COUNTS[:4]]), [*LABELS, None, "", "nan", "NA"])
    with pytest.warns(UserWarning, match="4 cells have no label"):
        assert_same(load(extra), load(annotated()))


def test_unusual_labels_need_an_option():
    data = annotated(labels=[label.replace("ctrl", "mock") for label in LABELS], column="target")
    with pytest.raises(ValueError, match=r"\['target'\].*column="):
        load(data)
    with pytest.raises(ValueError, match=r"'mock'.* control=.* control=False"):
        load(data, column="target")
    assert "mock" in load(data, column="target", control=False).targets
    with pytest.raises(ValueError, match="No cell is labelled 'sham'"):
        load(data, column="target", control="sham")
    assert_same(load(data, column="target", control="mock"), load(annotated()))
    data.obs["condition"] = data.obs["arm"] = "x"
    with pytest.raises(ValueError, match="several columns"):
        load(data)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_large_file_is_never_dense(tmp_path, monkeypatch, form):
    monkeypatch.setattr(perturb_matrix, "_VALUES_A_BLOCK", 2**22)
    rng, shape = np.random.default_rng(0), (6000, 10_000)
    places = tuple(rng.integers(size, size=60_000) for size in shape)
    matrix = FORMATS[form]((np.ones(60_000, dtype=np.float32), places), shape=shape)
    obs = pd.DataFrame({"condition": LABELS * 100}, index=list(map(str, range(6000))))
    anndata.AnnData(matrix, obs).write_h5ad(tmp_path / "a.h5ad")
    tracemalloc.start()
    try:
        task = load(tmp_path / "a.h5ad", n_genes=5000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(task.genes) == 5000
    assert peak < 6000 * 5000  # a quarter of even the kept genes as dense floats


def test_files_that_cannot_be_read_name_the_cause(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="gears, scperturb"):
        load("gear")
    with pytest.raises(TypeError, match="got DataFrame"):
        load(table())
    (tmp_path / "a.h5ad").write_text("<html>")
    with pytest.raises(ValueError, match="no AnnData file"):
        load(tmp_path / "a.h5ad")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table().to_csv().encode())[:-30])
    with pytest.raises(ValueError, match="cut short"):
        load(tmp_path / "a.csv.gz")
    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(ImportError, match=r"factorlens-icl\[anndata\]"):
        load(tmp_path / "a.h5ad")


NOTES = ["leiden_0.5", "seurat_clusters", "UMAP1", "tSNE_2", "PC_1", "G2M.Score", "S_score"]
NOTES += ["RNA_snn_res.0.8", "log1p_total_counts", "total_counts_mt", "nCount_ADT", "orig.ident"]
PLAIN = table().to_csv(index=False)
SPELLINGS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "bars": PLAIN.replace(",", "|"),
    "spaces": PLAIN.replace(",", " "),
    "padded": PLAIN.replace(",", " , "),
    "byte-order mark": "\ufeff" + PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "blank rows": "\n,,\n" + PLAIN.replace("\n", "\n\n,,,,,,,\n"),
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "lower case": PLAIN.lower(),
    "full-width letters": PLAIN.replace("\nA,", "\n\uff21,", 1),
    "upper case": PLAIN.upper(),
    "quoted, with an index": table().to_csv(quoting=1),
    "a separator after each row but the header": PLAIN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "a title": "Screen 3, normalised\n" + PLAIN,
    "a title that names the column": "arm,all\nExported,today,,,,,,\n\n" + PLAIN,
    "a row of groups": "about,counts,,,,,,counts\n" + PLAIN,
    "Excel's first line": "sep=;\n" + PLAIN.replace(",", ";"),
    "row names, as R writes them": table().to_csv(index_label=False, sep=" "),
    "two files joined": PLAIN.replace("\nctrl,", "\n" + PLAIN.split()[0].upper() + "\nctrl,"),
    "literal quotes": table(note=['"', "x", '5" dish'] * 20).to_csv(sep="\t", quoting=3),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "windows-1252": PLAIN.replace("\nA,", "\nA\u00a0,", 1).encode("cp1252"),
    "a zero-width space": PLAIN.replace("\nA,", "\nA\u200b,", 1),
    "scanpy's and Seurat's columns": table(**dict.fromkeys(NOTES, range(60))).to_csv(),
    "annotations": table(gemgroup=range(60), cell_type="K562", pct_mito=0.5).to_csv(index=False),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_loads_the_same_however_it_was_saved(tmp_path, spelling):
    assert_same(load_text(tmp_path, SPELLINGS[spelling]), load(annotated()))


def test_a_column_of_totals_sets_the_depth(tmp_path):
    totals = np.arange(60) * 100 + 900
    frame = table(**{"Total UMI": totals, "GemGroup": np.arange(60) ** 2})
    frame.to_csv(tmp_path / "a.tsv.gz", sep="\t", index=False)
    assert_holds(load(tmp_path / "a.tsv.gz"), np.log1p(1e4 * COUNTS / totals[:, None]))


def test_genes_that_resemble_annotations_are_kept(tmp_path):
    names = {"PCTP", "ID1", "PC", "NUMB", "PCNA", "C1orf112", "MT-CO1", "SUMO1", "AC004.1"}
    text = table(**dict.fromkeys(names, range(60))).to_csv()
    assert names < set(load_text(tmp_path, text, n_genes=20).genes)


@pytest.mark.parametrize(("separator", "places"), [(";", 3), ("\t", 2), (",", 3)])
def test_decimal_commas(tmp_path, separator, places):
    logs = np.log1p(COUNTS + 2).round(places)  # with three places, each could be thousands
    frame = pd.DataFrame(logs, columns=GENES).assign(arm=LABELS)
    text = frame.to_csv(sep=separator, decimal=",", float_format=f"%.{places}f")
    assert_holds(load_text(tmp_path, text), logs)


@pytest.mark.parametrize(
    ("mark", "options"), [(",", {"decimal": "."}), (".", {"decimal": ","}), ("\u202f", {})]
)
def test_thousands_set_apart(tmp_path, mark, options):
    frame = pd.DataFrame(300 * COUNTS, columns=GENES).map(lambda n: f"{n:,}".replace(",", mark))
    text = frame.assign(arm=LABELS).to_csv(sep=";")
    assert_same(load_text(tmp_path, text, **options), load(annotated(300 * COUNTS)))


def test_a_task_that_the_first_release_misread_is_restored_by_its_fingerprint(tmp_path):
    labels = [label.replace("B+C", "B|A") for label in LABELS]
    text = table(UMAP1=range(60)).assign(arm=labels).to_csv()
    assert load_text(tmp_path, text).conditions == ("control", "A", "A+B", "B", "C")
    with pytest.warns(UserWarning, match="0.1.0 misread"):
        task = load_text(tmp_path, text, fingerprint="fa976e1152cb1093")  # as 0.1.0 gave it
    assert "B|A" in task.conditions


@pytest.mark.parametrize("gene", ["PCA3", "DCX", "Pcx"])
def test_a_gene_that_is_named_like_a_component_is_not_dropped_in_silence(tmp_path, gene):
    text = table(**{gene: range(60)}, PC1=range(60), PC2=range(60)).to_csv(index=False)
    with pytest.raises(ValueError, match=rf"\['{gene}'\].*also_genes="):
        load_text(tmp_path, text)
    assert {*load_text(tmp_path, text, also_genes=gene, n_genes=99).genes} - {*GENES} == {gene}


def test_other_numbers_must_be_called_genes_or_not(tmp_path):
    text = table(day=range(60)).to_csv(index=False)
    with pytest.raises(ValueError, match=r"\['day'\].*not_genes=.*also_genes="):
        load_text(tmp_path, text)
    saved = load(annotated())  # earlier releases left such a column out
    assert_same(load_text(tmp_path, text, fingerprint=saved.options["fingerprint"]), saved)
    assert "day" in load_text(tmp_path, text, also_genes="day", n_genes=8).genes
    assert_same(load_text(tmp_path, text, not_genes=["Day"]), load(annotated()))
    with pytest.raises(ValueError, match="no such column"):
        load_text(tmp_path, text, not_genes=["days"])


BROKEN = {
    "is empty": "\n\n",
    "no cells": "arm,A,B\n",
    r"line 2\) has no column called": "My screen\n" + PLAIN.replace("arm", "leg"),
    "Save the table as CSV": b"PK\3\4" + bytes(range(256)),
    "Line 62 .* 2 fields": PLAIN + "A,1\n",
    "Line 62 .* summary": PLAIN + "Total,9,9,9,9,9,9,9\n",
    "holds no labels": table().assign(arm="").to_csv(),
    "Line 62 .* 9 fields": PLAIN + "A,B,1,1,1,1,1,1,1\n",
    "Line 62 .* '' in column 'TAL1'": PLAIN + "A,1,1,,1,1,1,1\n",
    "Line 2 .* 'NA' in column 'X1'": table(X1="NA").to_csv(index=False),
    "Line 2 .* '1,500', whose comma .* decimal=": table(X1="1,500").to_csv(sep="\t"),
    "line 62 .* quote is left open": PLAIN + '"A,1,1,1,1,1,1,1\nB",1,1,1,1,1,1,1\n',
    "Line 3 .* 10 fields": table().assign(note="").to_csv(index=False).replace("\nA,", "\nA,1,"),
    "Line 2 .* 9 fields": table().to_csv(index_label=False),
    "several columns called 'myb'": table(Myb=1).to_csv(),
    "total count of 1.234": table(total_umi="1.234").to_csv(),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_table_names_the_cause(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, BROKEN[message])
