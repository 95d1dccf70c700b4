"""A sweep never returns the results of other code or data, and never repeats its own."""

import importlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import factorlens as fl
from helpers import Shift, tiny

sweep = partial(fl.sweep, out="out", workers=0, progress=False)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMPORTS = """
import collections, contextlib, dataclasses, enum, functools, logging, os, pathlib, re, threading
import typing, numpy as np, pandas as pd, torch, factorlens as fl
from helpers import Shift
"""
# Each job gives the number that stands for N. `helper.py` and `n.txt` hold it too.
JOBS = {
    "constant": "def job(seed): return N",
    "default": "def job(seed, n=N): return n",
    "closure": "def make(n):\n def job(seed): return n\n return job\njob = make(N)",
    "cached": "@functools.cache\ndef f(): return N\ndef job(seed): return f()",
    "cached job": "@functools.lru_cache(4)\ndef job(seed): return N",
    "no_grad": "@torch.no_grad()\ndef f(): return N\ndef job(seed): return f()",
    "context": "@contextlib.contextmanager\ndef f(): yield N\n"
    "def job(seed):\n with f() as n: return n",
    "dispatch": "@functools.singledispatch\ndef f(x): pass\n@f.register\ndef _(x: int): return N\n"
    "def job(seed): return f(seed)",
    "vectorized": "f = np.vectorize(lambda x: N)\ndef job(seed): return f(seed)",
    "own decorator": "def d(f): return functools.wraps(f)(lambda: f() * N)\n@d\ndef f(): return 1\n"
    "def job(seed): return f()",
    "recursion": "def a(n): return b(n)\ndef b(n): return a(0) if n else N\n"
    "def job(seed): return a(1)",
    "attribute of a function": "def job(seed): return job.n\njob.n = N",
    "by name": "def f(): return N\ndef job(seed): return globals()['f']()",
    "module": "import helper\ndef job(seed): return helper.f()",
    "whole module": "import helper\ndef job(seed): return getattr(helper, 'f' * 1)()",
    "from a module": "from helper import f\ndef job(seed): return f()",
    "late import": "def job(seed):\n import helper\n return helper.f()",
    "late import of a name": "def job(seed):\n from helper import f\n return f()",
    "package": "import parts.inner\ndef job(seed): return parts.inner.f()",
    "method": "class A:\n def f(self): return N\nclass B(A): pass\ndef job(seed): return B().f()",
    "property": "class A:\n @property\n def n(self): return N\na = A()\ndef job(seed): return a.n",
    "cached property": "class A:\n @functools.cached_property\n def n(self): return N\na = A()\n"
    "def job(seed): return a.n",
    "made by type": "A = type('A', (Shift,), {'n': N})\ndef job(seed): return A().n",
    "static": "class A:\n @staticmethod\n def f(): return N\ndef job(seed): return A.f()",
    "bound": "class A:\n def f(self, seed): return N\njob = A().f",
    "callable": "class A:\n def __call__(self, seed): return N\njob = A()",
    "private": "class A: pass\na = A()\na._n = N\ndef job(seed): return a._n",
    "slots": "class A:\n __slots__ = ('n',)\na = A()\na.n = N\ndef job(seed): return a.n",
    "dataclass": "@dataclasses.dataclass\nclass A:\n n: int = N\ndef job(seed): return A().n",
    "named tuple": "class A(typing.NamedTuple):\n n: int = N\ndef job(seed): return A().n",
    "enum": "class A(enum.Enum):\n n = N\ndef job(seed): return A.n.value",
    "set": "s = {'a', 'b', 'N'}\ndef job(seed): return int(min(s))",
    "defaultdict": "d = collections.defaultdict(int, a=N)\ndef job(seed): return d['a']",
    "order of a dict": "d = dict.fromkeys([N, 3 - N])\ndef job(seed): return next(iter(d))",
    "pattern": "p = re.compile('N')\ndef job(seed): return int(p.pattern)",
    "reversed array": "a = np.array([0, N])[::-1]\ndef job(seed): return a[0]",
    "array of texts": "a = np.array(['N'], dtype=object)\ndef job(seed): return int(a[0])",
    "middle of a tensor": "a = torch.zeros(9999)\na[5000] = N\ndef job(seed): return a.sum()",
    "frame": "d = pd.DataFrame({'a': ['x'], 'n': [N]})\ndef job(seed): return d['n'][0]",
    "index": "d = pd.Series([0], index=[N])\ndef job(seed): return d.index[0]",
    "setting of a module": "m = torch.nn.LeakyReLU(N)\ndef job(seed): return -m(-torch.ones(()))",
    "hook": "m = torch.nn.Identity()\nm.register_forward_hook(lambda *a: N)\n"
    "def job(seed): return m(0)",
    "task": "class T(Shift):\n def __init__(self): self._n, self._cache = N, {}\nt = T()\n"
    "def job(seed): return t._cache.setdefault('n', t._n)",
    "score of a task": "class T(Shift):\n metric = 'own'\n def score(self, p, e): return p + N\n"
    "def job(seed): return T().score(torch.zeros(1, 1), T().sample(1)).sum()",
    "long list": "a = ['0'] * 2000 + ['N']\ndef job(seed): return int(a[-1])",
    "beside a logger": "log, lock = logging.getLogger('a'), threading.Lock()\n"
    "def job(seed):\n with lock: log.debug('a')\n return N",
    "environment": "os.environ['LEVEL'] = 'N'\ndef job(seed): return int(os.environ['LEVEL'])",
    "file": "def job(seed): return int(pathlib.Path('.', 'n' * (seed + 1) + '.txt').read_text())",
    "file by numpy": "def job(seed): return np.loadtxt('n.txt')",
    "file read earlier": "@functools.cache\ndef f(): return np.loadtxt('n.txt')\nf()\n"
    "def job(seed): return f()",
    "file read earlier by a computed name": "@functools.cache\n"
    "def f(name): return np.loadtxt(f'{name}.txt')\nf('n')\ndef job(seed): return f('n')",
    "list that is read too": "a = [N]\ndef job(seed):\n a.append(0)\n return a[0]",
    "beside a timer": "import time\nt = time.time()\n"
    "def job(seed): return N + 0 * (time.time() - t)",
    "listed files": "def job(seed): return len(os.listdir('lists'))",
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("LEVEL", "")
    yield
    forget_modules()


def forget_modules():
    for name in ("script", "helper", "parts", "parts.inner"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def write_project(source, n, comment=""):
    helper = f"{comment}def f():\n {comment} return {n}\n"
    files = {"helper.py": helper, "parts/__init__.py": "", "parts/inner.py": helper}
    files |= {"n.txt": str(n), "script.py": comment + IMPORTS + source.replace("N", str(n))}
    files["script.py"] = files["script.py"].replace(f"{n}amedTuple", "NamedTuple")
    for name, text in (files | {f"lists/{each}": "" for each in range(n)}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    forget_modules()


def score(source, n, comment="", **options):
    write_project(source, n, comment)
    return sweep(importlib.import_module("script").job, {"seed": 0}, **options).table["score"][0]


def records(folder="out"):
    return {file.parts[-3]: file.stat().st_mtime_ns for file in Path(folder).glob("*/*/*.json")}


@pytest.mark.parametrize("source", JOBS.values(), ids=JOBS)
def test_an_edit_is_refused_and_a_comment_is_not(source):
    assert score(source, 1) == 1
    first = records()
    assert sweep(sys.modules["script"].job, {"seed": 0}).table["score"][0] == 1
    assert score(source, 1, comment="# A comment\n") == 1
    with pytest.raises(FileExistsError, match="accept_old=True"):
        score(source, 2)
    assert score(source, 2, accept_old=True) == 1
    assert records() == first
    assert score(source, 2, out="other") == 2


def test_what_a_job_does_not_reach_may_change():
    source = "import helper\ndef plot(): return N\ndef job(seed):\n 'Version N.'\n return helper.os"
    for n in (1, 2):
        write_project(source, n)
        Path("helper.py").write_text(f"os = 7\ndef other(): return {n}")
        assert sweep(importlib.import_module("script").job, {"seed": 0}).table["score"][0] == 7


def test_a_module_that_is_imported_by_a_computed_name_counts():
    source = "import importlib\ndef job(seed): return importlib.import_module('HELPER'.lower()).f()"
    assert score(source, 1) == score(source, 1) == 1
    with pytest.raises(FileExistsError, match=r"helper\.py has changed"):
        score(source, 2)


def test_a_job_may_change_what_it_reads_and_write_to_a_log():
    calls = []

    def job(seed):
        calls.append(seed)
        with Path("log.txt").open("a") as log:
            log.write("x")

    Path("log.txt").touch()
    for n_seeds in (2, 2, 3, 3):
        sweep(job, {"seed": range(n_seeds)})
    assert calls == [0, 1, 2]


def test_a_cache_that_earlier_jobs_filled_is_no_change():
    source = "kept = {}\ndef job(seed): return kept.setdefault(seed, N)"
    write_project(source, 1)
    job = importlib.import_module("script").job
    for n_seeds, out in ((1, "out"), (2, "out"), (2, "other")):
        sweep(job, {"seed": range(n_seeds)}, out=out)
    job.__globals__["kept"].clear()  # as in a new process
    for out in ("out", "other"):
        assert sweep(job, {"seed": range(2)}, out=out).table["score"].tolist() == [1, 1]
    assert not job.__globals__["kept"]


WEIGHTS = {
    "w0.safetensors": lambda seed: load_file(f"w{seed}.safetensors")["n"],
    "all/w0.safetensors": lambda seed: load_file(f"all/w{seed}.safetensors")["n"],
    "all/0/w.safetensors": lambda seed: load_file(Path("all", str(seed), "w.safetensors"))["n"],
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_file_that_a_compiled_library_opens_by_a_computed_name_counts(name):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    for _ in range(2):
        save_file({"n": torch.tensor(1)}, name)
        assert sweep(WEIGHTS[name], {"seed": 0}).table["score"][0] == 1
    save_file({"n": torch.tensor(2)}, name)
    with pytest.raises(FileExistsError, match="safetensors has changed"):
        sweep(WEIGHTS[name], {"seed": 0})


def test_a_job_may_overwrite_a_checkpoint_that_it_names():
    def job(seed):
        torch.save(torch.tensor(seed), "last.pt")
        save_file({"n": torch.tensor(seed)}, "last.safetensors")
        return seed

    job(9)
    for file in Path().glob("last.*"):
        os.utime(file, (0, 0))
    for _ in range(2):
        assert sweep(job, {"seed": 0}).failures.empty


def test_an_empty_marker_may_be_removed_but_data_may_not():
    def job(seed):
        if seed and Path("stop").exists():
            raise KeyboardInterrupt
        return int(Path("n.txt").read_text())

    Path("stop").touch()
    Path("n.txt").write_text("1")
    with pytest.raises(KeyboardInterrupt):
        sweep(job, {"seed": range(2)})
    Path("stop").unlink()
    assert sweep(job, {"seed": range(2)}).table["score"].tolist() == [1, 1]
    Path("n.txt").unlink()
    with pytest.raises(FileExistsError, match=r"n\.txt is gone"):
        sweep(job, {"seed": range(2)})


def test_torchs_default_dtype_counts(request):
    request.addfinalizer(partial(torch.set_default_dtype, torch.float32))
    score("def job(seed): return torch.tensor(0.N)", 1)
    torch.set_default_dtype(torch.float64)
    with pytest.raises(FileExistsError, match="default dtype has changed"):
        score("def job(seed): return torch.tensor(0.N)", 1)


def test_an_object_that_cannot_be_read_is_never_taken_for_the_same():
    numbers = (n for n in range(9))

    def job(seed):
        return next(numbers)

    assert sweep(job, {"seed": 0}).table["score"][0] == 0
    with pytest.raises(FileExistsError, match="a generator, whose contents cannot be read"):
        sweep(job, {"seed": 0})


def test_frames_and_reversed_arrays_are_points_by_their_contents():
    def total(value):
        return np.sum(np.asarray(value) * [1, 10])

    for last in (2, 3, 2):
        values = [np.array([last, 1])[::-1], pd.DataFrame({"a": [1], "b": [last]})]
        assert sweep(total, {"value": values}).table["score"].tolist() == [1 + 10 * last] * 2
    assert len(records()) == 4


class FromFile(Shift):
    def __init__(self, path):
        self._slope = float(Path(path).read_text())


def pairs(name, answers):
    Path(name).parent.mkdir(exist_ok=True)
    rows = (f"{x},{y}\n" for x, y in zip("abcdefghijklmnop", answers, strict=True))
    Path(name).write_text("input,output\n" + "".join(rows))
    return fl.make_task("text_relations", relations=name)


def test_a_task_follows_its_data_and_not_its_path():
    def slope(task):
        return task._slope

    def answer(task):
        return task.pairs("pairs")[0][1]

    for folder, n, answers in (("a", 1, "AB"), ("a", 2, "BA"), ("b", 1, "AB")):
        task = pairs(f"{folder}/pairs.csv", answers + "CDEFGHIJKLMNOP")
        assert sweep(answer, {"task": task}).table["score"][0] == answers[0]
        Path(folder, "slope").write_text(str(n))
        assert sweep(slope, {"task": FromFile(f"{folder}/slope")}).table["score"][0] == n
    assert len(records()) == 4


def test_accept_old_reaches_the_run_of_an_unfinished_job():
    def make(power, stop_at=None):
        class Mine(Shift):
            def loss(self, predictions, episodes):
                return super().loss(predictions, episodes) ** power

        def stop(progress):
            if progress.step == stop_at:
                raise KeyboardInterrupt

        def job(out):
            model = tiny("implicit", Mine())
            options = {"steps": 2, "checkpoint_every": 1, "callbacks": [stop], "progress": False}
            return fl.train(model, model.task, out=out, **options)

        return job

    with suppress(KeyboardInterrupt):
        sweep(make(1, stop_at=2), {})
    with pytest.warns(UserWarning, match="jobs failed.*power has changed.*accept_old"):
        sweep(make(2), {})
    assert sweep(make(2), {}, accept_old=True).failures.empty
    with pytest.raises(FileExistsError, match="resumed with accept_old"):
        sweep(make(2), {})


@pytest.mark.slow
def test_a_worker_does_not_run_a_file_that_was_edited_after_its_import():
    write_project(JOBS["from a module"], 1)
    job = importlib.import_module("script").job
    Path("helper.py").write_text("def f(): return 2")
    with pytest.warns(UserWarning, match="code of f has changed.*reload"):
        sweep(job, {"seed": 0}, workers=1)
    assert not records()


PROGRAM = """
import importlib, sys, pathlib, numpy as np, factorlens as fl
DATA = pathlib.Path.cwd() / "n.txt"
def main(task, path, seed, out):
    model = fl.make_model("implicit", task, n_layers=1)
    fl.train(model, task, steps=1, out=out, progress=False)
    return np.loadtxt(DATA) + np.loadtxt(path)
tasks = [fl.make_task(name) for name in ("linear_regression", "rrxor", "alchemy")]
if sys.argv[1] == "warm":
    [(task.sample(2), task.training) for task in tasks]
options = {"out": "out", "workers": 0, "progress": False}
assert fl.sweep(main, {"task": tasks[::2], "path": DATA, "seed": 0}, **options).failures.empty
fl.sweep(lambda task: 0, {"task": tasks}, **options)
for number in range(int(sys.argv[2])):
    job = importlib.import_module(f"job{number}").job
    fl.sweep(job, {"seed": 0}, **options | {"out": f"out{number}"})
"""
AS_CELLS = """
import ast, pathlib
for node in ast.parse(pathlib.Path("program.py").read_text()).body:
    exec(compile(ast.Module([node], []), "<cell>", "exec"))
"""


@pytest.mark.slow
def test_a_script_resumes_as_a_notebook_in_a_moved_project(tmp_path, monkeypatch):
    (first := tmp_path / "first").mkdir()
    monkeypatch.chdir(first)
    Path("pyproject.toml").touch()
    for number, source in enumerate(JOBS.values()):
        write_project(source, 1)
        Path("script.py").rename(f"job{number}.py")
    Path("program.py").write_text(PROGRAM.replace("sys.argv[2]", str(len(JOBS))))

    def run(folder, seed, *command):
        paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        own = {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(paths)}
        subprocess.run([sys.executable, *command], cwd=folder, env=os.environ | own, check=True)
        return {
            file.relative_to(folder): file.read_bytes() for file in folder.glob("out*/**/*.json")
        }

    before = run(first, "1", "program.py", "cold")
    monkeypatch.chdir(tmp_path)
    assert run(Path(shutil.move(first, tmp_path / "second")), "2", "-c", AS_CELLS, "warm") == before
