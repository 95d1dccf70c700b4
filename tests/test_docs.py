"""Each page's Python blocks run in order, as a reader would paste them, and nothing is stale."""

import re
from runpy import run_path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download

import factorlens as fl
from helpers import ROOT

list_hooks = SimpleNamespace(**run_path(ROOT / "scripts" / "list_hooks.py"))
run_tutorials = SimpleNamespace(**run_path(ROOT / "scripts" / "run_tutorials.py"))


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_page(page):
    names = {"__name__": "example"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    return names


RESULTS = ROOT / "docs" / "results.md"


@pytest.mark.long
@pytest.mark.slow
def test_gpt2_learns_the_hidden_factor_as_the_results_page_says():
    names = run_page(RESULTS)
    assert names["accuracy"].score >= 0.95
    assert names["hidden"].score > 0.8 > 0.4 > names["hidden"].controls["untrained"]
    assert names["swap"].score > names["swap"].null + 0.3
    assert names["items"].probe.ablate_attention == "zero"
    assert names["items"].score > 0.8 > 0.3 > names["items"].controls["shuffled_labels"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] if page.stem == "language-model" else [])
        for page in run_tutorials.PAGES
    ],
    ids=lambda page: page.name,
)
def test_a_page_shows_its_real_output(page):
    for name in re.findall(r'fl\.wrap\("(.*?)"', "".join(code_of(page))):
        try:
            hf_hub_download(name, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{name} is not cached, and the hub cannot be reached: {error}")
    blocks = run_tutorials.run(page)
    assert any(block.printed for block in blocks)
    for block in blocks:
        assert run_tutorials.agree(block.shown, block.printed), (
            f"The page shows\n{block.shown}\nbut the code prints\n{block.printed}\n"
            f"Run scripts/run_tutorials.py {page}, and check that the prose still holds."
        )
        assert all(file.is_file() for file in block.pictures)


@pytest.mark.parametrize(
    ("printed", "agrees"),
    [
        ("blocks.1   R² 0.90, effect 0.01, MSE 20.0: yes", True),
        ("blocks.1 R² 0.91,\neffect -0.02, MSE 21.0: yes", True),
        ("blocks.1 R² 0.70, effect 0.01, MSE 20.0: yes", False),
        ("blocks.1 R² nan, effect 0.01, MSE 20.0: yes", False),
        ("blocks.2 R² 0.90, effect 0.01, MSE 20.0: yes", False),
        ("blocks.1 R² 0.90, effect 0.01, MSE 20.0: no", False),
        ("", False),
    ],
)
def test_drift_is_told_from_noise(printed, agrees):
    assert run_tutorials.agree("blocks.1 R² 0.90, effect 0.01, MSE 20.0: yes", printed) is agrees


def test_rewriting_a_page_changes_only_its_output_and_pictures(tmp_path):
    def page(first, second):
        return (
            f"Prose\n\n```python\nn = 2\n```\n{first}\n```py\nnot run\n```\n\n"
            "```python\nimport matplotlib.pyplot as plt\nplt.plot([n])\nprint(n + 1)\n```\n"
            f"{second}\n![A dot](images/dot.png)\n\nMore\n"
        )

    file, output = tmp_path / "page.md", '\n```text title="Output"\n{}\n```\n'.format
    file.write_text(page(output("stale"), ""))
    for _ in range(2):
        run_tutorials.rewrite(file)
        assert file.read_text() == page("", output(3))
    assert (tmp_path / "images" / "dot.png").read_bytes().startswith(b"\x89PNG")


def test_the_hooks_page_is_current():
    shown = list_hooks.PAGE.read_text(encoding="utf-8")
    assert shown == list_hooks.page(), "Run scripts/list_hooks.py."


def test_the_gallery_shows_only_tasks_that_exist():
    page = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")
    shown = re.findall(r"images/tasks/(\w+)\.png", page)
    assert shown
    assert set(shown) <= set(fl.list_tasks())


def test_every_public_name_is_on_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?:::: factorlens|`fl)\.(\w+)", page)) == set(fl.__all__)
