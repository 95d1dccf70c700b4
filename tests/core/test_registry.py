import sys

import pytest

import factorlens as fl
from helpers import tiny


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a package that registers a task, as pip would."""

    def lay_out(entry_point):
        metadata = tmp_path / "plugin-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[factorlens.tasks]\n{entry_point}\n")
        (tmp_path / "plugin.py").write_text("import helpers\nclass Mine(helpers.Shift): pass\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield lay_out
    sys.modules.pop("plugin", None)


def test_a_mistyped_task_lists_the_near_matches():
    with pytest.raises(ValueError, match="Did you mean 'linear_regression'"):
        fl.make_task("linear-regresion")


def test_another_packages_task_is_made_and_reloaded_by_name(install, tmp_path):
    install("mine = plugin:Mine")
    assert "mine" in fl.list_tasks()
    assert "plugin" not in sys.modules
    tiny("implicit", fl.make_task("mine")).save(tmp_path / "model")
    assert type(fl.load(tmp_path / "model").task).__module__ == "plugin"


def test_two_tasks_of_one_name_are_refused(install):
    install("linear_regression = plugin:Mine")
    with pytest.raises(RuntimeError, match="Several packages"):
        fl.make_task("linear_regression")
