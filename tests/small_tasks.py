"""Any registered task, for the tests that cover them all.

A task that needs data, or whose defaults are slow, has a function `small_NAME(folder)` in its own
test file. That returns its options, and may write files into the folder.
"""

import runpy
from pathlib import Path

import factorlens as fl


def defining_file(name):
    files = (Path(__file__).parent / "tasks").glob("test_*.py")
    return next((f for f in files if f"def small_{name}(" in f.read_text(encoding="utf-8")), None)


def small_options(name, folder):
    file = defining_file(name)
    return runpy.run_path(str(file))[f"small_{name}"](folder) if file else {}


def small_task(name, folder, n_context):
    return fl.make_task(name, n_context=n_context, **small_options(name, folder))
