"""Run factorlens and the installed peers in turn on the same work, and print the ratios."""

import argparse
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import torch

from harness import Setup

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))  # for what the tests and the benchmarks share
NAMES = sorted(file.stem.removeprefix("bench_") for file in HERE.glob("bench_*.py"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {NAMES}; by default all")
    parser.add_argument(
        "--gpu", action="store_true", help="run the GPU tests, then measure on CUDA"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {NAMES}")
    failed = 0
    if arguments.gpu:
        if not torch.cuda.is_available():
            parser.error("--gpu needs a CUDA device, and torch finds none")
        failed = subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", HERE.parent])
    hardware = torch.cuda.get_device_name() if arguments.gpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in arguments.names or NAMES:
        import_module(f"bench_{name}").run(Setup(torch.device("cuda" if arguments.gpu else "cpu")))
    return failed


if __name__ == "__main__":
    sys.exit(main())
