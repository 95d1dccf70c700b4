"""The layout's rules, and the package as users install it."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

import factorlens as fl
from helpers import ROOT, run_python

LAYERS = [
    "core",
    "report",
    "models",
    "training",
    "analysis",
    "loading",
    "experiments",
    "cli",
    "__main__",
]
NO_LAYER = "from factorlens import __version__"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level and ast.unparse(node) != NO_LAYER:
            yield node.module


def test_imports_only_point_up_the_layers():
    for file in set((ROOT / "factorlens").rglob("*.py")) - {ROOT / "factorlens" / "__init__.py"}:
        layer = file.relative_to(ROOT / "factorlens").parts[0].removesuffix(".py")
        allowed = set(LAYERS[: LAYERS.index(layer) + 1])
        if layer == "analysis":
            allowed.remove("models")  # analyses know only the protocol
        for name in imports(file):
            package, _, rest = name.partition(".")
            assert package != "factorlens_tasks", file
            assert package != "factorlens" or rest.partition(".")[0] in allowed, (file, name)


def test_tasks_use_only_the_public_api():
    for file in (ROOT / "tasks").glob("*.py"):
        assert not [name for name in imports(file) if name.startswith("factorlens.")], file


def test_whatever_is_imported_is_declared():
    extras = PROJECT["project"]["optional-dependencies"]
    for_users = [line for extra, lines in extras.items() if extra != "dev" for line in lines]
    lines = PROJECT["project"]["dependencies"] + for_users
    declared = {re.match(r"[\w-]+", line)[0] for line in lines}
    files = [*(ROOT / "factorlens").rglob("*.py"), *(ROOT / "tasks").glob("*.py")]
    imported = {name.partition(".")[0] for file in files for name in imports(file)}
    providers = packages_distributions()
    for package in imported - sys.stdlib_module_names - {"factorlens"}:
        assert {name.lower().replace("_", "-") for name in providers[package]} & declared, package


def test_every_subpackage_is_shipped():
    folders = (file.parent.relative_to(ROOT) for file in ROOT.glob("factorlens/**/__init__.py"))
    found = {".".join(folder.parts) for folder in folders}
    assert found <= set(PROJECT["tool"]["setuptools"]["packages"])


def test_the_public_names_are_the_lazy_ones():
    assert sorted(name for names in fl._NAMES_BY_MODULE.values() for name in names) == sorted(
        fl.__all__
    )
    assert all(getattr(fl, name) is not None for name in fl.__all__)


@pytest.mark.slow
def test_importing_and_asking_for_help_do_not_load_torch():
    code = """
import sys, factorlens.cli
try:
    factorlens.cli.main(["--help"])
finally:
    print("torch" in sys.modules)
"""
    output = run_python(code).stdout
    assert output.startswith("usage: factorlens")
    assert output.endswith("False\n")


@pytest.mark.slow
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "tasks.py").write_text("raise SystemExit('imported the user\\'s tasks.py')")
    code = """
import sys, factorlens.cli, factorlens_tasks
print(factorlens.__file__, factorlens_tasks.__file__)
sys.exit(factorlens.cli.main(["demo", "--steps", "2"]))
"""
    demo = run_python(code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.count(str(tmp_path / "site")) == 2
    assert "nnsight" not in demo.stdout
    assert "<img" in (tmp_path / "factorlens-demo" / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_importing_prints_nothing_and_changes_no_global_state():
    """The dependencies are loaded first, since what they do on import is not ours to change."""
    code = """
import logging, os, random, signal, sys, warnings
def plain():
    root = logging.getLogger()
    return [dict(os.environ), list(sys.path), list(warnings.filters), random.getstate(),
            root.level, list(root.handlers), signal.getsignal(signal.SIGINT), sys.excepthook]
before = plain()
import factorlens as fl
assert plain() == before and "torch" not in sys.modules

import filelock, loky, matplotlib.pyplot, numpy, pandas, pooch, scipy.stats, sklearn.ensemble
import torch, tqdm.auto, transformer_lens
from transformer_lens.hook_points import HookPoint
def state():
    return [plain(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(),
            torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
            torch.get_float32_matmul_precision(), repr(dict.items(matplotlib.rcParams)),
            dict(vars(HookPoint))]
before = state()
for name in fl.__all__:
    getattr(fl, name)
fl.make_task("alchemy")
assert state() == before
"""
    imported = run_python(code)
    assert (imported.returncode, imported.stdout, imported.stderr) == (0, "", "")
