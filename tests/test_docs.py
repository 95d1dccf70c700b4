"""Each page's Python blocks run in order, as a reader would paste them."""

import re

import pytest

import factorlens as fl
from helpers import ROOT


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_page(page):
    names = {"__name__": "example"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    return names


RESULTS = ROOT / "docs" / "results.md"
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if code_of(page) and page != RESULTS]


@pytest.mark.slow
def test_gpt2_learns_the_hidden_factor_as_the_results_page_says():
    names = run_page(RESULTS)
    assert names["accuracy"].score >= 0.95
    assert names["hidden"].score > 0.8 > 0.4 > names["hidden"].controls["untrained"]
    assert names["swap"].score > names["swap"].null + 0.3
    assert names["items"].probe.ablate_attention == "zero"
    assert names["items"].score > 0.8 > 0.3 > names["items"].controls["shuffled_labels"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(page)
    if page.name == "experiments.md":
        assert names["result"].failures.empty
    else:
        assert isinstance(names["model"], fl.Model)


def test_every_public_name_is_on_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?:::: factorlens|`fl)\.(\w+)", page)) == set(fl.__all__)
