"""Figure 1 of Fu et al. at the published size, with no download. The same call resumes it."""

import argparse
import math
import time
from pathlib import Path

import pandas as pd

import factorlens as fl
from factorlens.experiments.studies.fu import FU

SETTING = FU.presets["paper"]["images"]
SCHEDULES = ("D_rnd", "D_fix∧rnd")
ITEMS = {"rendered": {"code_dim": SETTING.task_options["code_dim"]}, "tangled": {}}
TRIAL_ITEMS = {"rendered": {"code_dim": 8, "vae_steps": 2}, "tangled": {}}
STEPS_BETWEEN_CHECKPOINTS = 2000  # about ten seconds


def scores_of_a_run(schedule, seed, items, runs, trial):
    """A row for each snapshot."""
    training, size, n_episodes = dict(SETTING.training), dict(SETTING.model_options), 4096
    options = ITEMS[items]
    if trial:
        training |= {"steps": 2, "batch_size": 4, "episodes": 6}
        options, size["n_layers"], n_episodes = TRIAL_ITEMS[items] | {"factor_sizes": (3, 3)}, 1, 16
    options = options | FU.variants[schedule].task_options(training["steps"])
    task = fl.make_task(SETTING.task, items=items, **options)
    run = fl.train(
        fl.make_model(FU.variants[schedule].kind, task, seed=seed, **size),
        task,
        seed=seed,
        out=runs / ("figure-1" + "-trial" * trial) / f"{items}-{schedule}-seed{seed}",
        keep=math.ceil(training["steps"] / SETTING.snapshots),
        checkpoint_every=STEPS_BETWEEN_CHECKPOINTS,
        progress=False,
        **training,
    )
    for step, snapshot in run.snapshots.items():
        model, scoring = snapshot.to(run.model.device), {"n_episodes": n_episodes, "seed": seed}
        icl = fl.icl_score(model, task, controls=False, **scoring)
        answered = fl.evaluate(model, task, context_lengths=[], controls=False, **scoring)
        yield {
            **{"items": items, "model": schedule, "seed": seed, "step": step, "icl": icl.score},
            **{"low": icl.interval[0], "high": icl.interval[1], "accuracy": answered.score},
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder for the runs")
    parser.add_argument("table", type=Path, help="a CSV file for the scores of the finished runs")
    parser.add_argument("--items", choices=ITEMS, default="rendered")
    parser.add_argument("--trial", action="store_true", help="two steps of a tiny model")
    arguments, rows = parser.parse_args(), []
    for seed in range(1 if arguments.trial else SETTING.seeds):  # so a pair is there early
        for schedule in SCHEDULES:
            start = time.monotonic()
            rows += scores_of_a_run(
                schedule, seed, arguments.items, arguments.runs, arguments.trial
            )
            pd.DataFrame(rows).to_csv(arguments.table, index=False)
            print(f"After {time.monotonic() - start:.0f} s: {rows[-1]}", flush=True)


if __name__ == "__main__":
    main()
