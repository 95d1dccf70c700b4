"""A function vector and an audit of pretrained GPT-2, beside the last release's.

Each runs in a process of its own, which is this file run as a script.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import factorlens as fl
from harness import peak_gb, print_ratios, timed

RELEASE, ROOT = "761c554", Path(__file__).parents[2]
NAME = "openai-community/gpt2"


def run(setup):
    with tempfile.TemporaryDirectory() as folder:
        name, paths = NAME, {"factorlens": None}
        if setup.trial:  # a checkout need not have the history
            from outsiders import language_model

            language_model("gpt2", name := folder, max_position_embeddings=512)
        else:
            paths[RELEASE] = install_release(Path(folder))
        for analysis in setup.pick(("function_vector", "audit"), ["function_vector"]):
            arguments = analysis, name, str(setup.device), setup.pick("", "trial")
            found = {version: in_process(path, arguments) for version, path in paths.items()}
            print_ratios(f"{analysis} on GPT-2", {n: each["seconds"] for n, each in found.items()})
            for version, each in found.items():
                print(f"  {version}: {each['gb']:.2f} GB, {each['finding']}", flush=True)
            assert len({each["finding"] for each in found.values()}) == 1


def install_release(folder):
    archive = ["git", "archive", "--output", folder / "source.zip", RELEASE]
    subprocess.run(archive, cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "source.zip", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "site", folder / "source"], check=True)
    return folder / "site"


def in_process(path, arguments):
    paths = os.pathsep.join(str(each) for each in (path, os.environ.get("PYTHONPATH")) if each)
    command, environment = (
        [sys.executable, __file__, *arguments],
        os.environ | {"PYTHONPATH": paths},
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert Path(found["file"]).is_relative_to(path or "/")
    return found


def verbs(n_context):
    forms = fl.make_task("word_relation").labels
    lists = {
        n: list(zip(forms[::3], forms[at::3], strict=True)) for n, at in (("past", 1), ("ing", 2))
    }
    return fl.make_task("text_relations", relations=lists, n_context=n_context)


def boot(name, device):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device=str(device))


def function_vector(bridge, **options):
    """By first tokens, which was all that the release scored."""
    model = fl.wrap(bridge, task := verbs(10))
    found = fl.function_vector(model, task, "past", metric="first_token", **options)
    return f"{len(found.heads)} heads at {found.site}, with an accuracy of {found.score:.2f}"


def audit(bridge):
    task = fl.make_task("word_relation", relations=["past", "ing"])
    found = fl.audit(fl.wrap(bridge, task, template=" {x}: {y}\n"), task, progress=False)
    return f"{found.verdicts['relation'].mechanism} at {found.verdicts['relation'].site}"


if __name__ == "__main__":
    analysis, name, device, is_trial = sys.argv[1:]
    bridge, options = boot(name, device), {"n_episodes": 20} if is_trial else {}
    getattr(fl, analysis)  # for the imports
    seconds, finding = timed(lambda: globals()[analysis](bridge, **options))
    print(
        json.dumps({"seconds": seconds, "gb": peak_gb(), "finding": finding, "file": fl.__file__})
    )
