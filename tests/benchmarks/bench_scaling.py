"""Time and memory at ten times the episodes. Each measurement has a process of its own."""

import statistics
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

import factorlens as fl
from harness import timed

ANALYSES = {
    "evaluate": lambda model, n: fl.evaluate(model, model.task, n_episodes=n),
    "probe": lambda model, n: fl.probe(model, model.task, "w", n_episodes=n),
    "das": lambda model, n: fl.das(model, model.task, "w[0]", n_episodes=n),
    "patch": lambda model, n: fl.patch(model, model.task, n_episodes=n),
}
N_CONTEXT = 24


def run(setup):
    few = setup.pick(2048, 20)
    print(
        f"\nThe small implicit model with its default sites and controls, at {few} and {10 * few}"
    )
    for name in setup.pick(list(ANALYSES), ["probe"]):
        measured = {few: [], 10 * few: []}
        for _ in range(setup.pick(3, 1)):
            for n, results in measured.items():
                results.append(in_fresh_process(name, n, setup))
        (time, memory), (longer, more) = (
            map(statistics.median, zip(*results, strict=True)) for results in measured.values()
        )
        print(
            f"  {name:<10}{time:6.1f} s to {longer:5.1f} s, {longer / time:4.1f} times; "
            f"{(more - memory) / 1e6:5.0f} MB more, for {kept(name, 9 * few) / 1e6:.0f} MB kept",
            flush=True,
        )


def kept(name, n):
    """The bytes of episodes and activations that an analysis holds, for `n_episodes=n`."""
    cfg = make_model().cfg
    episode, vectors = (N_CONTEXT + 1) * 3, cfg.n_layers * cfg.d_model
    shortcut = vectors + (cfg.n_layers - 1) * 2 * N_CONTEXT * cfg.d_model
    floats = {
        "evaluate": episode,
        "probe": 2 * (episode + vectors),
        "das": 2 * (3 * episode + 2 * vectors + shortcut),
        "patch": 3 * episode + vectors + shortcut,
    }
    return 4 * n * floats[name]


def make_model():
    return fl.make_model("implicit", fl.make_task("linear_regression", dim=2, n_context=N_CONTEXT))


def in_fresh_process(name, n, setup):
    if setup.trial:
        return measure(name, n, setup.device)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, name, n, setup.device).result()


def measure(name, n, device):
    """The seconds, and the most resident bytes."""
    model, process, done, sizes = make_model().to(device), psutil.Process(), threading.Event(), [0]
    ANALYSES[name](model, 20)  # for the imports

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds = timed(lambda: ANALYSES[name](model, n))[0]
    done.set()
    return seconds, max(sizes)
