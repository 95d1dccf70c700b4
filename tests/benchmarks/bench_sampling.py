"""Drawing a batch, as a share of a training step, for every synthetic task."""

import statistics
from time import perf_counter

from small_tasks import defining_file

import factorlens as fl
from factorlens.core.episodes import length_range
from harness import timed

TARGET = 0.1


def run(setup):
    print("\nSampling, in ms and as a share of the training step that includes it")
    print(f"  {'':<24}{'GPT-2, 32 x 40 examples':>30}{'small implicit, defaults':>30}")
    shares = {}
    for name in setup.pick(fl.list_tasks(), ["alchemy", "linear_regression"]):
        if name != "hidden_factor" and defining_file(name):  # it needs data
            continue
        # Images are looked up in a table, which is less work than this code is.
        task = fl.make_task(name, **({"items": "code"} if name == "hidden_factor" else {}))
        large = fl.make_model("gpt2", task, max_context=40, **setup.size)
        usual = length_range(task.n_context).middle
        pairs = [
            measure(setup, large, 32, 40),
            measure(setup, fl.make_model("implicit", task), task.training.batch_size, usual),
        ]
        cells = [f"{1e3 * draw:.2f} of {1e3 * step:.0f}{draw / step:8.1%}" for draw, step in pairs]
        print(f"  {name:<24}{cells[0]:>30}{cells[1]:>30}", flush=True)
        shares[name] = pairs[0][0] / pairs[0][1]
    worst = max(shares, key=shares.get)
    print(f"  With GPT-2 the most is {shares[worst]:.1%}, for {worst}. The target: {TARGET:.0%}.")


def measure(setup, model, batch_size, n_context):
    """The median seconds of a draw and of a step, which take turns."""
    task, draws, steps = model.task, [], []
    n_query = 1 if model.causal else task.training_queries or n_context
    sizes = {"n_context": n_context, "n_query": n_query, "device": setup.device}
    started = perf_counter()

    def time_both(progress):
        nonlocal started
        timed(lambda: None)  # waits for the device
        steps.append(perf_counter() - started)
        step = progress.step
        draws.append(timed(lambda: task.sample(batch_size, seed=step, step=step, **sizes))[0])
        started = perf_counter()

    n_steps = setup.pick(8 if setup.device.type == "cpu" else 50, 2)
    options = {"batch_size": batch_size, "callbacks": [time_both], "progress": False}
    fl.train(model, task, steps=n_steps, **sizes, **options)
    return statistics.median(draws[2:]), statistics.median(steps[2:])
