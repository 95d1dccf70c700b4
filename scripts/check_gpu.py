"""Test and measure this checkout on a GPU machine that has no network. See docs/gpu.md."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("tests", "agreement", "training", "analyses", "large", "compiled", "paper", "figure-1")
ON_REQUEST = ("figure-1",)
RESUMABLE = ("paper", "figure-1")
MINUTES, MINUTES_FOR_FIGURE = 8, 40

# All that is imported beyond the usual packages, which is far less than these declare.
CARRIED = (
    "chardet==7.8.0",
    "concept-erasure==0.2.4",
    "datasets==5.2.0",
    "dill==0.4.1",
    "lazy-loader==0.6",
    "loky==3.7.0",
    "multiprocess==0.70.19",
    "platformdirs==4.16.0",
    "pooch==1.9.0",
    "pyvene==0.1.8",
    "transformer-lens==4.5.0",
)
BUILDER = "setuptools==84.2.1"  # only builds our wheel, which is then never older than the checkout
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux_2_5_x86_64")
SOURCES = ("factorlens", "tasks", "pyproject.toml", "README.md", "LICENSE")

PYTHON = (sys.executable, "-P")  # so that the working folder does not hide what is installed
PIP = (*PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-input")
SECONDS_TO_STOP = 20
PASSED, FAILED, UNFINISHED = "passed", "failed", "out of time"
DESCRIBE = """
import json, os, platform, torch, factorlens, pandas, transformers
print(json.dumps({
    "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    "cores": os.cpu_count(),
    "python": platform.python_version(),
    "cudnn": torch.backends.cudnn.version(),
    **{each.__name__: each.__version__ for each in (torch, factorlens, pandas, transformers)},
}))
"""


def main():
    arguments = parse()
    if arguments.fetch:
        return fetch(arguments.wheels)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with tempfile.TemporaryDirectory() as scratch:
        environment = environment_for(install(arguments.wheels, Path(scratch)), arguments.rehearse)
        described = output_of("Importing", [*PYTHON, "-c", DESCRIBE], env=environment)
        machine = json.loads(described.splitlines()[-1])
        if not (machine["gpu"] or arguments.rehearse):
            sys.exit("torch finds no CUDA device. To try the script on the CPU, pass --rehearse.")
        print(machine, flush=True)
        arguments.out.mkdir(parents=True, exist_ok=True)
        facts = {"rehearsal": arguments.rehearse, **machine}
        passed = [run_part(part, arguments, environment, facts) for part in arguments.parts]
    return 0 if all(passed) else 1


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"some of {', '.join(PARTS)}; by default all but the last",
    )
    add("--fetch", action="store_true", help="only download the wheels, which needs the network")
    add("--rehearse", action="store_true", help="run on the CPU, at small sizes")
    limits = f"(default: {MINUTES}, and {MINUTES_FOR_FIGURE} for figure-1)"
    add("--minutes", type=float, help=f"a part is stopped after so long {limits}")
    kinds = ("rendered", "tangled")
    add("--items", choices=kinds, default=kinds[0], help="figure-1's items (default: rendered)")
    for name, default, holds in (
        ("--out", "gpu-results", "the results"),
        ("--runs", "factorlens-studies", "the papers' runs and reports"),
        ("--wheels", "wheels", "the wheels"),
    ):
        text = f"the folder for {holds} (default: {default}, in the checkout)"
        add(name, type=lambda given: Path(given).resolve(), default=ROOT / default, help=text)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    named = arguments.parts or set(PARTS) - set(ON_REQUEST)
    arguments.parts = [part for part in PARTS if part in named]  # the long ones last
    return arguments


def fetch(wheels):
    target = ["--python-version=3.12", *(f"--platform={each}" for each in PLATFORMS)]
    download = [*PIP, "download", "--no-deps", "--only-binary=:all:", *target, "--dest", wheels]
    output_of("Downloading", [*download, *CARRIED, BUILDER])
    size = sum(wheel_of(each, wheels).stat().st_size for each in (*CARRIED, BUILDER))
    print(f"{len(CARRIED) + 1} wheels, {size / 1e6:.1f} MB, are in {wheels}.")


def wheel_of(requirement, wheels):
    name, version = requirement.replace("-", "_").split("==")
    if found := sorted(wheels.glob(f"{name}-{version}-*.whl")):
        return found[0]
    sys.exit(
        f"{wheels} has no wheel of {requirement}. Run `python scripts/check_gpu.py --fetch` where "
        "there is a network, and copy that folder with the checkout."
    )


def install(wheels, scratch):
    """The folder that holds the carried packages and ours. The machine's own are left alone."""
    carried, _ = [wheel_of(each, wheels) for each in CARRIED], wheel_of(BUILDER, wheels)
    source, site = scratch / "source", scratch / "site"
    source.mkdir()  # a build in the checkout would pick up files that an earlier one left
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    offline = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--find-links", wheels]
    output_of("Installing", [*PIP, "install", *offline, "--target", site, *carried, source])
    return site


def output_of(what, command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{what} failed. docs/gpu.md says what the machine needs.")
    return done.stdout


def environment_for(site, rehearse):
    paths = [site, ROOT / "tests" / "benchmarks", os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(each) for each in paths if each),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "FACTORLENS_TEST_DEVICE": "cpu" if rehearse else "cuda",
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}),
    }


def commands_of(part, arguments):
    small = arguments.rehearse
    workers = ["-n", str(min(8, os.cpu_count() // 2))] if find_spec("xdist") else []
    pytest = [
        *PYTHON,
        "-m",
        "pytest",
        "-v",
        "-ra",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *workers,
    ]
    measure = [*PYTHON, "tests/benchmarks/run.py", *(["--trial"] if small else ["--device=cuda"])]

    def tests(*files, only="real or on_a_gpu"):
        return [*pytest, "-k", only, *files]

    def in_gpu(*names):
        return [f"tests/gpu/test_gpu_{name}.py" for name in names]

    agreement = [
        *in_gpu("models", "tasks", "analyses", "shipped"),
        "tests/models/test_constructed.py",
    ]
    paper = ["tests/gpu/paper_presets.py", arguments.runs, arguments.out / "paper.csv"]
    figure = ["tests/gpu/fu_figure_1.py", arguments.runs, arguments.out / "figure-1.csv"]
    trial = ["--trial"] if small else []
    return {
        # Whatever no other part has, so that a new file is not forgotten.
        "tests": [tests("tests/gpu", *(f"--ignore={f}" for f in agreement + in_gpu("compiling")))],
        "agreement": [tests(*agreement)],
        "training": [[*measure, "training"]],
        "analyses": [[*measure, "das", "probes"]],
        "large": [[*measure, "large"]],
        "compiled": [
            tests(*in_gpu("compiling"), only="gpt2 and fp32" if small else "real"),
            [*measure, "--compile", "training"],
        ],
        "paper": [[*PYTHON, *paper, *trial]],
        "figure-1": [[*PYTHON, *figure, f"--items={arguments.items}", *trial]],
    }[part]


def run_part(part, arguments, environment, facts):
    """Whether it did as it should. The papers take many calls, so they may run out of time."""
    log, start, outcomes = arguments.out / f"{part}.log", time.monotonic(), []
    record(arguments.out, part, {"outcome": "started", **facts})
    minutes = arguments.minutes or (MINUTES_FOR_FIGURE if part == "figure-1" else MINUTES)
    with log.open("w") as file:
        for command in commands_of(part, arguments):
            if UNFINISHED not in outcomes:
                print("+", *command, file=file, flush=True)
                left = start + 60 * minutes - time.monotonic()
                outcomes.append(run(command, left, file, environment))
    outcome = next(each for each in (FAILED, UNFINISHED, PASSED) if each in outcomes)
    seconds = round(time.monotonic() - start)
    record(arguments.out, part, {"outcome": outcome, "seconds": seconds, **facts})
    if outcome != PASSED:
        print(*log.read_text(errors="replace").splitlines()[-20:], sep="\n")
    print(f"{part}: {outcome} after {seconds} s. See {log}.", flush=True)
    return outcome == PASSED or (part in RESUMABLE and outcome == UNFINISHED)


def run(command, seconds, log, environment):
    """At the limit it gets a Ctrl-C, on which pytest reports its failures so far."""
    import psutil  # which --fetch does without

    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
    with suppress(subprocess.TimeoutExpired):
        return FAILED if process.wait(seconds) else PASSED
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_STOP)
    for each in (process, *children):  # none may hold on to the GPU in the next part
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    return UNFINISHED


def record(out, part, entry):
    """Parts that earlier calls ran stay in the summary."""
    file = out / "summary.json"
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps({**earlier, part: entry}, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
