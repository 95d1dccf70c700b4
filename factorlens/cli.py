"""The `factorlens` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from factorlens.core import __version__

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, it may lack a path's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        return _demo(arguments) if arguments.command == "demo" else _reproduce(arguments)
    except KeyboardInterrupt as interrupt:
        again = "start again" if getattr(arguments, "overwrite", False) else "resume"
        _complain(f"\nInterrupted. Run the same command to {again}.", interrupt)
        return _INTERRUPTED
    except MemoryError as error:
        _complain(f"factorlens: {str(error) or 'There is not enough memory.'}", error)
        return 1
    except (OSError, ValueError, FloatingPointError, ImportError) as error:
        _complain(f"factorlens: {error}", error)
        return 1


def _complain(message: str, error: BaseException) -> None:
    message = message.replace("overwrite=True", "--overwrite")
    message = message.replace("accept_old=True", "--accept-old")
    print(message, *getattr(error, "__notes__", ()), file=sys.stderr)


# The commands import what they need, so that --help does not wait for torch.


def _demo(arguments: argparse.Namespace) -> int:
    from factorlens.experiments.demo import run_demo

    run_demo(**{name: value for name, value in vars(arguments).items() if name != "command"})
    return 0


def _reproduce(arguments: argparse.Namespace) -> int:
    from factorlens.experiments.studies.reproduce import reproduce

    if arguments.name is None:
        print("\n".join(f"{name:<19}{title}" for name, title in reproduce().items()))
        return 0
    options = {name: value for name, value in vars(arguments).items() if name != "command"}
    options["slurm"] = False if arguments.slurm is None else dict(arguments.slurm)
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
        "demo",
        help=summary,
        description=f"On linear regression, {summary}.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    demo.add_argument(
        "--out", type=Path, default=Path("factorlens-demo"), help="folder for the report and runs"
    )
    demo.add_argument("--steps", type=int, default=1500, help="training steps for each model")
    demo.add_argument("--seed", type=int, default=0, help="seed for weights, data and analyses")
    demo.add_argument("--overwrite", action="store_true", help="start again instead of resuming")

    summary = "rerun a paper's experiments, and write tables, figures and a report"
    study = commands.add_parser(
        "reproduce",
        help=summary,
        description=f"{summary.capitalize()}. Finished runs are kept, shared and resumed.",
    )
    study.add_argument("name", nargs="?", help="the study; without it, the studies are listed")
    study.add_argument(
        "--preset",
        choices=("cpu", "paper"),
        default="cpu",
        help="small models (the default), or the published sizes",
    )
    study.add_argument("--seeds", type=int, metavar="N", help="seeds for every model")
    study.add_argument(
        "--out",
        type=Path,
        default=Path("factorlens-studies"),
        metavar="DIR",
        help="folder for the runs and reports (default: %(default)s)",
    )
    study.add_argument(
        "--task", action="append", dest="tasks", metavar="NAME", help="only this task; repeatable"
    )
    study.add_argument(
        "--data", type=Path, metavar="PATH", help="a local copy of the study's data set"
    )
    study.add_argument("--steps", type=int, metavar="N", help="training steps, for a quick trial")
    study.add_argument("--workers", type=int, metavar="N", help="the most jobs at once")
    study.add_argument(
        "--slurm",
        nargs="*",
        type=_slurm_option,
        metavar="OPTION=VALUE",
        help="run on a Slurm cluster, with options such as partition=gpu timeout_min=120",
    )
    for command in (demo, study):
        command.add_argument(
            "--accept-old",
            action="store_true",
            help="take the results in the folder that another version of factorlens made",
        )
    return parser
