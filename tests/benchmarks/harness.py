"""What the benchmarks share: the model's size, interleaved timing, and the printed table."""

import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch

GPT2 = {"n_layers": 12, "d_model": 128, "n_heads": 4, "d_mlp": 512}
TINY_GPT2 = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_mlp": 32}


class Setup(NamedTuple):
    """With `trial`, everything is tiny, so that the tests can check that the benchmarks run."""

    device: torch.device
    trial: bool = False
    compile: bool = False

    @property
    def size(self):
        return TINY_GPT2 if self.trial else GPT2

    def pick(self, full, trial):
        return trial if self.trial else full


def timed(work):
    """The seconds that a call takes, and what it returns."""
    start, returned = now(), work()
    return now() - start, returned


def in_turn(contenders, rounds):
    """By name, the median seconds and the last result. Taking turns spreads any drift evenly."""
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(rounds):
        for name, work in contenders.items():
            elapsed, results[name] = timed(work)
            seconds[name].append(elapsed)
    return {name: statistics.median(each) for name, each in seconds.items()}, results


def print_ratios(title, seconds, ours="factorlens"):
    print(f"\n{title}")
    for name, each in seconds.items():
        ratio = "" if name == ours else f"  {each / seconds[ours]:.2f} times ours"
        shown = f"{each:.2f} s" if each >= 2 else f"{each * 1000:.{0 if each >= 0.1 else 1}f} ms"
        print(f"  {name:<44}{shown:>10}{ratio}", flush=True)


def now():
    """Once the GPU, if there is one, has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb():
    """This process's own, on Linux. `getrusage` would count that of the process that started it."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9
