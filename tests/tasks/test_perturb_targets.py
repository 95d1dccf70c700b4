import anndata
import numpy as np
import pandas as pd
import pytest

import factorlens as fl
from helpers import tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ("GATA1", "KLF1", "MYB")


def screen(labels, genes=("G1", "G2", "G3")):
    obs = pd.DataFrame({"condition": list(labels) * 5}).rename(index=str)
    counts = np.random.default_rng(0).poisson(9, (len(obs), len(genes)))
    return anndata.AnnData(counts, obs, pd.DataFrame(index=list(genes)))


def conditions(labels, **options):
    return fl.make_task("gene_expression", data=screen(labels), n_context=1, **options).conditions


@pytest.mark.parametrize(
    "spelling",
    [
        *("{0}_sgRNA{1}", "{0}_g{1}+ctrl", "{0}+ctrl{1}", "{0}-sg{1}", "{0}.gRNA_{1}"),
        *("{0} (guide {1})", "sg{0}_{1}", "{0}_g{1}|NTC_{1}", "{0}_non_targeting_{1}"),
        *("{0}_NegCtrl{1}__{0}_NegCtrl{1}", "{0}_g{1};{0}_g3", "{0}+none"),
        *("{0}_sg{2}", "{0}_{3}_1234{1}.23-P1P2"),
    ],
)
def test_guides_for_one_gene_are_one_condition(spelling):
    labels = [spelling.format(name, *guide) for name in NAMES for guide in ("1A+", "2B-")]
    assert conditions(["ctrl", "NTC_7", *labels]) == ("control", *NAMES)


@pytest.mark.parametrize("joint", [*"|;&/:-_. ", "__", " + ", " and ", " x ", "\u2013", "_g1_"])
@pytest.mark.parametrize("singles", [(), ("A+ctrl", "B")])
def test_a_pair_is_one_condition_in_either_order(joint, singles):
    found = conditions(["ctrl", "C", *singles, f"A{joint}B", f"B{joint}A"])
    assert set(found) == {"control", "A+B", "C", *(name[0] for name in singles)}


def test_names_that_resemble_guides_or_pairs_stay_whole():
    names = ["Eif4g1", "Eif4g2", "PSG1", "PSG2", "HLA-A", "HLA-B", "NKX2-1", "ERK1/2"]
    names += ["SGK1", "Sgk2", "CTRL2B", "G1", "G2"]
    assert set(conditions(["ctrl", *names, "G1_G2"])) == {"control", *names, "G1+G2"}
    data = screen(["ctrl", "AC004.1", "AC004.2"], genes=["AC004.1", "AC004.2"])
    assert len(fl.make_task("gene_expression", data=data, n_context=1).conditions) == 3


@pytest.mark.parametrize("tags", [("_1", "_2"), ("", "-2"), (".a", ".b"), ("_pBA576", "_pBA608")])
def test_tags_that_may_count_guides_are_asked_about(tags):
    meant = {name + tag: name for name in NAMES for tag in tags}
    with pytest.raises(ValueError, match=f"'GATA1{tags[0]}' and 'GATA1{tags[1]}'.*relabel="):
        conditions(["ctrl", *meant])
    assert conditions(["ctrl", *meant], relabel=meant) == ("control", *NAMES)
    assert set(conditions(["ctrl", *meant], relabel=lambda label: label)) == {"control", *meant}
    with pytest.raises(ValueError, match="no cell has that label"):
        conditions(["ctrl", *NAMES], relabel={"TAL1": "A"})


@pytest.mark.parametrize("spelling", ["{0}g{1}", "sg{1}_{0}", "sgRNA{1}_{0}"])
def test_an_unusual_guide_is_asked_about_unless_a_saved_model_settles_it(spelling):
    meant = {spelling.format(name, guide): name for name in NAMES for guide in "12"}
    data = screen(["ctrl", *meant])
    with pytest.raises(ValueError, match=r"may or may not be a guide.*relabel="):
        conditions(["ctrl", *meant])
    task = fl.make_task("gene_expression", data=data, n_context=1, relabel=meant)
    assert task.conditions == ("control", *NAMES)
    assert conditions(["ctrl", *meant], fingerprint=task.options["fingerprint"]) == task.conditions


def test_a_numbered_family_is_asked_about_unless_it_is_measured():
    labels = ["ctrl", "NKX2-1", "NKX2-5"]
    with pytest.raises(ValueError, match="'NKX2-1' and 'NKX2-5'"):
        conditions(labels)
    task = fl.make_task("gene_expression", data=screen(labels, labels[1:]), n_context=1)
    assert task.targets == ("NKX2-1", "NKX2-5")


def test_a_letter_of_another_alphabet_is_asked_about():
    with pytest.raises(ValueError, match=r"u041aLF1.*relabel="):
        conditions(["ctrl", *NAMES, "\u041aLF1"])


def test_points_that_may_set_thousands_apart_are_asked_about(tmp_path):
    counts = np.random.default_rng(0).poisson(1000, (20, 3))
    labels = ["ctrl", *NAMES] * 5
    tables = [pd.DataFrame(counts, labels, ["G1", "G2", "G3"]).rename_axis("condition")]
    tables.append(tables[0].apply(lambda gene: gene.map("{:,}".format).str.replace(",", ".")))
    for number, table in enumerate(tables):
        table.to_csv(tmp_path / f"{number}.csv", sep=";")

    def fingerprint(name, **options):
        task = fl.make_task("gene_expression", data=tmp_path / name, n_context=1, **options)
        return task.options["fingerprint"]

    with pytest.raises(ValueError, match=r"whose point may be.*decimal=',' for the second"):
        fingerprint("1.csv")
    assert fingerprint("1.csv", decimal=",") == fingerprint("0.csv")


def test_a_function_for_the_labels_is_saved_with_a_model(tmp_path):
    screen(["c-1", "A-1", "A-2", "B-1"]).write_h5ad(path := tmp_path / "a.h5ad")
    options = {"relabel": lambda label: label[0], "control": "c", "n_context": 1}
    tiny("implicit", fl.make_task("gene_expression", data=path, **options)).save(tmp_path / "model")
    assert fl.load(tmp_path / "model").task.conditions == ("control", "A", "B")


@pytest.mark.parametrize("control", ["NT", "safe_harbor", "AAVS1"])
def test_a_named_control_joins_the_usual_ones(control):
    labels = [control, f"{control}_2", "A+ctrl", f"{control}+A", f"B_{control}", "AAVS12"]
    assert conditions(labels, control=control) == ("control", "A", "AAVS12", "B")
    with pytest.raises(ValueError, match="No cell is labelled"):
        conditions(["ctrl", "A", "B"], control=control)
