"""The `factorlens` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        # Imported here, so that --help does not wait for torch.
        from factorlens.experiments.demo import run_demo

        run_demo(
            arguments.out, steps=arguments.steps, seed=arguments.seed, overwrite=arguments.overwrite
        )
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
        return _INTERRUPTED
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"factorlens: {str(error).replace('overwrite=True', '--overwrite')}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="factorlens", description="Find and test the hidden variables of in-context learners."
    )
    parser.add_argument("--version", action="version", version=version("factorlens-icl"))
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train an implicit and an explicit model, probe them, run DAS, and write a report"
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
    return parser
