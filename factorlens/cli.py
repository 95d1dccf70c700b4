"""The `factorlens` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factorlens.core import __version__

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, it may lack a path's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(_parser().parse_args(argv))
    try:
        if options.pop("command") == "reproduce":
            return _reproduce(options)
        from factorlens.experiments.demo import run_demo  # late, so that --help needs no torch

        run_demo(**options)
    except KeyboardInterrupt as interrupt:
        again = "start again" if options.get("overwrite") else "resume"
        _complain(f"\nInterrupted. Run the same command to {again}.", interrupt)
        return _INTERRUPTED
    except (OSError, ValueError, FloatingPointError, ImportError, MemoryError) as error:
        is_bare = isinstance(error, MemoryError) and not str(error)
        _complain(f"factorlens: {'There is not enough memory.' if is_bare else error}", error)
        return 1
    return 0


def _complain(message: str, error: BaseException) -> None:
    message = message.replace("overwrite=True", "--overwrite")
    message = message.replace("accept_old=True", "--accept-old")
    print(message, *getattr(error, "__notes__", ()), file=sys.stderr)


def _reproduce(options: dict[str, Any]) -> int:
    from factorlens.experiments.studies.reproduce import reproduce

    if options["name"] is None:
        print("\n".join(f"{name:<19}{title}" for name, title in reproduce().items()))
        return 0
    options["slurm"] = False if options["slurm"] is None else dict(options["slurm"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\d+ of \d+ results are missing")
        result = reproduce(**options)
    print(result)
    for (task, error), rows in result.failures.groupby(["task", "error"], sort=False):
        models = ", ".join(rows["model"].unique())
        print(f"factorlens: no result for {models} on {task}: {error}", file=sys.stderr)
    return 1 if len(result.failures) else 0


def _slurm_option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not like partition=gpu")
    name = name.replace("-", "_")
    if number := {"timeout_min": int, "mem_gb": float}.get(name):
        try:
            return name, number(value)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{name} is a number, such as {name}=60") from None
    return name, {"true": True, "false": False}.get(value.lower(), value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="factorlens", description="Find and test the hidden variables of in-context learners."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train an implicit and an explicit model, compare them, and write an audit's report"
    demo = commands.add_parser(
        "demo", help=summary, description=f"On linear regression, {summary}."
    )
    demo.formatter_class, add = argparse.ArgumentDefaultsHelpFormatter, demo.add_argument
    add("--out", type=Path, default=Path("factorlens-demo"), help="folder for the report and runs")
    add("--steps", type=int, default=1500, help="training steps for each model")
    add("--seed", type=int, default=0, help="seed for weights, data and analyses")
    add("--overwrite", action="store_true", help="start again instead of resuming")
    accept_old = "take the results in the folder that another version of factorlens made"
    add("--accept-old", action="store_true", help=accept_old)

    summary = "rerun a paper's experiments, and write tables, figures and a report"
    description = f"{summary.capitalize()}. Finished runs are kept, shared and resumed."
    add = commands.add_parser("reproduce", help=summary, description=description).add_argument
    add("name", nargs="?", help="the study; without it, the studies are listed")
    presets = "small models (the default), or the published sizes"
    add("--preset", choices=("cpu", "paper"), default="cpu", help=presets)
    add("--seeds", type=int, metavar="N", help="seeds for every model")
    folder = "folder for the runs and reports (default: %(default)s)"
    add("--out", type=Path, default=Path("factorlens-studies"), metavar="DIR", help=folder)
    add("--task", action="append", dest="tasks", metavar="NAME", help="only this task; repeatable")
    add("--data", type=Path, metavar="PATH", help="a local copy of the study's data set")
    add("--steps", type=int, metavar="N", help="training steps, for a quick trial")
    add("--workers", type=int, metavar="N", help="the most jobs at once")
    slurm = "run on a Slurm cluster, with options such as partition=gpu timeout_min=120"
    add("--slurm", nargs="*", type=_slurm_option, metavar="OPTION=VALUE", help=slurm)
    add("--accept-old", action="store_true", help=accept_old)
    return parser
