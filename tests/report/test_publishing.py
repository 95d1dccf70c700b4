import html
import io
import re
import shutil
import subprocess
from itertools import pairwise

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from scipy import stats

import factorlens as fl
from factorlens.report.plots import plot_lines, short_site
from factorlens.report.text import row_label
from helpers import classification, regression, tiny

ODD = ["_mine_1", "$x_{$ & 5% <b>#|", "[a]--b~^\\end", "=1+1", "*"]


def value(dim=1, kind="a", lr=0.1, seed=0):
    return float(np.random.default_rng([seed, dim or 0, len(kind)]).normal(lr))


def job(dim=1, kind="a", lr=0.1, seed=0):
    if (kind, seed) == ("flaky", 0):
        raise RuntimeError("lost")
    return {"_r_2": value(dim, kind, lr, seed), "loss": -2.0 - seed}


def swept(**grid):
    return fl.sweep(job, {"seed": range(3), **grid}, workers=0, progress=False)


def expected(seeds=range(3), **setting):
    values = [value(**setting, seed=seed) for seed in seeds]
    return np.mean(values), *stats.ttest_1samp(values, 0).confidence_interval()


def drawn(ax):
    """By the legend's text: x, mean, low and high."""
    lines = [line for line in ax.lines if not line.get_label().startswith("_child")]
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    return {
        name: np.column_stack([line.get_xydata(), np.array(bars.get_segments())[:, :, 1]])
        for name, line, bars in zip(names, lines, ax.collections, strict=True)
    }


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def probed():
    model = tiny("implicit")
    return fl.probe(model, model.task, "w", n_episodes=32)


def test_a_sweeps_plot_has_scipys_intervals_and_pools_no_settings():
    result = swept(dim=[4, 1, 2], kind=["a", "_b"], lr=[0.1, 5.0])
    found = drawn(result.plot(x="dim", hue="kind"))
    assert list(found) == ["a, 0.1", "a, 5", "_b, 0.1", "_b, 5"]
    for name, points in found.items():
        kind, lr = name.split(", ")
        wanted = [(dim, *expected(dim=dim, kind=kind, lr=float(lr))) for dim in (1, 2, 4)]
        np.testing.assert_allclose(points, wanted)


def test_texts_and_none_are_categories():
    ax = swept(dim=[None, 2], kind=ODD).plot(x="dim", y="loss")
    assert [each.get_text() for each in ax.get_xticklabels()] == ["None", "2"]
    assert [name.replace(r"\$", "$") for name in drawn(ax)] == ODD
    ax.figure.canvas.draw()


def test_the_table_has_scipys_intervals_and_counts_the_seeds_that_ended():
    with pytest.warns(UserWarning, match="1 of 6 jobs failed"):
        result = swept(kind=["a_b", "flaky"], dim=2)
    head, *rows = (line.split(" & ") for line in re.findall(r"(.*) \\\\", result.to_latex()))
    assert head == ["kind", r"\_r\_2", "loss", "seeds"]
    for row, kind, seeds in zip(rows, ["a_b", "flaky"], [range(3), [1, 2]], strict=True):
        numbers = re.findall(r"-?[\d.]+", row[1].replace("$-$", "-"))
        wanted = expected(seeds, dim=2, kind=kind)
        assert list(map(float, numbers)) == pytest.approx(wanted, abs=5e-4)
        assert (row[0], row[3]) == (kind.replace("_", r"\_"), str(len(seeds)))
    assert "2 to 3 seeds" in result.plot().get_title()


def test_the_columns_are_in_the_order_that_was_asked_for():
    assert r"loss & \_r\_2 & seeds" in swept().to_latex(["loss", "_r_2"])


def test_a_dict_renames_measures_and_changes_no_number():
    result, names = swept(), {"loss": "Loss & more", "_r_2": "loss"}
    plain, renamed = (result.to_latex(each).splitlines() for each in (list(names), names))
    assert r"Loss \& more & loss & seeds" in renamed[2]
    assert renamed[3:] == plain[3:]
    assert result.plot(y={"loss": "Test error"}).get_ylabel() == "Test error"
    with pytest.raises(ValueError, match="name of its own"):
        result.to_latex({"loss": "same", "_r_2": "same"})


@pytest.mark.parametrize("rates", [np.logspace(-5, -2, 7), np.arange(1, 4) * 0.1])
def test_computed_numbers_give_ticks_that_do_not_overlap(rates):
    ax = swept(lr=rates).plot()
    ax.figure.canvas.draw()
    boxes = [each.get_window_extent() for each in ax.get_xticklabels()]
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_tasks_are_named_by_what_tells_them_apart():
    tasks = [regression(dim=1), regression(dim=12), classification()]
    result = fl.sweep(lambda task: 1, {"task": tasks}, workers=0, progress=False)
    names = ["LinearRegression(dim=1)", "LinearRegression(dim=12)", "HiddenFactor"]
    assert [each.get_text() for each in result.plot().get_xticklabels()] == names
    assert all(f"\n{name} & " in result.to_latex() for name in names)
    assert "noise" not in repr(result)
    assert result.table["task"].tolist() == list(map(str, tasks))


def test_one_seed_has_no_interval():
    result = swept(seed=[0])
    assert r"$-$2.000 & 1 \\" in result.to_latex("loss")
    assert result.plot().get_title() == "One seed"


def test_an_unknown_name_is_refused(tmp_path):
    result = swept(dim=[1, 2])
    for options in ({"x": "dims"}, {"hue": "seed"}, {"y": "r2"}):
        with pytest.raises((KeyError, ValueError), match=next(iter(options.values()))):
            result.plot(**options)
    with pytest.raises(ValueError, match="cannot be saved as"):
        result.save(tmp_path / "folder")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="no TeX")
def test_the_table_compiles_and_reads_as_the_names(tmp_path):
    swept(kind=ODD).save(tmp_path / "table.tex")
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + r"\input{table}\end{document}")
    for command in ("pdflatex -halt-on-error paper.tex", "pdftotext -layout paper.pdf"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    text = (tmp_path / "paper.txt").read_text(encoding="utf-8")
    assert all(piece in text for piece in ("{$ & 5% <b>#|", "[a]--b", "\\end", "=1+1", "*"))


def test_names_stay_text_in_csv_and_html(tmp_path, probed):
    result = swept(kind=ODD)
    result.save(tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table["kind"].unique().tolist() == [*ODD[:3], "'=1+1", "*"]
    assert table["_r_2"].tolist() == pytest.approx(result.table["_r_2"].tolist(), rel=1e-12)
    fl.save_report({"<i>_mine": result, "probe": probed}, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert not re.search("<[bi]>", page)
    assert all(name in html.unescape(page) for name in [*ODD, "<i>_mine", probed._headline()])
    assert page.count("data:image/png") == 2


def test_underscores_stay_in_legends_and_rows():
    ax = plot_lines({"_a_b": [pd.Series([0, 1])] * 2}, "x", "y", events={"_a_b": 1})
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_a_b"]
    assert row_label(pd.Series({"control": "model", "site": None, "label": "_a_b"})) == "_a_b"


def test_a_pdf_has_truetype_fonts_and_leaves_matplotlibs_settings(tmp_path, probed):
    before = matplotlib.rcParams["pdf.fonttype"], plt.get_fignums()
    probed.save(tmp_path / "saved.pdf")
    assert (matplotlib.rcParams["pdf.fonttype"], plt.get_fignums()) == before
    probed.plot().figure.savefig(tmp_path / "plotted.pdf")
    for name in ("saved.pdf", "plotted.pdf"):
        data = (tmp_path / name).read_bytes()
        assert data.startswith(b"%PDF")
        assert b"/FontFile2" in data
        assert b"/Type3" not in data


def test_pdfpages_get_the_text_that_any_figure_would_give(probed):
    def pages(save):
        with PdfPages(file := io.BytesIO(), metadata={"CreationDate": None}) as pdf:
            save(probed.plot().figure, pdf, format="pdf")
        return file.getvalue()

    assert pages(type(probed.plot().figure).savefig) == pages(plt.Figure.savefig)


@pytest.mark.parametrize("ending", ["pdf", "PNG", "csv", "html"])
def test_a_file_replaces_only_its_like(tmp_path, probed, ending):
    file = tmp_path / f"probe.{ending}"
    file.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        probed.save(file)
    assert file.read_text() == "mine"
    probed.save(file, overwrite=True)
    probed.save(file)
    assert len(file.read_bytes()) > 100


def test_what_has_no_plot_or_is_no_result_is_refused(tmp_path, probed):
    with pytest.raises(ValueError, match="A Probe cannot be saved as"):
        probed.probe.save(tmp_path / "probe.pdf")
    with pytest.raises(ValueError, match="savefig"):
        probed.save(tmp_path / "probe.svg")
    with pytest.raises(TypeError, match="is a float"):
        fl.save_report([probed, probed.score], tmp_path / "page.html")
    with pytest.raises(ValueError, match=r"ends in \.html"):
        fl.save_report([probed], tmp_path / "page.pdf")
    assert not list(tmp_path.iterdir())


def test_a_joints_name_is_shortened_and_stays_true():
    def short(cells):
        sites = [fl.Site(f"blocks.{layer}.z", "query", head=head) for layer, head in cells]
        return short_site(str(fl.Joint(sites)))

    assert short(np.ndindex(12, 4)) == "blocks.{0-11}.z head {0-3} @ query"
    assert short([(0, 1), (2, 1), (3, 1)]) == "blocks.{0,2,3}.z head 1 @ query"
    assert short([(0, 1), (1, 0)]) == "blocks.0.z head 1 @ query\n+ blocks.1.z head 0 @ query"
    assert short([(n, n) for n in range(9)]).endswith("head 2 @ query\n+ 6 more")


def test_a_joints_name_leaves_room_for_the_bars():
    model = tiny("implicit")
    hooks = [
        f"blocks.{n}.hook_{each}" for n in (0, 1) for each in ("resid_pre", "resid_post", "mlp_out")
    ]
    ax = fl.probe(model, model.task, "w", sites=fl.Joint(hooks), n_episodes=32).plot()
    ax.figure.canvas.draw()
    assert ax.get_position().width > 0.4


def test_a_joint_that_ends_in_an_mlp_is_not_mapped_as_one():
    model = tiny("implicit")
    sites = [fl.Joint([f"blocks.{n}.hook_attn_out", f"blocks.{n}.hook_mlp_out"]) for n in (0, 1)]
    ax = fl.patch(model, model.task, "zero", sites=sites, n_episodes=32).plot()
    assert "hook_attn_out" in ax.get_yticklabels()[0].get_text()
