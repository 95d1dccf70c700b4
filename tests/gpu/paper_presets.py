"""Run the `paper` presets that need no download, a task at a time. The same call resumes them."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd

import factorlens as fl
from factorlens.experiments.studies.reproduce import _PAPERS

# A model of the published size takes a CPU minutes to measure, even untrained.
TRIAL = {"preset": "cpu", "steps": 2, "seeds": 1, "workers": 1}
TRIED = ("mittal-2a", "gaussian_process")


def offline_tasks():
    """Each paper's name, task and setting, with the fewest steps in all first."""
    found = []
    for name, paper in _PAPERS.items():
        models = defaultdict(set)
        for figure in paper.figures.values():
            for comparison in figure.comparisons:
                models[comparison.setting].update(comparison.models)
        for task, own in models.items():
            setting = paper.presets["paper"][task]
            if "data" in setting.task_options:
                print(f"Skipping {task} of {name}, which needs a download.")
            else:
                steps = len(own) * setting.training["steps"]
                found.append((steps, name, task, setting))
    return [each[1:] for each in sorted(found)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder for the runs and reports")
    parser.add_argument("table", type=Path, help="a CSV file for the scores of the finished tasks")
    parser.add_argument("--trial", action="store_true", help="only try one small study")
    arguments = parser.parse_args()
    chosen, options, tables = offline_tasks(), {"preset": "paper"}, []
    for _, _, setting in chosen:  # one that downloads after all should not fail hours from now
        fl.make_task(setting.task, **setting.task_options).sample(1, seed=0)
    if arguments.trial:
        chosen, options = [(*TRIED, None)], TRIAL
    for name, task, _ in chosen:
        print(f"\n{name}, on {task}")
        result = fl.reproduce(name, tasks=task, out=arguments.runs, **options)
        tables.append(result.table.assign(study=name, preset=options["preset"]))
        pd.concat(tables).to_csv(arguments.table, index=False)
        print(result)
        if len(result.failures):  # or running out of time later would hide it
            sys.exit(f"No result for:\n{result.failures[['model', 'seed', 'error']].to_string()}")


if __name__ == "__main__":
    main()
