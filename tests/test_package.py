"""The layout's rules, and the package as users install it."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name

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
NEVER_IMPORTS = {
    "factorlens.models.nn": ["factorlens.models.native", "factorlens.models.wrapped"],
    "factorlens.models.native": ["factorlens.models.wrapped", "factorlens.models.hand_built"],
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def module_name(file):
    package, *rest = file.relative_to(ROOT).with_suffix("").parts
    return ".".join([{"tasks": "factorlens_tasks"}.get(package, package), *rest])


def imports(file):
    """Each imported name in full, those for annotations and inside functions too."""
    package = module_name(file).rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


SOURCES = [file for top in ("factorlens", "tasks") for file in (ROOT / top).rglob("*.py")]
IMPORTS = {module_name(file): set(imports(file)) for file in SOURCES}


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


@pytest.mark.parametrize("folder", NEVER_IMPORTS)
def test_a_subpackage_does_not_import_what_builds_on_it(folder):
    inside = [names for module, names in IMPORTS.items() if f"{module}.".startswith(f"{folder}.")]
    assert inside
    banned = tuple(f"{name}." for name in NEVER_IMPORTS[folder])
    assert not [name for names in inside for name in names if name.startswith(banned)]


def test_no_modules_import_each_other_even_for_annotations():
    graph = {
        module: {each for name in names for each in (name, name.rpartition(".")[0])} & {*IMPORTS}
        for module, names in IMPORTS.items()
    }
    assert set(TopologicalSorter(graph).static_order()) == set(IMPORTS)  # a cycle raises


def test_no_module_imports_anothers_private_name():
    ours = [name for names in IMPORTS.values() for name in names if name.startswith("factorlens")]
    assert not [name for name in ours if re.search(r"\._(?!support|_version__)", name)]


def test_tasks_use_only_the_public_api_and_their_own_folder():
    for module, names in IMPORTS.items():
        if module.startswith("factorlens_tasks."):
            inside = [name for name in names if name.startswith("factorlens.")]
            # How earlier releases read a task's data is kept with all else that opens old files.
            assert all(name.startswith("factorlens.core.migrations") for name in inside), module
            folders = {name.split(".")[1] for name in names if name.startswith("factorlens_tasks.")}
            assert folders <= {module.split(".")[1], "_support"}, module


def test_whatever_is_imported_is_declared():
    extras = PROJECT["project"]["optional-dependencies"]
    for_users = [line for extra, lines in extras.items() if extra != "dev" for line in lines]
    lines = PROJECT["project"]["dependencies"] + for_users
    declared = {re.match(r"[\w-]+", line)[0] for line in lines}
    imported = {name.partition(".")[0] for names in IMPORTS.values() for name in names}
    providers = packages_distributions()
    for package in imported - sys.stdlib_module_names - {"factorlens", "factorlens_tasks"}:
        assert {name.lower().replace("_", "-") for name in providers[package]} & declared, package


def test_every_public_name_can_be_imported():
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
    shipped = {
        ".".join(file.with_suffix("").relative_to(tmp_path / "site").parts)
        for file in (tmp_path / "site").rglob("*.py")
    }
    assert shipped == set(IMPORTS)
    assert (tmp_path / "site" / "factorlens" / "__init__.pyi").is_file()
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


def test_tqdms_own_switch_hides_progress_bars(monkeypatch):
    code = "from factorlens.core.progress import new_bar; list(new_bar(range(3), 'Work', True))"
    assert "Work" in run_python(code).stderr
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert run_python(code).stderr == ""
