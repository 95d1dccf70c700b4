"""Run factorlens and the installed peers in turn on the same work, and print the ratios."""

import argparse
import platform
import subprocess
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from harness import Setup

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))  # for what the tests and the benchmarks share
NAMES = sorted(file.stem.removeprefix("bench_") for file in HERE.glob("bench_*.py"))


def gpu_test_files():
    """Others are not collected, since they may import packages that the GPU tests do without."""
    files = [HERE.parent / "gpu", HERE.parent / "models" / "test_constructed.py"]
    if find_spec("anndata"):
        files.append(HERE.parent / "tasks" / "test_gene_expression.py")
    return files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"some of {NAMES}; by default all")
    add("--gpu", action="store_true", help="run the GPU tests, then measure on CUDA")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="measure there, with no tests")
    add("--compile", action="store_true", help="compile our blocks in the training benchmark")
    add("--trial", action="store_true", help="at tiny sizes, only to see that they run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {NAMES}")
    on_gpu, failed = arguments.gpu or arguments.device == "cuda", []
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu"]
    if arguments.gpu and subprocess.call([*pytest, *gpu_test_files()]):
        failed.append("the GPU tests")
    hardware = torch.cuda.get_device_name() if on_gpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    setup = Setup(torch.device("cuda" if on_gpu else "cpu"), arguments.trial, arguments.compile)
    for name in arguments.names or NAMES:
        try:
            import_module(f"bench_{name}").run(setup)
        except Exception:  # such as a download that fails, which the others may not need
            traceback.print_exc()
            failed.append(name)
    return f"Failed: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
