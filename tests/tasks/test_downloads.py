import functools
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest

import factorlens as fl
from factorlens_tasks._support.cache import Download, cache_dir, fetch
from factorlens_tasks.genes import screens as perturb_seq
from factorlens_tasks.genes.task import GeneExpression


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder, asked, agents, refusals = tmp_path / "served", [], [], []
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    folder.mkdir()
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            agents.append(self.headers["User-Agent"])
            return self.send_error(refusals.pop()) if refusals else super().do_GET()

        def log_message(self, *_):
            pass

    def offer(content):
        (folder / "file").write_bytes(content)
        return f"sha256:{hashlib.sha256(content).hexdigest()}"

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{running.server_port}/file",
            offer=offer,
            asked=asked,
            agents=agents,
            refusals=refusals,
        )
        running.shutdown()


def archive(kind, files):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as zipped:
            for name, content in files.items():
                zipped.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def cached():
    return sorted(file.name for file in cache_dir().iterdir() if file.suffix != ".lock")


def test_the_environment_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path))
    assert cache_dir() == tmp_path
    monkeypatch.delenv("FACTORLENS_CACHE_DIR")
    assert "factorlens" in cache_dir().parts
    assert cache_dir() != tmp_path


def test_a_file_is_fetched_once_however_many_ask(server):
    download = Download(server.url, "a.bin", server.offer(b"cells"))
    with ThreadPoolExecutor(3) as pool:
        paths = list(pool.map(fetch, [download] * 4))
    assert [path.read_bytes() for path in paths] == [b"cells"] * 4
    assert server.asked == ["/file"]
    assert cached() == ["a.bin"]


def test_a_busy_server_is_asked_three_times_and_in_our_name(server):
    download = Download(server.url, "a.bin", server.offer(b"cells"))
    server.refusals.extend([503] * 5)
    with pytest.raises(OSError, match="503"):
        fetch(download)
    assert fetch(download).read_bytes() == b"cells"
    assert server.agents == [f"factorlens/{fl.__version__}"] * 6


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_only_the_wanted_member_of_an_archive_is_kept(server, kind):
    files = {"d/other": b"no", "d/wanted": b"yes", "z.pt": archive("zip", {"wanted": b"inner"})}
    checksum = server.offer(archive(kind, files))
    assert fetch(Download(server.url, "a.bin", checksum, "wanted")).read_bytes() == b"yes"
    assert cached() == ["a.bin"]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, {}, "404"),
        (b"changed", {"checksum": "sha256:" + "0" * 64}, "does not match"),
        (b"<html>Please log in</html>", {"member": "wanted"}, "not a zip"),
        (archive("zip", {"other": b""}), {"member": "wanted"}, "holds no wanted"),
        (archive("tar", {"wanted": b"x" * 5000})[:2000], {"member": "wanted"}, "end of data"),
    ],
    ids=["missing", "checksum", "page", "member", "cut"],
)
def test_a_failure_says_where_the_file_is_and_caches_nothing(server, content, options, cause):
    if content is not None:
        server.offer(content)
    with pytest.raises(OSError, match=cause) as raised:
        fetch(Download(server.url, "a.bin", **options))
    assert f"Get it from {server.url}" in str(raised.value)
    assert "data=" in str(raised.value)
    assert cached() == []


def test_the_default_gene_data_comes_out_of_a_tar_or_fails(server, tmp_path, monkeypatch):
    download, column = perturb_seq.SOURCES["cpa"]
    monkeypatch.setitem(perturb_seq.SOURCES, "cpa", (download._replace(url=server.url), column))
    with pytest.raises(OSError, match=r"take Norman2019_raw\.h5ad out of the archive"):
        GeneExpression(n_context=2)

    labels = {"guide_ids": ["", "A", "B", "A,B"] * 5, "condition": "K562"}
    obs = pd.DataFrame(labels, index=list(map(str, range(20))))
    anndata.AnnData(np.random.default_rng(0).random((20, 3)), obs).write_h5ad(tmp_path / "a.h5ad")
    content = (tmp_path / "a.h5ad").read_bytes()
    server.offer(archive("tar", {"datasets/Norman2019_raw.h5ad": content}))
    task = GeneExpression(n_context=2)
    assert task.held_out_conditions == ("A+B",)
    assert task.options["data"] == "cpa"
